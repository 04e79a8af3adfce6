"""Fused norms go back to FP16 only if that is safe, right and faster. The engine's faults are injected."""

import numpy as np
import pytest

from precbisect import Limits, PrecbisectError
from precbisect.api.hosts import on_every_host
from precbisect.cures import UnfuseNorms
from precbisect.plan.schema import RewriteRecord
from tests.helpers.graphs import BOOL, normal
from tests.helpers.graphs_rewritten import SPELLINGS, WIDTH, Net, assert_sound, torch_norm
from tests.helpers.plans import without_rewrites
from tests.helpers.searching import holds, in_fp32, kinds, search

SHAPE = (2, 4, WIDTH)
SAMPLE, UNSEEN = ({"x": normal(*SHAPE, seed=seed)} for seed in (0, 1))
SLOW_NORMS = {"LayerNormalization": 0.04}
BOTH = ["fuse_norms", "unfuse_norms"]


@pytest.fixture
def find_timed(find_on_engine):
    def run(model, sample=SAMPLE, faults=(), **options):
        result = find_on_engine((model, sample), {"slow_pins": SLOW_NORMS, **dict(faults)}, **options)
        assert result.target_met
        return result

    return run


def one_norm(opset=14, spelling=torch_norm, **options):
    g = Net(opset)
    normed = spelling(g, g.input("x", SHAPE), g.weight(WIDTH), g.weight(WIDTH), **options)
    return g.done(g.Tanh(normed))


def inverse_in(model):
    return f"{model.graph.node[-2].name}__inverse"


@pytest.mark.slow
@pytest.mark.parametrize("opset", [11, 18])
@pytest.mark.parametrize("spelling", SPELLINGS)
def test_the_faster_engine_is_delivered(find_timed, spelling, opset, tmp_path):
    model = one_norm(opset, spelling)
    result = find_timed(model)
    assert kinds(result) == BOTH
    assert not in_fp32(result)
    assert result.figures["mixed"].latency_ms == result.plan.proofs[0].latency_ms == 1
    assert result.plan.engine_builds <= 4
    assert not result.warnings
    assert "Writes 1 fused norm out anew in FP16" in " ".join(str(result).split())
    assert_sound(model, result, UNSEEN, tmp_path, builds=spelling is torch_norm)
    assert holds(model, without_rewrites(result.plan), SAMPLE)


@pytest.mark.slow
def test_a_norm_over_another_axis(find_timed, tmp_path):
    g = Net(14)
    model = g.done(torch_norm(g, g.input("x", SHAPE), axes=[1, 2]), torch_norm(g, g.Abs("x"), axes=[0, 2]))
    result = find_timed(model)
    assert len(result.plan.rewrites[1].parameters["norms"]) == 2
    assert_sound(model, result, UNSEEN, tmp_path)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("options", "most"),
    [
        ({"faults": {"slow_pins": {"LayerNormalization": 0.015}}}, 3),
        ({"faults": {"missing_ops": ("LayerNormalization",)}}, 3),
        ({"measure_latency": False}, 1),
        ({"rewrites": False}, 2),
        ({"limits": Limits(max_builds=3)}, 3),
    ],
)
def test_no_build_is_spent_where_it_is_not_wanted(find_timed, options, most):
    result = find_timed(one_norm(), **options)
    assert "unfuse_norms" not in kinds(result)
    assert result.plan.engine_builds <= most


def test_the_emulator_alone_never_unfuses():
    assert kinds(search(one_norm(), SAMPLE)) == ["fuse_norms"]


def assert_tried_in_vain(result, outcome):
    assert kinds(result) == ["fuse_norms"]
    assert {trial.outcome for trial in result.trials if trial.backend == "tensorrt"} == {"met", outcome}
    # The mixed, FP16 and FP32 engines, and the one that was in vain.
    assert result.plan.engine_builds == 4
    assert result.figures["mixed"].latency_ms == 1.04


@pytest.mark.slow
def test_an_engine_that_gets_them_wrong_is_not_delivered(find_timed):
    model = one_norm()
    assert_tried_in_vain(find_timed(model, faults={"noisy": {inverse_in(model): 0.5}}), "missed")


@pytest.mark.slow
def test_a_build_that_fails_costs_no_answer(find_timed):
    assert_tried_in_vain(find_timed(one_norm(), faults={"accidents": {4: "raise"}}), "failed")


@pytest.mark.slow
def test_an_engine_that_is_no_faster_is_not_delivered(find_timed):
    model = one_norm()
    result = find_timed(model, faults={"slow_pins": {"graph/Tanh1": 0.04}}, force_fp32=["graph/Tanh1"])
    assert_tried_in_vain(result, "met")


def in_a_branch_that_no_sample_takes(g, x):
    then, otherwise = Net(14, name="then"), Net(14, name="else")
    normed, other = then.graph((torch_norm(then, x), SHAPE)), otherwise.graph((otherwise.Abs(x), SHAPE))
    return g.If("flag", then_branch=normed, else_branch=other)


RISKY = {
    "overflows": lambda g, x: torch_norm(g, g.Mul(x, 300.0)),
    "its sum lacks headroom": lambda g, x: torch_norm(g, g.Mul(x, (8000 / WIDTH) ** 0.5)),
    "a constant row would give NaN": lambda g, x: torch_norm(g, g.Abs(x), epsilon=1e-12),
    "underflows": lambda g, x: torch_norm(g, g.Mul(x, 1e-4), epsilon=1e-7),
    "is rescaled": lambda g, x: torch_norm(g, g.Add(x, g.dense(x, 4e4)), epsilon=1.0),
    "was never seen": in_a_branch_that_no_sample_takes,
}


@pytest.mark.slow
@pytest.mark.parametrize("risk", RISKY)
def test_a_norm_that_needs_fp32_stays_fused(find_timed, risk, monkeypatch):
    g = Net(14)
    x, _ = g.input("x", SHAPE), g.input("flag", [], BOOL)
    safe = torch_norm(g, g.Neg(x))
    model = g.done(safe, (RISKY[risk](g, x), SHAPE))
    tried, apply = [], UnfuseNorms.apply
    monkeypatch.setattr(UnfuseNorms, "apply", lambda self, on: tried.append(self.norms) or apply(self, on))
    result = find_timed(model, SAMPLE | {"flag": np.array(False)})
    assert len(result.plan.rewrites[0].parameters["norms"]) == 2
    assert tried == [(next(node.name for node in model.graph.node if safe in node.output),)]


@pytest.mark.slow
def test_a_search_from_the_plan_keeps_it(find_timed):
    first = find_timed(one_norm())
    assert find_timed(one_norm(), from_plan=first.plan).plan.rewrites == first.plan.rewrites


@pytest.mark.slow
def test_each_entry_can_be_deleted_or_says_why_not(find_timed):
    model = one_norm()
    plan = find_timed(model).plan
    assert holds(model, plan.model_copy(update={"rewrites": plan.rewrites[:1]}), UNSEEN)
    with pytest.raises(PrecbisectError, match=r"'unfuse_norms' cannot be applied.*no LayerNormalization"):
        holds(model, plan.model_copy(update={"rewrites": plan.rewrites[1:]}), UNSEEN)


@pytest.mark.parametrize(("has_bias", "axis"), [(False, -1), (True, 2)])
def test_an_edit_that_names_a_norm_of_another_form_is_refused(has_bias, axis):
    g = Net(17)
    weights = [g.weight(WIDTH)] * (1 + has_bias)
    model = g.done(g.LayerNormalization(g.input("x", SHAPE), *weights, axis=axis, name="norm"))
    record = RewriteRecord(kind="unfuse_norms", parameters={"norms": ["norm"]})
    with pytest.raises(PrecbisectError, match="'norm' is not a norm as 'fuse_norms' writes them"):
        holds(model, search(model, SAMPLE).plan.model_copy(update={"rewrites": (record,)}), SAMPLE)


def samples_with(scale, at):
    return [{"x": normal(*SHAPE, seed=seed, scale=scale if seed == at else 1)} for seed in range(8)]


@pytest.mark.slow
@pytest.mark.parametrize("at", range(8))
def test_headroom_counts_on_held_out_samples_too(find_timed, at):
    assert kinds(find_timed(one_norm(), samples_with(30, at))) == ["fuse_norms"]


@pytest.mark.slow
def test_the_held_out_error_is_that_of_the_delivered_engine(find_timed):
    model, samples = one_norm(), samples_with(1, 0)
    result = find_timed(model, samples, {"noisy": {inverse_in(model): 0.012}})
    assert kinds(result) == BOTH
    assert result.plan.error_after / 2 < result.held_out.error <= result.plan.error_after


@pytest.mark.slow
def test_speed_is_not_bought_with_a_cliff_beside_the_samples(find_timed):
    result = find_timed(one_norm(epsilon=1e-7), {"x": normal(*SHAPE, scale=1.5e-3)})
    assert (kinds(result), result.warnings) == (["fuse_norms"], ())


@pytest.mark.slow
def test_a_plan_gains_it_only_while_no_engine_has_proved_it(find_timed):
    model = one_norm()
    assert kinds(find_timed(model, from_plan=search(model, SAMPLE).plan)) == BOTH
    first = find_timed(model, faults={"gpu": "A"}, measure_latency=False)
    second = find_timed(model, faults={"gpu": "B"}, from_plan=first.plan)
    assert kinds(second) == ["fuse_norms"]
    assert {proof.gpu for proof in second.plan.own_proofs()} >= {"A", "B"}


@pytest.mark.slow
def test_louder_samples_take_it_out_of_a_plan(find_timed):
    model = one_norm()
    result = find_timed(model, {"x": 400 * SAMPLE["x"]}, from_plan=find_timed(model).plan)
    assert (kinds(result), in_fp32(result)) == (["fuse_norms"], {})


@pytest.mark.slow
@pytest.mark.parametrize("hosts", ["AB", "BA"])
def test_one_gpu_that_gets_it_wrong_takes_it_out_for_all(find_timed, hosts):
    model = one_norm()
    faults = {"A": {"noisy": {inverse_in(model): 0.5}, "in_fp32_too": True}, "B": {}}
    result = on_every_host(
        lambda h, plan: find_timed(model, SAMPLE, faults[h] | {"gpu": h}, from_plan=plan), hosts
    )
    assert (kinds(result), in_fp32(result)) == (["fuse_norms"], {})
    assert {proof.gpu for proof in result.plan.own_proofs() if proof.target_met} >= {"A", "B"}
