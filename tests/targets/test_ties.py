"""A discrete choice is right where FP32's own scores make it a near tie, and only there."""

import numpy as np
import pytest
from onnx import TensorProto

from precbisect import verify_plan
from precbisect.errors import TargetError
from precbisect.targets.ties import settle
from tests.helpers.graphs import normal
from tests.helpers.graphs_beyond import feeds, mlp
from tests.helpers.graphs_rewritten import WIDTH, Net
from tests.helpers.searching import holds, search

ROWS = 1500


def labels(g, h):
    return [g.ArgMax(h, axis=1, keepdims=0)]


def pixels(g, h):
    return [g.Cast(g.Add(g.Mul(g.Tanh(h), 127.0), 128.0), to=TensorProto.UINT8)]


def mask(g, h):
    return [g.Greater(g.Sigmoid(h), 0.5)]


def codes(g, h):
    return [g.dense(g.Gather(g.weight(WIDTH, WIDTH), g.ArgMin(h, axis=1, keepdims=0)))]


def steps(g, h):
    return [g.Div(g.Round(g.Mul(h, 2.0)), 2.0)]


def two_classes(g, h):
    return [g.ArgMax(g.MatMul(h, g.weight(WIDTH, 2, scale=0.2)), axis=1)]


def legal_moves(g, h):
    return [g.ArgMax(g.Where(np.arange(WIDTH) < 3, h, -1e4), axis=1)]


def masked_threshold(g, h):
    return [g.Greater(g.Where(np.arange(WIDTH) < 20, h, -1e4), 0.0)]


def sound(g, h):
    return [g.Cast(g.Mul(g.Tanh(h), 16000.0), to=TensorProto.INT16)]


def peaks(g, h):
    heat = g.Reshape(g.Sigmoid(h), [1, 1, ROWS, WIDTH])
    is_peak = g.Equal(heat, g.MaxPool(heat, kernel_shape=[3, 3], pads=[1] * 4))
    return [g.Mul(heat, g.Cast(is_peak, to=TensorProto.FLOAT))]


def best_classes(g, h):
    return g.TopK(h, [5], outputs=["values", "classes"])


def best_rows(g, h):
    scores, rows = g.TopK(g.ReduceMean(h, axes=[1], keepdims=0), [200], outputs=["scores", "rows"])
    return [scores, rows, g.Gather(h, rows)]


def rows_over_a_threshold(g, h):
    return [g.Compress(h, g.Greater(g.ReduceMean(h, axes=[1], keepdims=0), 0.05), axis=0)]


def detections(g, h):
    corners = g.Sigmoid(g.MatMul(h, g.weight(WIDTH, 4, scale=0.3)))
    boxes = g.Add(g.Mul(corners, [600.0, 600.0, 40.0, 40.0]), 20.0)
    scores = g.Sigmoid(g.MatMul(h, g.weight(WIDTH, 1, scale=0.2)))
    inputs = g.Unsqueeze(boxes, axes=[0]), g.Reshape(scores, [1, 1, -1]), [300], [0.5], [0.6]
    kept = g.Gather(g.NonMaxSuppression(*inputs, center_point_box=1), np.array(2), axis=1)
    return [g.Gather(boxes, kept), g.Gather(scores, kept)]


CHOICES = (labels, two_classes, legal_moves, pixels, sound, mask, masked_threshold, codes, steps, peaks)
CHOICES += (best_classes, best_rows, rows_over_a_threshold, detections)
each_choice = pytest.mark.parametrize("choose", CHOICES, ids=lambda choose: choose.__name__)


def choosing(choose, offset=0.0):
    g = Net()
    h = mlp(g, g.input("x", [ROWS, WIDTH]))
    h = g.Sub(g.Add(h, offset, name="up"), offset, name="down") if offset else h
    return g.done(*choose(g, h))


@pytest.mark.slow
@each_choice
def test_near_ties_cost_no_pin(choose):
    model = choosing(choose)
    result = search(model, feeds(ROWS, WIDTH, count=2))
    assert [c.name for c in result.culprits if c not in result.precautions or c.op_type == "MatMul"] == []
    assert holds(model, result.plan, feeds(ROWS, WIDTH, first=10), edges="none")


@pytest.mark.slow
@each_choice
def test_a_real_fault_before_the_choice_is_still_cured(choose):
    result = search(choosing(choose, offset=1500.0), feeds(ROWS, WIDTH, count=2), edges="none")
    assert {"up", "down"} <= {c.name for c in result.culprits if c not in result.precautions}


@pytest.mark.slow
def test_a_target_without_ties_stays_literal(tmp_path):
    model, samples = choosing(pixels), feeds(ROWS, WIDTH, count=2)
    plan = search(model, samples, work_dir=tmp_path).plan
    assert not verify_plan(model, plan, samples, backend="emulator", target="agree=0.999").target_met
    # The measurements that forgave ties must not serve it.
    assert search(model, samples, work_dir=tmp_path, target="agree=0.999").culprits != ()


def test_ties_alone_are_no_target():
    with pytest.raises(TargetError, match="only ties"):
        search(choosing(labels), feeds(ROWS, WIDTH), target="ties=0.01")


@pytest.mark.slow
def test_only_what_fp32_itself_varies_by_is_asked_of_distances_far_from_the_origin():
    g = Net()
    x, centres = g.input("x", [512, 3]), g.weight(256, 3) + 40
    nearness = g.Sub(g.MatMul(x, centres.T.copy(), name="cross"), (centres**2).sum(1) / 2)
    model = g.done(
        g.dense(g.Gather(g.weight(256, WIDTH), g.ArgMax(nearness, axis=1, keepdims=0)), name="head")
    )
    samples, later = (
        [{"x": normal(512, 3, seed=seed) + 40} for seed in seeds] for seeds in ((1, 2), range(3, 9))
    )
    result = search(model, samples)
    assert [c.name for c in result.culprits if c.op_type == "MatMul"] == ["cross"]
    assert holds(model, result.plan, later)


def swapped(rows, *pairs):
    rows = rows.copy()
    for first, second in pairs:
        rows[[first, second]] = rows[[second, first]]
    return rows


@pytest.mark.parametrize("dtype", [np.float32, np.int64])
def test_rows_may_move_only_as_far_as_in_fp32(dtype):
    reference = (normal(20, 4) * 100).astype(dtype)
    alternatives = [swapped(reference, (0, 1), (8, 9)), swapped(reference, (4, 5))]

    def is_forgiven(actual):
        return np.array_equal(settle(reference, actual, alternatives, may_reorder=True), reference)

    assert is_forgiven(swapped(reference, (12, 13)))
    assert not is_forgiven(swapped(reference, (2, 17)))
    assert not is_forgiven(reference[:-1])
    assert not is_forgiven(np.where(np.arange(20)[:, None] == 3, reference + 5, reference).astype(dtype))


def test_no_tie_explains_a_nan():
    reference = normal(6)
    assert np.isnan(settle(reference, reference * np.nan, [reference[::-1]], may_reorder=True)).all()
