"""Where Q/DQ nodes go, and that the files say what the emulator computes."""

from dataclasses import replace

import numpy as np
import onnx
import pytest

from precbisect.backends.emulator.interpreter import Interpreter
from precbisect.backends.tensorrt.builder import Constraints
from precbisect.diagnose.calibration import Histogram
from precbisect.graph.model import Model
from precbisect.graph.writing import with_weights
from precbisect.plan.schema import BuildOptions
from precbisect.precision.assignment import Assignment
from precbisect.precision.placement import place
from precbisect.precision.quantization import Quantization, quantized
from precbisect.precision.typed_graph import source_graph, typed_graph
from precbisect.targets import relative_l2
from tests.helpers.graphs import normal
from tests.helpers.graphs_int8 import conv, images, residual_net, run_file
from tests.helpers.graphs_rewritten import Net
from tests.helpers.rtx import parse
from tests.helpers.searching import surveyed


def placed(source, sample):
    stats = surveyed(source, sample)
    return stats, place(stats.model, stats.shapes, ())


def all_int8(opset=17):
    stats, groups = placed(residual_net(opset), images()[0])
    inputs = {name: slots for group in groups for name, slots in group.items()}
    scales = {name: peak / 127 for name, peak in stats.peak.items() if name in stats.model.varying}
    assignment = Assignment(quantization=Quantization(inputs, scales))
    return assignment.model(stats.model), assignment.typing(stats.model)


def test_products_take_their_skips_pools_and_gates_with_them():
    assert placed(residual_net(), images()[0])[1] == [
        {"stem": (0, 1)},
        {"first": (0, 1)},
        {"second": (0, 1), "join": (1,)},
        {"depthwise": (0, 1), "squeeze": (0,)},
        {"project": (0, 1), "gated": (0, 1)},
    ]


@pytest.mark.parametrize(
    ("make", "shape"),
    [
        (lambda g, x: conv(g, x, "odd", (1, 20), group=20), [1, 20, 8, 8]),
        (lambda g, x: conv(g, x, "pointwise", (1, 16), size=1, group=16), [1, 16, 8, 8]),
        (lambda g, x: conv(g, x, "narrow", (16, 4)), [1, 16, 8, 8]),
        (lambda g, x: g.dense(x), [1, 32]),
        (lambda g, x: g.MatMul(x, x), [32, 32]),
    ],
)
def test_what_is_no_faster_in_int8_stays_out(make, shape):
    g = Net()
    assert placed(g.done(make(g, g.input("x", shape))), {"x": normal(*shape)})[1] == []


@pytest.mark.parametrize(("axes", "is_pool"), [([2, 3], True), ([1], False), ([3], False)])
def test_a_mean_over_the_image_is_a_pool(axes, is_pool):
    g = Net()
    model = g.done(g.ReduceMean(conv(g, g.input("x", [2, 16, 8, 8]), "conv"), axes=axes, name="mean"))
    [group] = placed(model, {"x": normal(2, 16, 8, 8)})[1]
    assert ("mean" in group) is is_pool


def test_beside_int8_no_layer_is_held_to_fp16():
    model, typing = all_int8()
    assert typing.low_nodes & model.pinnable
    typed = Model(model.identity, *typed_graph(model, typing))
    assert not Constraints.of(model, typing, BuildOptions(strict_fp16=True)).fp16
    assert not Constraints.of_types(typed, typing).fp16


def test_rounding_goes_to_even_and_clips():
    values = np.float32([0.25, 0.75, -0.25, 100, -100])
    assert quantized(values, np.float32(0.5), None).tolist() == [0, 1, 0, 63.5, -64]


@pytest.mark.parametrize("opset", [11, 13, 17, 21])
def test_onnx_runtime_computes_from_the_file_what_the_emulator_does(opset):
    model, typing = all_int8(opset)
    proto, sample = with_weights(*source_graph(model, (), typing.quantization)), images()[1]
    onnx.checker.check_model(proto, full_check=True)
    interpreter, only_int8 = Interpreter(model), replace(typing, low_nodes=frozenset())
    [emulated], [exact] = (interpreter.run(sample, each).values() for each in (only_int8, None))
    assert relative_l2(emulated, run_file(proto, sample)) < 1e-5 < 3e-3 < relative_l2(exact, emulated)


def test_no_cast_splits_an_int8_kernel_and_every_zero_point_is_written():
    model, typing = all_int8()
    proto = with_weights(*typed_graph(model, typing))
    onnx.checker.check_model(proto, full_check=True)
    cast = {node.input[0] for node in proto.graph.node if node.op_type == "Cast"}
    assert cast.isdisjoint(
        f"{name}_out" for name in ("stem", "stem_relu", "first", "second", "join", "depthwise")
    )
    assert "logits" in typing.low_nodes
    assert {len(node.input) for node in proto.graph.node if node.op_type.endswith("Linear")} == {3}


@pytest.mark.parametrize(
    "write", [typed_graph, lambda model, typing: source_graph(model, (), typing.quantization)]
)
def test_a_quantized_conv_states_its_kernel_shape(write):
    nodes = {node.name: node for node in write(*all_int8())[0].graph.node}
    shapes = {
        name: onnx.helper.get_node_attr_value(nodes[name], "kernel_shape") for name in ("first", "project")
    }
    assert shapes == {"first": [3, 3], "project": [1, 1]}


def test_a_pin_outweighs_int8():
    stats, _ = placed(residual_net(), images()[0])
    typing = Assignment(frozenset({"first"}), quantization=all_int8()[1].quantization).typing(stats.model)
    assert ("first" in typing.pinned, "first" in typing.quantization.inputs) == (True, False)


@pytest.mark.slow
def test_a_strongly_typed_builder_takes_the_file(trt):
    parsed = parse(trt, with_weights(*typed_graph(*all_int8())))
    assert parsed.is_parsed
    assert parsed.maker.build_serialized_network(parsed.network, parsed.maker.create_builder_config())


def test_a_histogram_clips_a_thin_tail_and_keeps_an_even_spread():
    tailed, even = Histogram(), Histogram()
    for seed in range(3):
        tailed.add(np.random.default_rng(seed).laplace(size=(300_000, 2)).astype(np.float32), 1)
        even.add(np.linspace(-1, 3, 1000, dtype=np.float32), 0)
    even.add(np.float32([np.nan, np.inf]), 0)
    assert 7 < tailed.best_limit() < 11 < tailed.peak
    assert tailed.quantile(0.999) == pytest.approx(np.log(1000), rel=0.05)
    assert even.best_limit() == even.peak == 3
