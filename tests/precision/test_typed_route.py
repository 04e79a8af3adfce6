"""Typing rules 2, and the typed route against TensorRT-RTX's real parser and builder, which need no GPU."""

import numpy as np
import onnxruntime as ort
import pytest

from precbisect import BuildOptions
from precbisect.backends.emulator.interpreter import Interpreter
from precbisect.backends.tensorrt import builder
from precbisect.graph.load import load_model
from precbisect.graph.writing import with_weights
from precbisect.precision.shaping import shape_inputs
from precbisect.precision.typed_graph import typed_graph
from precbisect.precision.typing_rules import as_authored, decide
from tests.helpers.graphs import FLOAT, INT64, Builder, normal
from tests.helpers.rtx import between_tanhs, builds


def padded(in_branch=False):
    """Rows are padded to a multiple of 3, by float arithmetic on their count."""
    g = Builder()
    y = g.op("MatMul", "dense", g.input("x", ["rows", 8]), normal(8, 8))
    rows = g.op("Slice", "rows", g.op("Shape", "shape", y), [0], [1])
    inner = Builder("inner") if in_branch else g
    thirds = inner.op("Div", "thirds", inner.op("Cast", "float", rows, to=FLOAT), 3.0)
    size = inner.op("Mul", "size", inner.op("Ceil", "ceil", thirds), 3.0)
    if in_branch:
        other = Builder("other")
        same = other.graph((other.op("Cast", "same", rows, to=FLOAT), [1]))
        size = g.op("If", "if", g.constant(True), then_branch=inner.graph((size, [1])), else_branch=same)
    more = g.op("Sub", "more", g.op("Cast", "whole", size, to=INT64), rows)
    pads = g.op("Concat", "pads", [0, 0], more, [0], axis=0)
    return load_model(g.model(g.op("Tanh", "last", g.op("Pad", "pad", y, pads))))


@pytest.mark.parametrize("in_branch", [False, True])
def test_what_feeds_a_shape_stays_as_authored_with_no_pin(in_branch):
    model, sample = padded(in_branch), {"x": normal(4097, 8)}
    typing, old = decide(model, ()), decide(model, (), rules=1)
    assert (typing.low_nodes, typing.pinned) == ({"dense", "pad", "last"}, set())
    assert old.low_nodes >= {"thirds", "ceil", "size"}
    assert [len(Interpreter(model).run(sample, t)["last_out"]) for t in (None, typing, old)] == [
        4098,
        4098,
        4096,
    ]
    assert decide(model, as_authored(model) & model.pinnable).low_nodes == typing.low_nodes
    assert "size" in decide(model, (), ["size"]).low_nodes


@pytest.mark.parametrize("from_data", [False, True])
def test_position_buckets_stay_as_authored_unless_the_data_decides_them(from_data):
    g = Builder()
    x = g.input("x", [4, 8])
    distance = g.op("Abs", "distance", x if from_data else np.float32([8, 16, 32, 64]))
    steps = g.op("Div", "steps", g.op("Log", "log", distance), np.log(2))
    bias = g.op("Gather", "bias", normal(8, 8), g.op("Cast", "bucket", steps, to=INT64))
    model = load_model(g.model(g.op("Tanh", "tanh", bias if from_data else g.op("Add", "add", x, bias))))
    buckets, typing = {"distance", "log", "steps"}, decide(model, ())
    assert typing.low_nodes >= {"tanh"}
    assert typing.low_nodes & buckets == (buckets if from_data else set())
    assert not builder.Constraints.of(model, typing, BuildOptions()).fp32
    assert decide(model, (), rules=1).low_nodes >= buckets


def test_float_arithmetic_on_shapes_builds(trt):
    assert [builds(trt, padded(), rules) for rules in (1, 2)] == [False, True]


SIZES_FROM_DATA = {
    "NonZero": lambda g, y: g.op("Slice", "n", g.op("Shape", "shape", g.op("NonZero", "pick", y)), [1], [2]),
    "TopK": lambda g, y: g.op("TopK", "pick", g.op("Reshape", "flat", y, [-1]), [1], outputs=["v", "i"])[1],
    "count": lambda g, y: g.op(
        "Cast", "n", g.op("ReduceSum", "pick", g.op("Reshape", "flat", y, [-1])), to=INT64
    ),
}


@pytest.mark.parametrize("way", SIZES_FROM_DATA)
@pytest.mark.parametrize("shape", [[1, 8], ["rows", 8]])
def test_a_size_drawn_from_the_data_leaves_the_network_low(way, shape):
    g = Builder()
    y = g.op("Relu", "relu", g.op("MatMul", "dense", g.op("Exp", "exp", g.input("x", shape)), normal(8, 16)))
    model = load_model(g.model(g.op("Slice", "cut", y, [0], SIZES_FROM_DATA[way](g, y), [1])))
    assert decide(model, ()).low_nodes >= {"exp", "dense", "relu"}
    assert shape_inputs(model) == ()


def recurrent(op_type, gates, *rest):
    weights = normal(1, 4 * gates, 4), normal(1, 4 * gates, 4)
    return between_tanhs(lambda g, x: g.op(op_type, "odd", x, *weights, *rest, hidden_size=4), [3, 2, 4])


STATE = normal(1, 2, 4)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("model", "is_low"),
    [
        (between_tanhs(lambda g, x: g.op("Celu", "odd", x), [4], opset=28), False),
        (recurrent("GRU", 3, "", "", STATE), False),
        (recurrent("RNN", 1), False),
        (recurrent("LSTM", 4, "", np.int32([3, 2]), STATE, STATE), False),
        (recurrent("LSTM", 4, "", "", STATE, STATE), True),
    ],
    ids=["Celu", "GRU", "RNN with no state", "LSTM with lengths", "LSTM with states"],
)
def test_an_op_stays_fp32_where_the_parser_adds_fp32_constants(trt, model, is_low):
    assert ("odd" in decide(model, ()).low_nodes) == is_low
    assert builds(trt, model, 2)
    assert builds(trt, model, 2, ["first"])


def test_an_op_that_onnx_runtime_lacks_in_fp16_stays_fp32():
    model = between_tanhs(lambda g, x: g.op("AffineGrid", "odd", x, [1, 2, 4, 4]), [1, 2, 3], opset=20)
    mixed = with_weights(*typed_graph(model, decide(model, ()))).SerializeToString()
    session = ort.InferenceSession(mixed, providers=["CPUExecutionProvider"])
    assert session.run(None, {"x": normal(1, 2, 3)})[0].shape == (1, 4, 4, 2)


@pytest.mark.parametrize(("factors", "is_low"), [({}, True), ({"alpha": 0.5}, False), ({"beta": 2.0}, False)])
def test_a_gemm_with_factors_is_fp32_on_both_routes(factors, is_low):
    model = between_tanhs(lambda g, x: g.op("Gemm", "odd", x, normal(4, 4), normal(4), **factors), [4, 4])
    typing = decide(model, ())
    assert ("odd" in typing.low_nodes, typing.pinned) == (is_low, set())
    assert ("odd" not in builder.Constraints.of(model, typing, BuildOptions()).fp32) == is_low
    assert "odd" in decide(model, (), rules=1).low_nodes
