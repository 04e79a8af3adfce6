"""The emulator and the files that are handed over allow for what TensorRT's parser builds from a node."""

from types import SimpleNamespace

import numpy as np
import onnx
import pytest

from precbisect import BuildOptions
from precbisect.backends.emulator.interpreter import Interpreter
from precbisect.backends.tensorrt.backend import RTX
from precbisect.backends.tensorrt.builder import Constraints, make_parser
from precbisect.backends.trtexec.layers import list_layers
from precbisect.graph.load import load_model
from precbisect.graph.parsing import unparsed_nodes
from precbisect.graph.writing import with_weights
from precbisect.precision.typed_graph import typed_graph
from precbisect.precision.typing_rules import decide
from tests.helpers.graphs import FLOAT, names, normal
from tests.helpers.graphs_rewritten import Net, feed
from tests.helpers.rtx import between_tanhs, builds, parse
from tests.helpers.searching import holds, search

SHAPE = [2, 3, 8]
SIZES = np.random.default_rng(0).uniform(1, 2, SHAPE).astype(np.float32)
STEPS = np.zeros(SHAPE, np.float32) + np.arange(8, dtype=np.float32)

# What makes the node, and an input on which it and its result fit FP16, but the values in between do not.
SPLIT = {
    "LogSoftmax": (lambda g, x: g.LogSoftmax(x, axis=-1), 3 * STEPS),
    "LogSoftmax of axis 1": (lambda g, x: g.LogSoftmax(x, axis=1), 40 * SIZES),
    "ReduceLogSum": (lambda g, x: g.ReduceLogSum(x, axes=[2]), 1e4 * SIZES),
    "ReduceLogSumExp": (lambda g, x: g.ReduceLogSumExp(x, axes=[2], keepdims=0), 12 * SIZES),
    "ReduceLogSumExp of low values": (lambda g, x: g.ReduceLogSumExp(x, axes=[1]), -18 * SIZES),
    "ReduceL2": (lambda g, x: g.ReduceL2(x, axes=[2]), 300 * SIZES),
    "ReduceL2 of all": (lambda g, x: g.ReduceL2(x, keepdims=0), 50 * SIZES),
    "ReduceL2 of small values": (lambda g, x: g.ReduceL2(x, axes=[2]), 7e-5 * SIZES),
    "ReduceSumSquare": (lambda g, x: g.ReduceSumSquare(x), 8e-5 * SIZES),
    "LpNormalization": (lambda g, x: g.LpNormalization(x), 300 * SIZES),
    "LpNormalization by sizes": (lambda g, x: g.LpNormalization(x, p=1, axis=1), -3e4 * SIZES),
    "LpPool": (lambda g, x: g.LpPool(x, kernel_shape=[3], strides=[2]), 300 * SIZES),
    "GlobalLpPool": (lambda g, x: g.GlobalLpPool(x, p=4), 20 * SIZES),
    "Mod": (lambda g, x: g.Mod(x, 0.375, fmod=1), -32 * np.round(900 * SIZES)),
    "Sum": (lambda g, x: g.Sum(x, x, g.Neg(x)), 3e4 * SIZES),
    "Mean": (lambda g, x: g.Mean(x, x, g.Neg(x)), 3e4 * SIZES),
}


def one_node(make, shape=SHAPE, opset=17):
    g = Net(opset)
    return g.done(make(g, g.input("x", shape)))


def both_runs(source, x):
    model = load_model(source)
    runs = (Interpreter(model).run({"x": x}, typing) for typing in (None, decide(model, ())))
    return [outputs[model.graph.outputs[0]] for outputs in runs]


def assert_rounding_only(exact, low):
    np.testing.assert_allclose(low, exact, atol=3e-3 * np.abs(exact).max(), rtol=0, strict=True)


@pytest.mark.parametrize("name", SPLIT)
@pytest.mark.parametrize("opset", [12, 18])
def test_the_layers_compute_the_op(name, opset):
    x = np.round(64 * normal(*SHAPE)) / 64
    x = np.abs(x) + 1 if name == "ReduceLogSum" else x
    assert_rounding_only(*both_runs(one_node(SPLIT[name][0], opset=opset), x))


@pytest.mark.slow
@pytest.mark.parametrize("name", SPLIT)
def test_a_fault_between_the_layers_is_found_and_cured(name):
    source, x = one_node(SPLIT[name][0]), SPLIT[name][1]
    exact, low = both_runs(source, x)
    assert np.abs(exact).max() < 65504
    assert not np.allclose(low, exact, rtol=0.5, atol=0)
    assert source.graph.node[-1].name in names(search(source, {"x": x}))


def test_log_probabilities_stay_finite_on_other_inputs():
    source = one_node(lambda g, x: g.LogSoftmax(g.dense(x, 6), name="log"), [8, 32])
    result = search(source, feed(source))
    assert names(result) == ["log"]
    assert holds(source, result.plan, feed(source, 1))


@pytest.mark.parametrize(
    ("name", "cause", "key"),
    [("ReduceL2", "overflow", "max_output"), ("LogSoftmax", "underflow", "smallest")],
)
def test_the_reason_gives_the_value_between_the_layers(name, cause, key):
    make, x = SPLIT[name]
    [culprit] = search(one_node(make), {"x": x}).culprits
    inner = np.square(x).sum(2).max() if name == "ReduceL2" else 1 / np.exp(x).sum(2).max()
    assert (culprit.cause, culprit.evidence[key]) == (cause, pytest.approx(inner, rel=0.01))


def test_a_row_of_zeros_is_normalized_to_zeros():
    _, low = both_runs(one_node(SPLIT["LpNormalization"][0]), 0 * SIZES)
    assert not low.any()


def test_a_reduction_over_no_axes_hides_nothing():
    source = one_node(lambda g, x: g.ReduceL2(x, noop_with_empty_axes=1), opset=18)
    assert_rounding_only(*both_runs(source, 300 * SIZES))


def test_the_range_between_the_layers_is_measured_in_fp32():
    model = load_model(one_node(lambda g, x: g.ReduceL2(g.Abs(x, name="abs"), name="norm"), [3]))
    interpreter, x = Interpreter(model), np.float32([0, 300, 400])
    assert interpreter.inner_range(model.nodes["norm"], [x]) == pytest.approx((300**2, 500**2))
    assert interpreter.inner_range(model.nodes["abs"], [x]) is None


@pytest.mark.parametrize("op_type", ["MeanVarianceNormalization", "Celu"])
@pytest.mark.parametrize("rules", [1, 2])
def test_the_layers_of_a_node_that_is_never_fp16_are_held_to_fp32(op_type, rules):
    model = between_tanhs(lambda g, x: g.op(op_type, "odd", x), [2, 3, 4, 4])
    typing = decide(model, (), rules=rules)
    held = Constraints.of(model, typing, BuildOptions()).fp32
    assert (typing.low_nodes, held) == ({"first", "last"}, {"odd"})
    assert list_layers(model, held, frozenset()).partial == ("odd",)


def typed(model):
    return with_weights(*typed_graph(model, decide(model, ())))


def one_sided(g, x):
    return g.op("Cast", "float", g.op("IsInf", "odd", x, detect_negative=0), to=FLOAT)


@pytest.mark.parametrize("make", [one_sided, lambda g, x: g.op("Mean", "odd", x, x, 0.5)])
def test_a_node_whose_constant_suits_only_fp32_reads_fp32(make):
    model = between_tanhs(make, [4], opset=20)
    mixed = onnx.shape_inference.infer_shapes(typed(model), strict_mode=True)
    onnx.checker.check_model(mixed, full_check=True)
    types = {info.name: info.type.tensor_type.elem_type for info in mixed.graph.value_info}
    assert {types[name] for node in mixed.graph.node if node.name == "odd" for name in node.input} == {FLOAT}
    assert "odd" in decide(model, ()).low_nodes
    sample = {"x": normal(4)}
    runs = (Interpreter(each).run(sample, None)["last_out"] for each in (model, load_model(mixed)))
    assert_rounding_only(*runs)


def real_layers(trt, model):
    parsed = parse(trt, typed(model))
    assert parsed.is_parsed
    return parsed, [parsed.network.get_layer(index) for index in range(parsed.network.num_layers)]


def test_the_real_parser_scales_a_mean_by_one_half():
    trt = pytest.importorskip(RTX)
    model = load_model(one_node(lambda g, x: g.Mean(x, g.Neg(x))))
    _alive, layers = real_layers(trt, model)
    [constant] = (layer for layer in layers if layer.type.name == "CONSTANT")
    constant.__class__ = trt.IConstantLayer
    assert list(constant.weights) == [0.5]
    assert builds(trt, model, 2)


def test_the_real_parser_takes_the_log_of_an_fp16_softmax():
    trt = pytest.importorskip(RTX)
    _alive, layers = real_layers(trt, load_model(one_node(SPLIT["LogSoftmax"][0])))
    made = {layer.type.name: layer.get_output(0).dtype for layer in layers}
    assert made["SOFTMAX"] == made["UNARY"] == trt.float16


@pytest.mark.parametrize(
    ("flags", "chosen"),
    [(None, []), ({"VERSION_COMPATIBLE": 0}, []), ({"NATIVE_INSTANCENORM": 0}, [0])],
    ids=["8.5", "8.6.0", "8.6.1"],
)
def test_instance_norms_are_native_wherever_the_parser_offers_that(flags, chosen):
    heard = []
    trt = SimpleNamespace(OnnxParser=lambda network, logger: SimpleNamespace(set_flag=heard.append))
    if flags:
        trt.OnnxParserFlag = SimpleNamespace(**flags)
    make_parser(trt, None, None)
    assert heard == chosen


@pytest.mark.parametrize(
    ("op_type", "is_there"),
    [
        *((name, False) for name in ("CoordConvAC", "CropAndResize", "CustomGeluPluginDynamic", "Proposal")),
        ("BatchedNMS_TRT", False),
        ("CropAndResizeDynamic", True),
        ("EfficientNMS_TRT", True),
    ],
)
def test_a_plugin_that_tensorrt_11_dropped_counts_as_missing(op_type, is_there):
    g = Net()
    model = load_model(g.model(g.op(op_type, "odd", g.input("x", [4]), domain="me"), domains=["me"]))
    assert [node.id for node in unparsed_nodes(model)] == ([] if is_there else ["odd"])
