"""Errors are judged against what varies, so an offset or a saturated score cannot hide them."""

import numpy as np
import pytest

from tests.helpers.graphs import names, normal
from tests.helpers.graphs_beyond import feeds, mlp
from tests.helpers.graphs_rewritten import WIDTH, Net
from tests.helpers.running import emulated, exact
from tests.helpers.searching import search

MEANS = 500.0 * np.arange(1, WIDTH + 1)
OFFSETS = {
    "a Gemm's bias": lambda g, h: g.Gemm(h, g.weight(WIDTH, WIDTH, scale=0.2), MEANS),
    "undone standardization": lambda g, h: g.Reshape(g.Add(g.Mul(h, 2.0), MEANS), [1, 4, -1]),
    "a norm's bias": lambda g, h: g.LayerNormalization(h, np.ones(WIDTH), MEANS),
    "before the last product": lambda g, h: g.dense(g.Add(h, MEANS / 8)),
    "in a few channels": lambda g, h: g.Concat(
        h, g.Sub(g.MatMul(h, g.weight(WIDTH, 4, scale=0.2)), MEANS[:4]), axis=1
    ),
}
SCORES = {
    "Sigmoid": lambda g, logits: g.Sigmoid(g.Add(logits, 7.0)),
    "percent": lambda g, logits: g.Mul(g.Sigmoid(g.Add(logits, 7.0)), 100.0),
    "written out": lambda g, logits: g.Reciprocal(g.Add(g.Exp(g.Sub(-7.0, logits)), 1.0)),
    "Tanh": lambda g, logits: g.Tanh(g.Add(g.Mul(logits, 0.5), 3.5)),
    "Softmax of two": lambda g, logits: g.Softmax(g.Concat(g.Add(logits, 7.0), g.Mul(logits, 0.0), axis=1)),
    "only the best": lambda g, logits: g.Sigmoid(g.Add(g.Mul(logits, 3.0), 4.0)),
}


def outputs_of(model, plan, later):
    runs = exact(model), emulated(model, plan, is_plain=True), emulated(model, plan)
    return (np.stack([next(iter(run(feed).values())) for feed in later]) for run in runs)


@pytest.mark.slow
@pytest.mark.parametrize("offset", OFFSETS)
def test_channels_with_offsets_of_their_own_keep_what_varies(offset):
    g = Net()
    model = g.done(OFFSETS[offset](g, mlp(g, g.input("x", [1, WIDTH]))))
    plan = search(model, feeds(1, WIDTH)).plan
    expected, plain, cured = outputs_of(model, plan, feeds(1, WIDTH, count=32, first=10))
    errors = [((got - expected).std(0) / expected.std(0)).max() for got in (cured, plain)]
    assert errors[0] < 0.03 < errors[1]


@pytest.mark.slow
@pytest.mark.parametrize("score", SCORES)
def test_scores_near_1_keep_their_order(score):
    g = Net()
    logits = g.MatMul(mlp(g, g.input("x", [20, WIDTH])), g.weight(WIDTH, 1, scale=0.18))
    model = g.done(SCORES[score](g, logits))
    result = search(model, feeds(20, WIDTH))
    expected, plain, cured = (
        y[..., 0].argmax(1) for y in outputs_of(model, result.plan, feeds(20, WIDTH, count=60, first=10))
    )
    assert (cured == expected).mean() >= 0.98 > (plain == expected).mean()
    assert [c.name for c in result.culprits if c.op_type == "MatMul"] == []


def test_samples_that_are_much_alike_are_no_offset():
    g = Net()
    model = g.done(mlp(g, mlp(g, g.input("x", [1, WIDTH]))))
    frames = [{"x": normal(1, WIDTH) + normal(1, WIDTH, seed=at, scale=1e-3)} for at in range(1, 7)]
    assert names(search(model, frames)) == []


def test_one_sample_is_enough_to_see_a_large_last_bias():
    g = Net()
    model = g.done(g.Add(mlp(g, g.input("x", [1, WIDTH])), MEANS, name="bias"))
    assert [c.name for c in search(model, feeds(1, WIDTH, count=1)).precautions] == ["bias"]
