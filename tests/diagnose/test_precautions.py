"""Faults that the samples do not show, in the spellings that real graphs have."""

import numpy as np
import pytest
from onnx import TensorProto

from precbisect import find_culprit_layers, verify_plan
from tests.helpers.graphs import BOOL, FLOAT, INT64, Builder, names, normal
from tests.helpers.graphs_beyond import broken_head, dense, draw
from tests.helpers.graphs_rewritten import LOWEST, WIDTH
from tests.helpers.plans import without_cures
from tests.helpers.searching import holds, kinds, search

CAUSAL = np.tri(12, dtype=bool)
RIGHT, LEFT = np.arange(12) < [[12], [9]], np.arange(12) >= [[0], [3]]


def softmax(g, scores):
    return g.op("Softmax", "softmax", scores)


def biased(g, scores, seen, mask=LOWEST, op="Add"):
    return g.op(op, "masked", scores, g.op("Where", "bias", seen, 0.0, mask))


def written_out(g, scores, seen):
    masked = g.op("Where", "masked", seen, scores, -1e9)
    powers = g.op("Exp", "exp", g.op("Sub", "lower", masked, g.op("ReduceMax", "top", masked, axes=[-1])))
    return g.op("Div", "weights", powers, g.op("ReduceSum", "total", powers, [-1]))


def logarithm(g, scores, seen):
    gate = g.op("Add", "lifted", g.op("Cast", "gate", seen, to=FLOAT), 1e-30)
    return softmax(g, g.op("Add", "masked", scores, g.op("Log", "log", gate)))


def twice(g, scores, seen):
    causal = g.op("Add", "causal", scores, np.where(CAUSAL, 0, -1e9))
    return softmax(g, biased(g, causal, "kept_out", -1e9))


SPELLINGS = {
    "sum": lambda g, s, seen: softmax(g, biased(g, s, seen, op="Sum")),
    "clip": lambda g, s, seen: softmax(g, g.op("Clip", "clip", biased(g, s, seen), LOWEST)),
    "scaled": lambda g, s, seen: softmax(g, g.op("Div", "sharpen", biased(g, s, seen, -3e4), 0.25)),
    "log softmax": lambda g, s, seen: g.op("Exp", "exp", g.op("LogSoftmax", "softmax", biased(g, s, seen))),
    "cast": lambda g, s, seen: softmax(
        g, g.op("Where", "masked", seen, s, g.op("Cast", "huge", np.int64(-(10**9)), to=FLOAT))
    ),
    "written out": written_out,
    "logarithm": logarithm,
    "twice": twice,
}


def self_attention(g, weigh):
    x = g.input("x", [2, 12, WIDTH])
    keys = g.op("Transpose", "turn", dense(g, "keys", x), perm=[0, 2, 1])
    weights = weigh(g.op("MatMul", "scores", dense(g, "queries", x, gain=0.05), keys))
    return g.model(g.op("MatMul", "mix", weights, dense(g, "values", x)))


@pytest.mark.slow
@pytest.mark.parametrize("spelling", SPELLINGS)
def test_a_fully_masked_row_survives(spelling):
    g = Builder()
    kept = g.op("Cast", "kept", g.op("Unsqueeze", "spread", g.input("mask", [2, 12], INT64), [1]), to=BOOL)
    seen = g.op("And", "seen", kept, CAUSAL)
    model = self_attention(g, lambda scores: SPELLINGS[spelling](g, scores, seen))
    right, left = (draw(2, 12, WIDTH, mask=mask.astype(np.int64)) for mask in (RIGHT, LEFT))
    plan = search(model, right).plan
    assert (holds(model, plan, left), holds(model, without_cures(plan), left)) == (True, False)


@pytest.mark.slow
def test_a_mask_that_the_caller_makes_gets_a_floor_and_no_pin():
    g = Builder()
    model = self_attention(
        g, lambda scores: softmax(g, g.op("Add", "masked", scores, g.input("mask", [2, 12, 12])))
    )
    right, left = (
        draw(2, 12, WIDTH, mask=np.where(kept[:, None] & CAUSAL, 0, LOWEST).astype("f"))
        for kept in (RIGHT, LEFT)
    )
    result = search(model, right)
    assert (kinds(result), result.fp32_arithmetic_nodes) == (["clamp_masks"], 0)
    assert (holds(model, result.plan, left), holds(model, without_cures(result.plan), left)) == (True, False)


def test_a_mask_that_fits_needs_nothing_and_gives_no_nan():
    g = Builder()
    seen = g.op("And", "seen", g.input("mask", [2, 1, 12], BOOL), CAUSAL)
    model = self_attention(g, lambda scores: softmax(g, biased(g, scores, seen, -1e4)))
    result = search(model, draw(2, 12, WIDTH, mask=RIGHT[:, None]))
    assert (kinds(result), names(result)) == ([], [])
    left = draw(2, 12, WIDTH, mask=LEFT[:, None])
    assert np.isfinite(verify_plan(model, result.plan, left, backend="emulator").error)


@pytest.mark.slow
@pytest.mark.parametrize("spelling", ["If", "Where"])
def test_a_large_value_for_a_branch_that_never_ran_stays_finite(spelling):
    g, first, second = Builder(), Builder("first"), Builder("second")
    hidden = dense(g, "dense", g.input("x", [8, WIDTH]))
    test, large = g.op("Equal", "test", g.input("rate", [], INT64), 16000), g.op("Mul", "up", hidden, 1e6)
    if spelling == "Where":
        model = g.model(g.op("Where", "fork", test, hidden, g.op("Div", "down", large, 1e6)))
    else:
        branches = {
            "then_branch": first.graph((first.op("Tanh", "act", hidden), [8, WIDTH])),
            "else_branch": second.graph((second.op("Mul", "down", large, 2.0**-14), [8, WIDTH])),
        }
        model = g.model(g.op("If", "fork", test, **branches))
    usual, other = (draw(8, WIDTH, rate=np.array(rate)) for rate in (16000, 8000))
    plan = search(model, usual).plan
    assert (holds(model, plan, other), holds(model, without_cures(plan), other)) == (True, False)


@pytest.mark.parametrize("target", [None, "rel_l2=1e-2"])
def test_an_overflow_that_no_guard_can_see_is_mended(target):
    g = Builder()
    x = g.input("x", [1, WIDTH])
    box = g.op("Mul", "box", g.op("Sigmoid", "unit", dense(g, "corners", x, 4)), 640.0)
    model = g.model(g.op("Concat", "pack", box, g.op("Sigmoid", "score", broken_head(g, x, 1)), axis=-1))
    result = search(model, draw(1, WIDTH), target=target)
    assert (result.figures["fp16"].met, "square" in names(result)) == (True, True)


@pytest.mark.slow
@pytest.mark.parametrize("shape", [(1, 5), (4, 2), (1, 5, 50)])
def test_a_few_values_under_an_offset_are_guarded(shape):
    g = Builder()
    offset = 2000 + 300 * normal(*shape[2:])
    model = g.model(g.op("Add", "last", g.op("Tanh", "act", g.input("x", list(shape))), offset))
    assert names(search(model, draw(*shape))) == ["last"]


@pytest.mark.parametrize("is_training", [True, False])
def test_a_dropout_is_random_only_in_training(is_training):
    g = Builder()
    model = g.model(g.op("Dropout", "drop", g.input("x", [8, WIDTH]), 0.3, np.array(is_training)))
    assert ("random ops" in search(model, draw(8, WIDTH)).verdict) == is_training


def test_an_output_that_overflows_its_own_type_is_a_miss():
    g = Builder()
    large = g.op("Mul", "grow", g.input("x", [8, WIDTH]), 5e4)
    model = g.model((g.op("Cast", "narrow", large, to=TensorProto.FLOAT16), None, TensorProto.FLOAT16))
    result = find_culprit_layers(model, draw(8, WIDTH), backend="emulator")
    assert (result.target_met, "Even FP32 misses" in result.verdict) == (False, True)
    assert result.advice == ("Do not ship.", "Export the model with FP32 outputs, and search again.")


@pytest.mark.slow
def test_logits_too_flat_for_the_guards_keep_their_top_class():
    g = Builder()
    model = g.model(g.op("Add", "logits", dense(g, "head", g.input("x", [8, WIDTH]), 100, gain=0.02), 100.0))
    result = search(model, draw(8, WIDTH))
    assert (names(result), result.warnings) == (["logits"], ())
    assert holds(model, result.plan, draw(8, WIDTH, seeds=(3, 4)), target="top1=1")
    forced = search(model, draw(8, WIDTH), target="rel_l2=1e-2", force_fp16=["logits"])
    assert any("add the target top1=0.99" in warning for warning in forced.warnings)


def test_an_offset_is_named_though_a_few_logits_lie_far_below_it():
    g = Builder()
    offset = np.where(np.arange(500) < 3, 200.0, 1000.0)
    model = g.model(g.op("Add", "last", dense(g, "head", g.input("x", [32, WIDTH]), 500), offset))
    (culprit,) = search(model, draw(32, WIDTH)).culprits
    assert (culprit.name, culprit.cause) == ("last", "lost_resolution")
    assert "a large common offset" in culprit.reason
