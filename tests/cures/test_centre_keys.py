"""Keys with a large common part are centred, in place of FP32 scores."""

import numpy as np
import pytest

from precbisect.backends.emulator.interpreter import Interpreter
from precbisect.cures import CentreKeys
from precbisect.diagnose.findings import Fault, Finding
from precbisect.graph.load import load_model
from precbisect.precision.assignment import Assignment
from tests.helpers.graphs import BOOL
from tests.helpers.graphs_rewritten import (
    MASKS,
    Net,
    assert_same_in_fp32,
    assert_sound,
    attention,
    feed,
    padding,
    product,
    scaled_after,
    torch_norm,
)
from tests.helpers.plans import without_rewrites
from tests.helpers.searching import holds, in_fp32, kinds, search


def rotary(g, q, k):
    """Only the first channels turn, and so the others keep their common part."""
    angles = np.outer(np.arange(8), [0.01, 0.001] * 2 + [0] * 12)
    swap = [2, 3, 0, 1, *range(4, 16)]
    sines = np.sin(angles) * np.float32([-1, -1] + [1] * 14)
    q, k = (g.Add(g.Mul(x, np.cos(angles)), g.Mul(g.Gather(x, swap, axis=3), sines)) for x in (q, k))
    return scaled_after(g, q, k)


def grouped(g, q, k):
    return scaled_after(g, q, g.Expand(k, [2, 2, 8, 16]))


def merged_heads(g, q, k):
    keys = g.Transpose(g.Reshape(k, [4, 8, 16]), perm=[0, 2, 1])
    return g.Reshape(g.MatMul(g.Reshape(g.Mul(q, 0.25), [4, 8, 16]), keys, name="scores"), [2, 2, 8, 8])


FORMS = {
    "scaled after": {},
    "scaled before": {"score": lambda g, q, k: product(g, g.Mul(q, 0.5), g.Mul(k, 0.5))},
    "einsum": {
        "score": lambda g, q, k: g.Einsum(k, g.Mul(q, 0.25), equation="...kd,...qd->...qk", name="scores")
    },
    "rotary": {"score": rotary},
    "grouped": {"score": grouped, "kv_heads": 1},
    "merged heads": {"score": merged_heads},
    "added mask": {"mask": MASKS["product"]},
    "where": {"mask": MASKS["where"]},
    "floored mask": {"mask": MASKS["doubled and floored"]},
}


def assert_centred(model, sample, unseen, folder, builds=False, key="first"):
    result = search(model, sample)
    (centring,) = (each for each in result.plan.rewrites if each.kind == "centre_keys")
    assert len(centring.parameters["by_mean"]) == ("mean" in key)
    assert f"Subtracted the {key} key" in centring.reason
    assert not {"MatMul", "Einsum", "Softmax"} & {*in_fp32(result).values()}
    assert_sound(model, result, unseen, folder, builds)
    assert holds(model, without_rewrites(result.plan), sample)


@pytest.mark.slow
@pytest.mark.parametrize("form", FORMS)
def test_the_scores_leave_fp32(form, tmp_path):
    g = Net(18 if form == "einsum" else 14)
    model = g.done(attention(g, **FORMS[form])[0])
    sample, unseen = feed(model, keep=padding()), feed(model, 1, keep=padding(masked_row=True))
    assert_centred(model, sample, unseen, tmp_path, builds=form in ("einsum", "where"))


@pytest.mark.slow
def test_a_cache_of_any_length_is_returned_as_it_was(tmp_path):
    g = Net()
    q, k = (g.input(name, [2, 1, 16]) for name in "qk")
    offset = g.weight(16, scale=30)
    cache = g.Concat(g.input("past", [2, "past", 16]), g.Add(k, offset), axis=1)
    scores = g.MatMul(g.Add(g.Mul(q, 0.25), g.weight(16)), g.Transpose(cache, perm=[0, 2, 1]))
    model = g.done(g.MatMul(g.Softmax(scores), g.Sub(cache, offset)), cache)
    sample, unseen = (feed(model, length, length=length) for length in (9, 21))
    for each in (sample, unseen):
        each["past"] += offset
    assert_centred(model, sample, unseen, tmp_path, key="last")


TO_SCORES = {
    "as they are": lambda g, keys: keys,
    "scaled": lambda g, keys: g.Mul(keys, 1.5),
    "with repeated heads": lambda g, keys: g.Reshape(
        g.Expand(g.Unsqueeze(keys, [1]), [1, 2, 1, 1]), [2, -1, 16]
    ),
}


def masked_decoder(to_scores):
    g = Net()
    offset = g.weight(16, scale=100)
    cache = g.Concat(g.input("past", [1, "past", 16]), g.Add(g.input("k", [1, 1, 16]), offset), axis=1)
    queries = g.Add(g.Mul(g.input("q", [1, 1, 16]), 0.25), g.weight(16))
    scores = g.MatMul(queries, g.Transpose(to_scores(g, cache), perm=[0, 2, 1]))
    weights = g.Softmax(g.Where(g.input("used", ["total"], BOOL), scores, -1e30))
    model = g.done(g.MatMul(weights, g.input("v", [1, "total", 16])), cache)

    def sample(length, unused=0, fill=0):
        made = feed(model, length, length=length + 1, used=np.arange(length + 1) >= unused)
        made["past"] = made["past"][:, 1:] + offset
        made["past"][:, :unused] = fill
        return made

    return model, sample


@pytest.mark.slow
@pytest.mark.parametrize("spelling", TO_SCORES)
def test_a_masked_cache_is_centred_on_the_newest_key_and_no_fp32_value_is_moved(spelling):
    model, sample = masked_decoder(TO_SCORES[spelling])
    result = search(model, sample(9), edges="none")
    made = result._deliverables
    assert result.plan.rewrites[0].parameters["by_last"] == result.plan.rewrites[0].parameters["products"]
    assert not {made.model.nodes[n].op_type for n in made.variant.typing.pinned} & {"Reshape", "Transpose"}
    for unseen in (sample(0), sample(21, 5, 0), sample(21, 5, 3e4), sample(21, 5, np.nan)):
        expected, *_ = Interpreter(load_model(model)).run(unseen, None).values()
        for typing, limit in ((None, 1e-4), (made.variant.typing, 0.03)):
            found, *_ = Interpreter(made.model).run(unseen, typing).values()
            assert np.linalg.norm(found - expected) < limit * np.linalg.norm(expected)


def test_a_centred_cache_takes_a_call_with_no_new_token():
    g = Net()
    offset = g.weight(16, scale=100)
    cache = g.Concat(g.input("past", [1, 9, 16]), g.Add(g.input("k", [1, "new", 16]), offset), axis=1)
    scores = g.MatMul(g.Add(g.input("q", [1, 1, 16]), g.weight(16)), g.Transpose(cache, perm=[0, 2, 1]))
    values = g.Concat(g.input("past_values", [1, 9, 16]), "k", axis=1)
    model = g.done(g.MatMul(g.Softmax(scores), values))
    sample = feed(model, length=1)
    sample["past"] += offset
    result = search(model, sample, edges="none", target="rel_l2=2e-3")
    assert "by_last" in result.plan.rewrites[0].parameters
    assert_same_in_fp32(load_model(model), result._deliverables.model, sample | {"k": sample["k"][:, :0]})


def test_keys_that_each_have_a_factor_of_their_own_are_not_centred_in_the_cache():
    model, sample = masked_decoder(lambda g, keys: g.Mul(keys, g.Add(g.Mul(g.weight(10, 1), 1e-3), 1.0)))
    assert "centre_keys" not in kinds(search(model, sample(9), edges="none"))


CACHES = {
    "as it comes": lambda g, keys: keys,
    "scaled": lambda g, keys: g.Mul(keys, 0.5),
    "appended to": lambda g, keys: g.Concat(
        g.Slice(keys, [1], [32], [1]), g.Slice(keys, [0], [1], [1]), axis=1
    ),
    "written to": lambda g, keys: g.ScatterND(keys, [[0, 1]], g.Gather(keys, 0, axis=1)),
}


@pytest.mark.slow
@pytest.mark.parametrize("cache", CACHES)
@pytest.mark.parametrize("fill", [0, 3e4, np.nan])
def test_what_masked_cache_slots_hold_does_not_matter(cache, fill):
    g = Net()
    keys, common = CACHES[cache](g, g.input("keys", [1, 32, 16])), g.weight(16, scale=300)
    scores = g.MatMul(g.Add(g.input("q", [1, 4, 16]), g.weight(16)), g.Transpose(keys, perm=[0, 2, 1]))
    masked = g.Where(g.input("used", [32], BOOL), g.Mul(scores, 0.25), -1e30)
    model = g.done(g.MatMul(g.Softmax(masked), g.input("v", [1, 32, 16])))
    sample, unseen = (feed(model, seed, used=np.arange(32) < count) for seed, count in ((0, 32), (1, 8)))
    for each in (sample, unseen):
        each["keys"] += common
    unseen["keys"][:, 9:] = fill
    made = search(model, sample)._deliverables
    found = Interpreter(made.model).run(unseen, made.variant.typing)
    for name, values in Interpreter(load_model(model)).run(unseen, None).items():
        assert np.linalg.norm(found[name] - values) < 0.01 * np.linalg.norm(values)


@pytest.mark.slow
@pytest.mark.parametrize("has_other_block", [False, True])
def test_only_a_first_key_that_is_unlike_the_rest_gives_way_to_the_mean(has_other_block, tmp_path):
    g, others = Net(), []

    def score(g, q, k):
        if has_other_block:
            scores = g.Mul(g.MatMul(q, g.Transpose(k, perm=[0, 1, 3, 2])), 0.25)
            others.append(g.MatMul(g.Softmax(scores, axis=3), g.weight(64, 16)))
        return scaled_after(g, q, g.Mul(k, np.float32([0.8] + [1] * 63)[:, None]))

    model = g.done(attention(g, score, MASKS["product"], keys=64)[0], *others)
    keep = np.ones((2, 1, 1, 64), np.int64)
    keep[..., 0] = 0
    key = "first or the mean" if has_other_block else "mean"
    assert_centred(model, feed(model, keep=keep), feed(model, 1, keep=keep), tmp_path, key=key)


@pytest.mark.slow
@pytest.mark.parametrize(("firsts", "key"), [((1, 1), "first"), ((0.8, 1), "mean"), ((1, 0.8), "mean")])
def test_every_trip_of_a_loop_has_a_say_in_the_key(firsts, key, tmp_path):
    g, body = Net(), Net(name="body")
    q = g.Add(g.input("q", [2, 2, 8, 16]), g.weight(16))
    k, v = (g.input(name, [2, 2, 64, 16]) for name in "kv")
    factors = np.ones((2, 64, 1), np.float32)
    factors[:, 0, 0] = firsts
    keys = body.Mul(g.Add(k, g.weight(16, scale=300)), body.input("factor", [64, 1]))
    masked = body.Add(scaled_after(body, q, keys), np.float32([-1e4] + [0] * 63))
    attended = body.MatMul(body.Softmax(masked), v)
    model = g.done((g.Scan(factors, body=body.graph(attended), num_scan_inputs=1), [2, 2, 2, 8, 16]))
    assert_centred(model, feed(model), feed(model, 1), tmp_path, key=key)


@pytest.mark.slow
def test_an_opset_before_11_is_not_raised_for_the_first_key(tmp_path):
    g = Net(10)
    model = g.done(attention(g)[0])
    assert_centred(model, feed(model), feed(model, 1), tmp_path, key="mean")


@pytest.mark.parametrize(
    ("pins", "is_fp32"), [((), False), (("softmax",), False), (("scores",), True), (("keys",), True)]
)
def test_the_first_key_is_subtracted_in_fp32_only_beside_a_pin(pins, is_fp32):
    g = Net()
    y, _ = attention(g, lambda g, q, k: scaled_after(g, q, g.Mul(k, 2.0, name="keys")))
    centring = CentreKeys(products=("scores",), by_mean=(), finding=Finding("scores", Fault.GIVEN))
    typing = Assignment(frozenset(pins), rewrites=(centring,)).typing(load_model(g.done(y)))
    assert ("scores__centre" not in typing.low_nodes) == is_fp32


@pytest.mark.slow
def test_a_softmax_that_the_raised_opset_spells_anew(tmp_path):
    """With no known rank, the converter puts the Softmax between a Flatten and a Reshape."""
    g = Net(11)

    def score(g, q, k):
        scores = scaled_after(g, q, k)
        return g.Reshape(scores, g.Compress(g.Shape(scores), np.ones(4, bool)))

    y = torch_norm(g, attention(g, score, MASKS["product"])[0], g.weight(16))
    model = g.done((y, [2, 2, 8, 16]))
    assert_centred(model, feed(model, keep=padding()), feed(model, 1, keep=padding(True)), tmp_path)


NEAR_MISSES = {
    "soft cap": {"score": lambda g, q, k: g.Mul(g.Tanh(g.Div(product(g, q, k), 2000.0)), 500.0)},
    "another axis": {
        "score": lambda g, q, k: g.Transpose(scaled_after(g, q, k), perm=[0, 1, 3, 2]),
        "axis": 2,
    },
    "a scale for each key": {
        "score": lambda g, q, k: g.Mul(product(g, q, k), 0.25 + g.weight(8, scale=1e-3))
    },
    "an ordinary fill": {"mask": lambda g, s, keep: g.Where(g.Equal(keep, 0), -300.0, s)},
    "output": {},
}


@pytest.mark.slow
@pytest.mark.parametrize("miss", NEAR_MISSES)
def test_scores_whose_common_part_matters_stay_in_fp32(miss):
    g = Net()
    y, scores = attention(g, **NEAR_MISSES[miss])
    model = g.done(y, *[scores] * (miss == "output"))
    result = search(model, feed(model, keep=padding()))
    assert "scores" in in_fp32(result)
    assert "centre_keys" not in f"{kinds(result)} {result}"
