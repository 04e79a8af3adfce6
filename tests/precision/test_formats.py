"""A format is one row: given a row for BF16, the typing, the typed graph and the emulator all follow it."""

import gc
import pickle
import weakref
from dataclasses import replace

import numpy as np
import onnx
import onnx_ir as ir
import pytest
from onnx import TensorProto
from onnx.reference import ReferenceEvaluator

from precbisect import BuildOptions, Limits
from precbisect.backends.base import Setup, Variant
from precbisect.backends.emulator.backend import Emulator
from precbisect.backends.emulator.interpreter import Interpreter
from precbisect.common.formats import FP16, FP32, Format
from precbisect.cures.barrier import Barrier
from precbisect.graph.load import load_model
from precbisect.graph.writing import with_weights
from precbisect.precision.assignment import Assignment
from precbisect.precision.typed_graph import typed_graph
from tests.helpers.graphs import Builder, broken_norm, normal
from tests.helpers.graphs_awkward import CASES

BF16 = Format(
    name="BF16",
    onnx_type=TensorProto.BFLOAT16,
    dtype=ir.DataType.BFLOAT16.numpy().type,
    largest=(2 - 2.0**-7) * 2.0**127,
    smallest_normal=2.0**-126,
    mantissa_bits=7,
    cost=0.5,
)
IN_BF16 = Assignment(low_format=BF16)


def checked_graph(model, assignment):
    typed = with_weights(*typed_graph(model, assignment.typing(model)))
    onnx.checker.check_model(typed, full_check=True)
    return typed


def to_bf16(values):
    return BF16.cast(np.float32(values)).astype(np.float32)


@pytest.mark.parametrize("row", [FP16, FP32])
def test_a_row_agrees_with_numpy(row):
    info = np.finfo(row.dtype)
    assert (row.largest, row.smallest_normal) == (info.max, info.smallest_normal)
    assert (row.smallest, row.spacing(1.5)) == (info.smallest_subnormal, info.eps)
    values = np.float32([1.2345678, -777.77, np.inf])
    np.testing.assert_array_equal(row.round_mantissa(values), row.cast(values))


def elementwise_chain():
    """The weights are too large to stay in the skeleton, and `square` overflows FP16."""
    g = Builder()
    scaled = g.op("Mul", "scale", g.input("x", [32, 32]), normal(32, 32, seed=1))
    square = g.op("Mul", "square", scaled, g.op("Transpose", "turn", scaled))
    y = g.op("Sub", "shift", g.op("Div", "third", square, 3.0), scaled)
    return load_model(g.model((y, [32, 32]), (square, [32, 32]))), {"x": normal(32, 32, scale=300)}


@pytest.mark.parametrize("pins", ["", "scale", "square", "third shift"])
def test_the_emulator_agrees_with_the_typed_graph_in_real_bfloat16(pins):
    model, sample = elementwise_chain()
    assignment = replace(IN_BF16, pins=frozenset(pins.split()))
    expected = ReferenceEvaluator(checked_graph(model, assignment)).run(None, sample)
    interpreter = Interpreter(model)
    found, exact = (interpreter.run(sample, typing) for typing in (assignment.typing(model), None))
    for name, values in zip(model.graph.outputs, expected, strict=True):
        np.testing.assert_array_equal(found[name], values, strict=True)
        assert np.isfinite(values).all()
        assert (values != exact[name]).any()


def test_the_layers_inside_an_op_are_rounded_to_the_format():
    g = Builder()
    model = load_model(g.model((g.op("Sum", "sum", g.input("x", [1]), [1.0], [1.0]), [1])))
    # BF16 steps by 2 from 256 on, so each 1 is lost in turn.
    assert Interpreter(model).run({"x": np.float32([256])}, IN_BF16.typing(model))["sum_out"] == 256


def test_a_node_whose_schema_lacks_the_format_stays_in_fp32():
    g = Builder()
    # Sin takes BF16 only from opset 22 on.
    y = g.op("Sin", "wave", g.op("Mul", "triple", g.input("x", [8]), 3.0))
    model, x = load_model(g.model((y, [8]))), normal(8)
    for assignment in (IN_BF16, replace(IN_BF16, forced_low=frozenset({"wave"}))):
        typing = assignment.typing(model)
        assert (typing.node_format("triple"), typing.node_format("wave")) == (BF16, FP32)
        assert (typing.value_format("triple_out"), typing.value_format(y)) == (BF16, FP32)
        checked_graph(model, assignment)
        found = Interpreter(model).run({"x": x}, typing)[y]
        np.testing.assert_allclose(found, np.sin(to_bf16(to_bf16(x) * 3)), atol=1e-6)


@pytest.mark.slow
@pytest.mark.parametrize("name", CASES)
def test_awkward_graphs_are_valid_and_run_in_bf16(name):
    case = CASES[name]()
    model = load_model(case.model)
    typing = IN_BF16.typing(model)
    typed = with_weights(*typed_graph(model, typing))
    onnx.shape_inference.infer_shapes(typed, check_type=True, strict_mode=True)
    assert Interpreter(model).run(case.sample, typing).keys() == set(model.graph.outputs)


def test_with_fp32_as_the_format_nothing_changes():
    model, _ = elementwise_chain()
    assert checked_graph(model, Assignment(low_format=FP32)) == with_weights(model.proto, model.weights)


def test_nothing_that_was_kept_for_one_format_serves_another():
    model, sample = elementwise_chain()
    shared = Interpreter(model)
    shared.sketches.sample = sample
    emulator = Emulator(Setup(limits=Limits(memory_mib=64)), shared)
    for row in (FP16, FP16, BF16, BF16, FP16):
        typing, fresh = Assignment(low_format=row).typing(model), Interpreter(model)
        np.testing.assert_equal(shared.sketch(sample, typing), fresh.sketch(sample, typing))
        emulator.prepare(model, Variant(typing, BuildOptions(), {}), None)
        np.testing.assert_equal(emulator.run(sample), fresh.run(sample, typing))


def test_the_format_is_part_of_an_assignment_in_another_process_too():
    assert pickle.loads(pickle.dumps(IN_BF16)) in {IN_BF16}
    assert Assignment() != IN_BF16


def test_a_rewritten_model_is_made_once_and_lives_as_long_as_its_source():
    def with_barrier():
        return Assignment(rewrites=(Barrier(nodes=("mean",), form="inline", finding=None),))

    model = load_model(broken_norm()[0])
    rewritten = weakref.ref(with_barrier().model(model))
    assert with_barrier().model(model) is rewritten()
    del model
    gc.collect()
    assert rewritten() is None
