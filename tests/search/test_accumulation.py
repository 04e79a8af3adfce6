"""An engine that misses by a little, because one kernel sums in FP16. The noise is injected."""

import numpy as np
import pytest

from precbisect import Plan
from precbisect.diagnose.findings import Fault, Finding
from precbisect.explain import phrases
from precbisect.explain.reasons import reason
from precbisect.graph.load import load_model
from precbisect.search import policy
from tests.helpers.graphs import INT64, Builder, names, normal
from tests.helpers.graphs_rewritten import Net
from tests.helpers.searching import find

TARGET = "rel_l2=1.5e-3"


def patches():
    """A patch Conv, and then deep products of the same kind that are innocent."""
    g = Builder()
    x = g.op(
        "Conv", "patch", g.input("x", [1, 3, 56, 56]), normal(64, 3, 28, 28, scale=0.02), strides=[28, 28]
    )
    for at in range(3):
        side = g.op("Conv", f"conv{at}", x, normal(64, 64, 3, 3, seed=at + 1, scale=0.02), pads=[1] * 4)
        x = g.op("Add", f"sum{at}", x, side)
    return g.model(x), {"x": normal(1, 3, 56, 56, seed=9)}


@pytest.fixture
def find_with_noise(find_on_engine, no_pin_is_free):
    return lambda noisy: find_on_engine(patches(), {"noisy": noisy}, target=TARGET, measure_latency=False)


def test_the_one_deep_product_is_pinned_in_one_more_build_and_its_kin_are_not(find_with_noise):
    result = find_with_noise({"patch": 2e-3})
    (culprit,) = result.culprits
    assert (result.target_met, culprit.name, culprit.cause) == (True, "patch", "accumulation")
    assert result.plan.engine_builds <= 2
    assert culprit.evidence["depth"] == 3 * 28 * 28
    assert culprit.evidence["engine_error_before"] == pytest.approx(2e-3, rel=0.1)
    assert culprit.evidence["engine_error_after"] == result.plan.error_after


@pytest.mark.slow
def test_a_likelier_product_that_is_innocent_keeps_no_pin(find_with_noise):
    result = find_with_noise({"conv1": 6e-3})
    assert (result.target_met, names(result)) == (True, ["conv1"])
    assert result.culprits[0].cause == "accumulation"
    assert result.plan.engine_builds <= 5


@pytest.mark.slow
def test_a_miss_that_sums_do_not_mend_leaves_the_products_in_fp16(find_with_noise):
    result = find_with_noise({"sum1": 2e-3})
    assert (result.target_met, names(result)) == (True, ["sum1"])
    assert result.plan.engine_builds <= 7


def test_no_build_is_spent_on_sums_that_could_not_explain_the_error(find_with_noise):
    result = find_with_noise({"sum1": 0.02})
    assert (result.target_met, names(result)) == (True, ["sum1"])
    assert result.plan.engine_builds <= 4


def cancelling_weights():
    """The halves of each sum are large, and cancel."""
    return np.repeat(np.float32([1, -1]), 512)[:, None] / 16 + normal(1024, 8, scale=0.02)


def cancelling_sums():
    g = Builder()
    x = g.op("MatMul", "deep", g.op("Abs", "size", g.input("x", [4, 1024])), cancelling_weights())
    wide = g.op("Tanh", "act", g.op("MatMul", "widen", x, normal(8, 32768, seed=1, scale=0.1)))
    return g.model(wide), {"x": normal(4, 1024, seed=2)}


def test_a_cheap_product_whose_sums_would_do_harm_is_pinned_before_any_build(no_pin_is_free):
    model, sample = cancelling_sums()
    (culprit,) = find(model, sample, target="rel_l2=2e-3", edges="none").culprits
    assert (culprit.name, culprit.cause, culprit.role) == ("deep", "accumulation", "precaution")
    assert not find(model, sample, target="rel_l2=0.1", edges="none").culprits


@pytest.mark.parametrize("is_large", [False, True])
def test_so_the_first_engine_is_right(find_on_engine, no_pin_is_free, monkeypatch, is_large):
    if is_large:
        monkeypatch.setattr(policy, "OVERLAP_MULTIPLY_ADDS", 0)
    options = {"target": "rel_l2=2e-3", "edges": "none", "measure_latency": False}
    result = find_on_engine(cancelling_sums(), {"noisy": {"deep": 5e-3}}, **options)
    assert (result.target_met, names(result), result.plan.engine_builds) == (True, ["deep"], 1)


@pytest.mark.slow
@pytest.mark.parametrize(("noise", "pinned"), [({}, []), ({"deep": 5e-3}, ["deep"])])
def test_where_that_pin_is_slow_it_stays_only_if_the_engine_needs_it(
    find_on_engine, no_pin_is_free, noise, pinned
):
    faults = {"noisy": noise, "slow_pins": {"deep": 0.3}}
    result = find_on_engine(cancelling_sums(), faults, target="rel_l2=2e-3", edges="none")
    assert (result.target_met, names(result)) == (True, pinned)


def decoder_with_offset_scores(on_samples):
    """Sums in `mix` would add the most error. Under the scores' offset, only those in `head` matter."""
    g, width = Net(), 256
    ids, offsets = g.input("ids", [1, "length"], INT64), np.ones((200, width), "f")
    offsets[3:7] = 1 if on_samples else 0.3
    x = g.Gather(g.weight(200, width), ids)
    kept = g.Concat(g.input("kept", [1, "seen", width]), x, axis=1, outputs=["all"])[0]
    side = g.MatMul(x, g.weight(width, 400, scale=0.1), name="mix", outputs=["side"])[0]
    features = g.Concat(x, g.Gather(offsets, ids), axis=2)
    head = np.concatenate([g.weight(width, 200, scale=0.06), np.full((width, 200), 40 / width, "f")])
    model = g.done(g.MatMul(features, head, name="head", outputs=["scores"])[0], kept, side)
    return model, [{"ids": np.array([[n]]), "kept": normal(1, n, width, seed=n)} for n in (3, 4, 5, 6)]


@pytest.mark.slow
@pytest.mark.parametrize("on_samples", [True, False])
def test_sums_are_ranked_by_the_check_that_missed(find_on_engine, no_pin_is_free, on_samples):
    case = decoder_with_offset_scores(on_samples)
    result = find_on_engine(case, {"noisy": {"head": 1e-3}}, measure_latency=False)
    proof = next(trial for trial in result.trials if trial.purpose == "proof")
    assert (proof.outcome, "greedy" in proof.tightest) == ("missed", not on_samples)
    (group,) = result.groups
    assert (result.target_met, group.instances[0][0].name, group.cause) == (True, "head", "accumulation")
    assert result.plan.engine_builds == 2


@pytest.mark.parametrize(("after", "end"), [(4e-4, "falls from 2e-3 to 4e-4."), (2e-3, "meets the target.")])
def test_the_reason_speaks_of_a_fall_only_if_the_error_fell(after, end):
    numbers = {"depth": 512, "engine_error_before": 2e-3, "engine_error_after": after}
    finding = Finding("patch", Fault.ACCUMULATION, numbers=numbers)
    assert reason(load_model(patches()[0]), finding).endswith(end)


@pytest.mark.slow
def test_the_summary_says_so_when_only_a_precaution_stands_between_plain_fp16_and_the_target(
    find_on_engine, no_pin_is_free
):
    result = find_on_engine(cancelling_sums(), {"noisy": {"deep": 5e-3}}, target="rel_l2=2e-3", edges="none")
    assert "No node was shown to be at fault" in phrases.plain_fp16(result)
    result = find_on_engine(patches(), {"noisy": {"patch": 2e-3}}, target=TARGET)
    assert phrases.plain_fp16(result).endswith(").")


def sums_that_feed_an_index():
    """Two equal products differ by 0, which is the index, until one of them sums in FP16."""
    g = Builder()
    size = g.op("Abs", "size", g.input("x", [4, 1024]))
    x, twin = (g.op("MatMul", name, size, cancelling_weights()) for name in ("deep", "twin"))
    gap = g.op("Mul", "scale", g.op("Sub", "gap", x, twin), np.float32(1000))
    gate = g.op("Gather", "lookup", np.ones(1, "f"), g.op("Cast", "index", gap, to=INT64))
    x = g.op("Mul", "gate", x, gate)
    wide = g.op("Tanh", "act", g.op("MatMul", "widen", x, normal(8, 32768, seed=1, scale=0.1)))
    return g.model(wide), {"x": normal(4, 1024, seed=2)}


def test_sums_with_which_the_model_cannot_run_are_harmful(no_pin_is_free, tmp_path):
    result = find(*sums_that_feed_an_index(), target="rel_l2=2e-3", edges="none")
    assert (result.target_met, names(result)) == (True, ["deep", "twin"])
    assert result.culprits[0].reason.endswith("would break the outputs (emulated).")
    result.plan.save(tmp_path / "plan.json")
    assert Plan.load(tmp_path / "plan.json") == result.plan


def test_and_they_do_not_end_the_search_for_what_an_engine_does_wrong(find_on_engine, no_pin_is_free):
    options = {"target": "rel_l2=0.012", "edges": "none", "measure_latency": False}
    result = find_on_engine(sums_that_feed_an_index(), {"noisy": {"widen": 0.025}}, **options)
    assert (result.target_met, names(result)) == (True, ["widen"])
