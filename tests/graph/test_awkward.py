"""Every graph that breaks converters is searched, rewritten and built."""

from contextlib import closing
from functools import cache

import numpy as np
import onnx
import pytest

from precbisect import BuildOptions, find_culprit_layers
from precbisect.backends import sessions
from precbisect.backends.base import Setup, Variant, as_array
from precbisect.backends.emulator.interpreter import Interpreter
from precbisect.backends.tensorrt.backend import RTX, TensorRT, installed_modules
from precbisect.graph.load import load_model
from precbisect.graph.protos import copy_of
from precbisect.graph.writing import with_weights
from precbisect.precision.typed_graph import typed_graph
from precbisect.precision.typing_rules import decide
from tests.helpers.graphs import Builder, blamed, ends, names, normal
from tests.helpers.graphs_awkward import CASES

each_case = pytest.mark.parametrize("name", CASES)


@cache
def searched(name):
    case = CASES[name]()
    return case, find_culprit_layers(case.model, case.sample, backend="emulator")


def run_unnamed(source, sample):
    model = copy_of(source)
    # ONNX Runtime refuses a name that is used twice.
    for node in model.graph.node:
        node.ClearField("name")
    session = sessions.cpu_session(model.SerializeToString(), sessions.session_options(()))
    return [as_array(value) for value in session.run(None, sample)]


@pytest.mark.slow
@each_case
def test_the_planted_fault_is_found(name):
    case, result = searched(name)
    assert not result.plan.error_before <= 0.1
    assert result.target_met
    assert sorted(blamed(result)) == sorted(case.culprits)
    assert case.model == CASES[name]().model


@pytest.mark.slow
@each_case
def test_the_mixed_model_is_valid_and_keeps_its_interface(name, tmp_path):
    case, result = searched(name)
    result.save_onnx(tmp_path / "mixed.onnx")
    mixed = onnx.load(tmp_path / "mixed.onnx")
    onnx.checker.check_model(mixed, full_check=True)
    assert ends(mixed) == ends(case.model)
    assert mixed.graph.node != case.model.graph.node
    assert [value.shape for value in run_unnamed(mixed, case.sample)] == [
        v.shape for v in run_unnamed(case.model, case.sample)
    ]


@pytest.mark.parametrize("name", [name for name in CASES if name != "random_ops"])
def test_pinning_everything_and_emulating_fp32_give_the_source(name):
    case = CASES[name]()
    model = load_model(case.model)
    expected = run_unnamed(case.model, case.sample)
    pinned = run_unnamed(with_weights(*typed_graph(model, decide(model, model.pinnable))), case.sample)
    emulated = Interpreter(model).run(case.sample, None).values()
    for source, rewritten, stepped in zip(expected, pinned, emulated, strict=True):
        if model.with_fp64:
            np.testing.assert_allclose(rewritten, source, rtol=1e-6, strict=True)
        else:
            np.testing.assert_array_equal(rewritten, source, strict=True)
        # A kernel may sum in another order when its weights arrive as inputs.
        np.testing.assert_allclose(stepped, source, rtol=1e-5, atol=1e-6)


@pytest.fixture(scope="module")
def builder():
    if RTX not in installed_modules():
        pytest.skip("tensorrt-rtx is not installed")
    with closing(TensorRT(RTX, Setup())) as backend:
        yield backend


@pytest.mark.slow
@pytest.mark.parametrize("name", [name for name, make in CASES.items() if make().builds])
def test_tensorrt_builds_the_mixed_model(name, builder, tmp_path):
    case, result = searched(name)
    model = load_model(case.model)
    variant = Variant(decide(model, names(result)), BuildOptions(optimization_level=0), result.plan.shapes)
    builder.build(model, variant, tmp_path / "model.engine")
    assert (tmp_path / "model.engine").read_bytes()[1:4] == b"trt"


def test_overflow_at_only_the_largest_shape_is_found():
    g = Builder()
    total = g.op("ReduceSum", "total", g.op("Abs", "abs", g.input("x", ["length", 64])))
    model = g.model(g.op("Sqrt", "root", total))
    short, long = ({"x": normal(length, 64)} for length in (8, 2048))
    assert names(find_culprit_layers(model, [short], backend="emulator")) == []
    assert names(find_culprit_layers(model, [short, long], backend="emulator")) == ["total", "root"]


@pytest.mark.slow
def test_ten_thousand_nodes():
    g = Builder()
    y = g.input("x", [8])
    for number in range(10_000):
        y = g.op(*(("Neg", f"n{number}", y) if number % 2 else ("Reshape", f"n{number}", y, [-1])))
    y = g.op("Sqrt", "root", g.op("Mul", "square", y, y))
    result = find_culprit_layers(g.model(y), {"x": np.full(8, 512, np.float32)}, backend="emulator")
    assert names(result) == ["square", "root"]
    assert len(result.trace.layers) == 10_002
