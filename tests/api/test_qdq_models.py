"""Q/DQ models in the forms that other tools write."""

import numpy as np
import onnx
import pytest
from onnx import helper

from precbisect import apply_plan, verify_plan
from precbisect.errors import PlanError
from precbisect.targets import relative_l2
from tests.helpers.graphs import FLOAT, normal
from tests.helpers.graphs_int8 import rows, run_file
from tests.helpers.graphs_rewritten import WIDTH, Net, rms
from tests.helpers.searching import kinds, search

pytestmark = pytest.mark.slow
WEIGHT = normal(WIDTH, WIDTH, seed=3, scale=0.2)


def pair(g, x, scale, **axis):
    settings = g.constant(np.float32(scale)), g.constant(np.zeros(np.shape(scale), np.int8))
    return g.DequantizeLinear(g.QuantizeLinear(x, *settings, **axis), *settings, **axis)


def by_channel(g, weight, axis):
    """Wider than the scales that the search would choose, so that it shows which are used."""
    return pair(g, weight, np.abs(weight).max(1 - axis % 2) / 100, axis=axis)


def net_with_input(scale=0.03):
    g = Net()
    return g, pair(g, g.input("x", [64, WIDTH]), scale)


def searched_and_verified(model, **options):
    result = search(model, rows(4), target="rel_l2=0.08", **options)
    assert verify_plan(model, result.plan, rows(4), backend="emulator").error == result.plan.error_after
    return result


def says(result, words):
    return any(words in each for each in (*result.notes, *result.warnings))


@pytest.mark.parametrize(
    "weight",
    [
        lambda g: by_channel(g, WEIGHT, -1),
        lambda g: g.Transpose(by_channel(g, WEIGHT, 0)),
        lambda g: pair(g, g.Transpose(WEIGHT), np.abs(WEIGHT).max(1) / 100, axis=1),
    ],
)
def test_a_weights_scales_are_kept_however_their_axis_is_written(tmp_path, weight):
    g, x = net_with_input()
    result = searched_and_verified(given := g.done(g.MatMul(x, weight(g))))
    result.save_onnx(tmp_path / "mixed.onnx")
    outputs = (run_file(each, rows()[0]) for each in (given, onnx.load(tmp_path / "mixed.onnx")))
    assert relative_l2(*outputs) < 1e-6
    assert (says(result, "without them"), says(result, "calibrate")) == (True, False)


def test_scales_that_suit_only_one_reader_of_a_weight_are_replaced():
    g, x = net_with_input()
    weight = by_channel(g, WEIGHT * np.geomspace(0.1, 1, WIDTH, dtype=np.float32), 1)
    result = searched_and_verified(g.done(g.MatMul(x, weight), g.Gemm(x, weight, transB=1)))
    assert (len(result.plan.int8.nodes), says(result, "were replaced")) == (2, True)
    assert not says(result, "loses the accuracy")


def test_a_pair_that_a_subgraph_reads_gives_a_plan_that_opens():
    g, x = net_with_input()

    def branch(op_type):
        output = helper.make_tensor_value_info(op_type, FLOAT, [64, WIDTH])
        return helper.make_graph([helper.make_node(op_type, [x], [op_type])], op_type, [], [output])

    condition = g.Greater(g.ReduceSum("x", keepdims=0), 0.0)
    model = g.done(g.If(condition, then_branch=branch("Tanh"), else_branch=branch("Relu")))
    assert searched_and_verified(model).plan.int8


def test_given_scales_follow_a_rescaling():
    g, x = net_with_input()
    x = g.Relu(g.MatMul(x, by_channel(g, WEIGHT * 3e4, 1)))
    x = g.MatMul(pair(g, x, 1100), by_channel(g, WEIGHT * 4, 1))
    result = searched_and_verified(g.done(g.dense(rms(g, x))))
    assert (kinds(result), len(result.plan.int8.nodes)) == (["rescale"], 2)
    assert not says(result, "loses the accuracy")


@pytest.mark.parametrize(("of_input", "of_weight"), [(0.003, 0.006), (0.03, 0.2)])
def test_a_bad_scale_is_mended_and_named(of_input, of_weight):
    g, x = net_with_input(of_input)
    result = searched_and_verified(g.done(g.MatMul(x, pair(g, g.constant(WEIGHT, "w"), of_weight))))
    assert result.plan.int8
    assert says(result, f"new scales for '{'w' if of_weight > 0.1 else 'x'}'")


def test_quantized_weights_alone_are_not_called_int8():
    g = Net()
    model = g.done(g.MatMul(g.input("x", [64, WIDTH]), by_channel(g, WEIGHT, 1), name="linear"))
    assert searched_and_verified(model, precision="int8").plan.int8.nodes == {"linear": (0, 1)}
    plan = searched_and_verified(model).plan
    assert plan.int8 is None
    with pytest.raises(PlanError, match="without them"):
        apply_plan(model, plan, None, None)


def test_the_scale_of_a_mask_at_the_end_of_fp32s_range_can_be_saved():
    g, x = net_with_input()
    mask = np.where(np.arange(WIDTH) < 8, -3.4e38, 0).astype(np.float32)
    scores = g.Add(pair(g, g.MatMul(x, by_channel(g, WEIGHT, 1)), 0.04), pair(g, mask, 3.4e38 / 127))
    assert searched_and_verified(g.done(g.Softmax(scores)), rewrites=False).plan.int8
