import math

import numpy as np
import pytest

from precbisect import find_culprit_layers, verify_plan
from precbisect.targets import Term, parse_target
from tests.helpers.graphs import INT64, Builder, names, normal, rms_norm
from tests.helpers.samples import spec
from tests.helpers.targets import f32, judge


def rounded(array, noise=2e-3, seed=99):
    """What a healthy network's rounding leaves: an error in proportion to the spread of all values."""
    return array + normal(*array.shape, seed=seed, scale=noise)


def half(array):
    return array.astype(np.float16).astype(np.float32)


def sigmoid(x):
    return 1 / (1 + np.exp(-x))


def probabilities(x):
    powers = np.exp(x - x.max(-1, keepdims=True))
    return powers / powers.sum(-1, keepdims=True)


def assert_only_guards_see(reference, broken, place):
    verdict = judge(None, (reference, broken))
    assert not verdict.met
    assert place in verdict.tightest
    assert judge(verdict.reachable, (reference, broken)).met
    chosen = judge("rel_l2=1e-2", (reference, broken))
    assert chosen.met
    assert chosen.error == verdict.error
    (warning,) = chosen.unchecked
    assert place in warning


@pytest.mark.parametrize("axis", range(3))
@pytest.mark.parametrize("faint", [slice(4, None), slice(7, 8), slice(0, None, 2)])
@pytest.mark.parametrize(("large", "small"), [(600, 1), (1, 1e-3), (1e4, 20)])
def test_a_band_on_any_axis_and_scale(axis, faint, large, small):
    reference = normal(24, 10, 30, scale=large)
    reference[faint] *= small / large
    broken = reference.copy()
    broken[faint] = 0
    reference, broken = (np.moveaxis(array, 0, axis) for array in (reference, broken))
    assert_only_guards_see(reference, broken, "smaller scale")
    assert judge(None, (reference, half(reference))).met


def test_a_band_among_scales_that_run_on_with_no_gap():
    reference = normal(100, 64) * np.geomspace(1e-2, 1e3, 64, dtype=np.float32)
    assert_only_guards_see(reference, reference * (np.arange(64) >= 32), "smaller scale")


@pytest.mark.slow
def test_one_detection_lost_or_invented_among_thousands_of_anchors():
    empty = np.concatenate([np.abs(normal(1, 4, 8400, scale=300)), sigmoid(normal(1, 80, 8400) - 14)], axis=1)
    found = empty.copy()
    found[0, 20, 1234] = 0.6
    assert_only_guards_see(found, empty, "smaller scale")
    assert_only_guards_see(empty, found, "smaller scale")
    assert judge(None, (empty, half(empty))).met


@pytest.mark.slow
def test_a_large_output_is_thinned_without_losing_a_channel():
    reference = normal(1, 6, 900, 900, scale=500)
    reference[:, 3] /= 500
    assert_only_guards_see(reference, reference * (np.arange(6) != 3)[:, None, None], "smaller scale")


@pytest.mark.parametrize("axis", range(3))
@pytest.mark.parametrize("offset", [300, -1000, 2e4, "each row"])
def test_an_offset_along_any_axis(axis, offset):
    offset = normal(10, 12, 1, seed=1, scale=2000) if offset == "each row" else np.float32(offset)
    reference = np.moveaxis(normal(10, 12, 50) + offset, -1, axis)
    assert_only_guards_see(reference, half(reference), "common offset")
    # Softmax ignores a shift that all the logits share.
    assert judge(None, (reference, rounded(reference) + 0.5)).met


@pytest.mark.parametrize("offsets", [(3, 2000), (-5, -900, -3000)])
def test_large_offsets_in_some_rows_are_not_taken_for_masks(offsets):
    reference = normal(len(offsets), 50) + f32(*offsets)[:, None]
    assert_only_guards_see(reference, half(reference), "common offset")


@pytest.mark.parametrize("mask", [-1e3, -1e4, -65504, -1e9, -1e20])
@pytest.mark.parametrize("where", ["columns", "scattered", "most"])
def test_values_beside_a_mask(mask, where):
    masked = {
        "columns": np.arange(20) > 14,
        "scattered": normal(8, 20, seed=1) > 0,
        "most": np.arange(20) > 0,
    }
    masks = np.float32(mask) * masked[where]
    assert_only_guards_see(normal(8, 20) + masks, np.zeros((8, 20), np.float32) + masks, "masked")
    assert judge(None, (normal(8, 20) + masks, rounded(normal(8, 20)) + masks)).met
    if mask > -65504:
        assert judge(None, (normal(8, 20) + masks, half(normal(8, 20) + masks))).met


@pytest.mark.parametrize("mask", [-1e4, -1e9, -3e38, -math.inf])
def test_an_offset_beside_a_mask(mask):
    logits = normal(8, 40) + 600
    pair = (np.where(normal(8, 40, seed=1) > 0.5, np.float32(mask), x) for x in (logits, half(logits)))
    assert_only_guards_see(*pair, "common offset")


def with_channel(x, values):
    x = x.copy()
    x[..., 0] = values
    return x


HEALTHY = {
    "plain": lambda x: x,
    "large": lambda x: 500 * x,
    "relu": lambda x: np.maximum(x, 0),
    "sparse relu": lambda x: 30 * np.maximum(x - 1.5, 0),
    "relu with biases": lambda x: 30 * np.maximum(x + normal(x.shape[-1], seed=7, scale=2), 0),
    "sigmoid": lambda x: half(sigmoid(3 * x - 4)),
    "sigmoid with biases": lambda x: half(sigmoid(2 * x + normal(x.shape[-1], seed=7, scale=6))),
    "saturated sigmoid": lambda x: half(sigmoid(x + 8)),
    "softmax": lambda x: half(probabilities(5 * x)),
    "log softmax": lambda x: np.log(probabilities(5 * x)),
    "nearly constant channels": lambda x: x / 100 + normal(x.shape[-1], seed=7),
    "nearly constant": lambda x: half(x / 1000 + 5),
    "outlier channel": lambda x: with_channel(x, 800 + x[..., 0]),
}


@pytest.mark.slow
@pytest.mark.parametrize("kind", HEALTHY)
@pytest.mark.parametrize("shape", [(1,), (2,), (1, 3), (1, 10), (1, 1000), (4, 6), (32, 64), (2, 16, 7, 7)])
def test_ordinary_rounding_trips_no_guard(kind, shape):
    for seed in range(20):
        x = normal(*shape, seed=seed)
        # Not yet rounded to FP16, as the other side is.
        reference = HEALTHY[kind](x.astype(np.float64)).astype(np.float32)
        verdict = judge("guards=0.05", (reference, HEALTHY[kind](rounded(x))))
        assert verdict.met, (seed, verdict.checks)


@pytest.mark.parametrize("dead", [0, 1e-7, 1e-3])
def test_a_dead_channel_may_pick_up_noise(dead):
    reference = with_channel(normal(64, 16), dead)
    assert judge(None, (reference, rounded(reference))).met


def judge_labels(*pairs, target=None):
    return judge(target, *([{"x": f32(1), "y": np.asarray(side)} for side in pair] for pair in pairs))


def test_labels_may_lose_a_few_ties_and_no_more():
    right, wrong = ([3], [3]), ([3], [5])
    assert judge_labels(wrong, right, right, right).ratio < 0.8
    assert judge_labels(wrong, wrong, right, right).tightest == "y: 2 of 4 values changed"
    assert not judge_labels(wrong, wrong, right, right).met
    assert judge_labels(*[wrong] * 6, *[right] * 94).met
    verdict = judge_labels(*[wrong] * 7, *[right] * 93)
    assert not verdict.met
    assert judge_labels(*[wrong] * 7, *[right] * 93, target=verdict.reachable).met
    assert "agree=1" in judge_labels(wrong, target="rel_l2=1e-2").unchecked[0]


def test_a_mask_may_fray_but_not_vanish():
    reference = np.zeros((100, 100), bool)
    reference[10:20, 10:20] = True
    frayed = reference.copy()
    frayed[20, 10:20] = True
    assert judge_labels((reference, frayed)).met
    assert not judge_labels((reference, np.zeros_like(reference))).met


def test_rankings_pixels_and_counts_have_near_ties_of_their_own():
    scores = normal(4, 5000)
    best = [np.argsort(-x)[:, :100] for x in (scores, rounded(scores, 1e-2), normal(4, 5000, seed=1))]
    pixels = [np.uint8(255 * sigmoid(x)) for x in (scores, rounded(scores), scores / 2)]
    kept = [np.flatnonzero(x > 1) for x in (scores, rounded(scores), scores - 1)]
    for reference, near, far in (best, pixels, kept):
        assert reference.shape != near.shape or (reference != near).mean() > 0.05
        assert judge_labels((reference, near)).met
        assert not judge_labels((reference, far)).met


def test_the_default_round_trips_and_knows_what_is_coarse():
    outputs = [spec("y"), spec("labels", dtype=np.int64), spec("text", dtype=object)]
    default = parse_target(None, outputs)
    assert default.specs == ("rel_l2=0.01", "guards=0.05", "varies=0.03", "ties=0.01")
    assert parse_target(default.specs, outputs) == default
    assert not default.stops_early
    assert parse_target(None, outputs[:1]).stops_early
    for coarse in ("top1=1", "agree=0.9", "y:rows=1", "labels:guards=0.1", ["top5=1", lambda o, r: True]):
        assert parse_target(coarse, outputs).is_coarse
    for fine in (None, "top1=1,cosine=0.99", "atol=1", "guards=0.1"):
        assert not parse_target(fine, outputs).is_coarse


def test_rows_that_moved_raise_no_warning():
    table = normal(50, 6) * f32(600, 600, 600, 600, 1, 1)
    assert judge("rows=1", (table, table[::-1])).unchecked == ()


def test_terms():
    logits = f32([5, 4, 0], [1, 2, 3])
    reference = {"logits": logits, "embedding": f32([3, 4], [0, 0], [1, 0]), "boxes": normal(9, 4)}
    actual = reference | {"logits": f32([4, 5, 0], [1, 2, 3]), "embedding": f32([4, 3], [0, 0], [1, 0])}
    verdict = judge("logits:top1=1", (reference, actual), (reference, reference))
    assert verdict.terms == (Term("logits", "top1", 0.75), Term("embedding", "cosine", pytest.approx(0.96)))
    assert verdict.tightest == "logits: top1 0.75"
    assert judge(None, ({"logits": logits}, {"logits": logits * np.nan})).terms[0].value == 0


@pytest.mark.parametrize(
    ("output", "measures"),
    [
        (normal(2, 1000, 1, 1), ["top1"]),
        (probabilities(normal(2, 5, 3)), ["top1"]),
        (normal(1, 8, 512) + 1000, ["top1"]),
        (normal(1, 8, 384), ["cosine"]),
        (np.sqrt(probabilities(normal(4, 100))), ["cosine"]),
        (normal(1, 3, 64, 64), []),
        (normal(1, 84, 320) * np.where(np.arange(84) < 4, 600, 1)[:, None], []),
    ],
)
def test_an_output_with_no_telling_name_is_known_by_its_looks(output, measures):
    assert [term.measure for term in judge(None, (output, output)).terms] == measures


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["band", "offset", "mask", "labels"])
def test_find_mends_what_only_a_guard_sees(kind):
    g = Builder()
    x = g.input("x", [16, 64])
    loud = g.op("Mul", "loud", x, 500.0)
    head = g.op("MatMul", "head", x if kind == "offset" else rms_norm(g, loud), normal(64, 20, scale=0.125))
    if kind == "band":
        outputs = [g.op("Concat", "last", loud, head, axis=1)]
    elif kind == "labels":
        outputs = [loud, (g.op("ArgMax", "last", head, axis=1), None, INT64)]
    else:
        outputs = [g.op("Add", "last", head, 1500.0 if kind == "offset" else -1e4 * (np.arange(20) > 14))]
    model, samples = g.model(*outputs), [{"x": normal(16, 64, seed=seed)} for seed in (1, 2)]
    result = find_culprit_layers(model, samples, backend="emulator")
    assert result.target_met
    assert ("last" if kind == "offset" else "square") in names(result)
    unpinned = result.plan.model_copy(update={"fp32_nodes": ()})
    assert not verify_plan(model, unpinned, samples, backend="emulator").target_met
    chosen = verify_plan(model, unpinned, samples, target="rel_l2=1e-2", backend="emulator")
    assert chosen.target_met
    assert any("last_out" in warning for warning in chosen.warnings)
