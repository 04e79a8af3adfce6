"""References that exceed their memory budget, and allocations that fail."""

import pickle

import numpy as np
import pytest

from precbisect import Limits, PrecbisectError
from precbisect.backends.base import Setup
from precbisect.backends.emulator import kernels
from precbisect.backends.emulator.interpreter import Interpreter
from precbisect.backends.reference import run_reference
from precbisect.backends.sessions import explaining_lack_of_memory
from precbisect.graph.load import load_model
from precbisect.precision.typing_rules import decide
from tests.helpers.graphs import INT64, Builder, normal


def test_references_beyond_the_budget_are_read_from_disk():
    g = Builder()
    x = g.input("x", [201, 257])
    model = load_model(g.model(g.op("Neg", "neg", x), g.op("ReduceMax", "top", x, keepdims=0)))
    samples = [{"x": normal(201, 257, seed=seed)} for seed in range(3)]
    references = run_reference(model, samples, Setup(limits=Limits(memory_mib=1)))
    assert [each["neg_out"].flags.owndata for each in references] == [True, False, False]
    for copy in (references, pickle.loads(pickle.dumps(references))):
        for sample, outputs in zip(samples, copy, strict=True):
            np.testing.assert_array_equal(outputs["neg_out"], -sample["x"], strict=True)
            assert outputs["top_out"] == sample["x"].max()


def test_a_failed_allocation_is_an_error_and_no_verdict():
    g = Builder()
    model = load_model(g.model(g.op("Expand", "spread", g.input("x", [1]), g.input("size", [1], INT64))))
    sample = {"x": normal(1), "size": np.array([1 << 56])}

    def in_numpy():
        with explaining_lack_of_memory():
            np.empty(1 << 56)

    for work in (
        lambda: Interpreter(model).run(sample, decide(model, ())),
        lambda: run_reference(model, [sample], Setup()),
        in_numpy,
    ):
        with pytest.raises(PrecbisectError, match=r"ran out of memory.*--memory-mib"):
            work()


def test_weights_beyond_the_budget_are_rounded_as_they_are_used():
    g = Builder()
    x = g.input("x", [1, 300])
    for layer in range(3):
        x = g.op("MatMul", f"layer{layer}", x, normal(300, 300, seed=layer, scale=0.05))
    model, sample = load_model(g.model(x)), {"x": normal(1, 300)}
    tight, roomy = Interpreter(model, memory_mib=1), Interpreter(model)
    np.testing.assert_array_equal(*(each.run(sample, decide(model, ()))[x] for each in (tight, roomy)))
    kept = [tight.rounded_constant(name) is tight.rounded_constant(name) for name in model.constants]
    assert kept == [True, False, False]


def test_a_model_far_beyond_the_budget_keeps_no_rounded_weights_and_rounds_a_huge_one_in_pieces(monkeypatch):
    g = Builder()
    x = g.op("MatMul", "small", g.input("x", [1, 64]), normal(64, 64))
    model, sample = load_model(g.model(g.op("MatMul", "head", x, normal(64, 9000)))), {"x": normal(1, 64)}
    expected = Interpreter(model).run(sample, decide(model, ()))
    monkeypatch.setattr(kernels, "_BEYOND_ARENA", 1 << 19)
    tight = Interpreter(model, memory_mib=1)
    np.testing.assert_equal(tight.run(sample, decide(model, ())), expected)
    for name, weight in model.constants.items():
        assert tight.rounded_constant(name) is not tight.rounded_constant(name)
        assert (tight.rounded_constant(name) != weight).any()
