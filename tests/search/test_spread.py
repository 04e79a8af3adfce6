"""A model that magnifies ordinary rounding from all its nodes gets whole groups pinned, along a curve."""

import pytest

from precbisect import Limits, find_culprit_layers, verify_plan
from precbisect.common.spelling import number
from precbisect.explain import phrases
from precbisect.plan.schema import Culprit
from precbisect.results.records import CulpritGroup
from precbisect.trials.budget import Budget
from tests.helpers import faulty
from tests.helpers.graphs import Builder, names, normal

BLOCKS = 80
TARGET = "rel_l2=8e-4"
pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("no_pin_is_free")]


def stack(seed=0, offset_at=None):
    """Each block errs a little. One may also lose digits, to an offset that it adds and takes away."""
    g = Builder()
    x = g.input("x", [16, 32])
    for at in range(BLOCKS):
        y = g.op("MatMul", f"{at}/dense", x, normal(32, 32, seed=seed * BLOCKS + at, scale=0.05))
        y = g.op("Mul", f"{at}/gain", g.op("Tanh", f"{at}/tanh", y), normal(32, seed=at, scale=0.3))
        if at == offset_at:
            y = g.op("Sub", "down", g.op("Add", "up", y, 150.0), 150.0)
        x = g.op("Mul", f"{at}/decay", g.op("Add", f"{at}/add", x, y), 1 - 2**-7)
    return g.model(x)


def samples(first, count=2):
    return [{"x": normal(16, 32, seed=seed)} for seed in range(first, first + count)]


@pytest.mark.parametrize("seed", range(3))
def test_the_cheap_nodes_are_pinned_with_room_for_other_samples(seed):
    result = find_culprit_layers(model := stack(seed), samples(0), target=TARGET, backend="emulator")
    parts = {name.split("/")[1] for name in names(result)}
    assert "dense" not in parts
    assert {culprit.cause for culprit in result.culprits} == {"magnified_rounding"}
    assert result.plan.error_after <= 4e-4
    assert len(result.trials) < 60
    assert verify_plan(model, result.plan, samples(100, 16), backend="emulator").target_met


def test_a_groups_place_names_as_many_nodes_as_its_title_counts():
    def node(name, role):
        return Culprit(name=name, cause="magnified_rounding", role=role)

    members = (node("a", "source"), node("moves", "carrier"), *(node(name, "source") for name in "bcde"))
    group = CulpritGroup("5 nodes", "magnified_rounding", "", (members,))
    assert phrases.location(group) == "at a, b and 3 more"


def test_the_curve_shows_what_a_looser_target_buys(tmp_path):
    result = find_culprit_layers(model := stack(), samples(0), target=TARGET, backend="emulator")
    shares = [point.fp16_share for point in result.curve]
    assert (shares[0], shares[-1], shares) == (1, 0, sorted(shares, reverse=True))
    assert result.curve[0].error == result.plan.error_before
    assert "Error by the share of work in FP32 (emulated)" in str(result)
    result.save_report(tmp_path / "report.html")
    assert (tmp_path / "report.html").read_text(encoding="utf-8").count("<progress") == len(shares)
    point = [point for point in result.curve if not point.met][-1]
    assert f"{number(point.error)} at {1 - point.fp16_share:.0%}" in phrases.curve_points(result)
    looser = find_culprit_layers(model, samples(0), target=f"rel_l2={2.1 * point.error}", backend="emulator")
    assert looser.fp16_share >= point.fp16_share > result.fp16_share


def test_an_engine_that_rounds_more_than_the_emulator_goes_further_along_the_curve(find_on_engine):
    case = stack(), samples(0)
    emulated = find_culprit_layers(*case, target=TARGET, backend="emulator")
    faults = {"noisy": {f"{at}/dense": 4e-3 for at in range(BLOCKS)}}
    result = find_on_engine(case, faults, target=TARGET, measure_latency=False)
    assert result.target_met
    assert set(names(result)) > set(names(emulated))
    assert {culprit.cause for culprit in result.culprits} == {"magnified_rounding"}
    assert result.plan.engine_builds <= 6


def test_a_few_faulty_nodes_in_the_same_model_are_still_singled_out():
    result = find_culprit_layers(stack(offset_at=30), samples(0), backend="emulator")
    assert (result.target_met, set(names(result))) == (True, {"up", "down"})


@pytest.mark.parametrize(("backend", "is_cut_short"), [("faulty", True), ("emulator", False)])
def test_the_emulator_leaves_half_of_the_time_for_the_engine(monkeypatch, backend, is_cut_short):
    def tick(line):
        if line.startswith("Trial 4 "):
            monkeypatch.setattr(Budget, "seconds", 600.0)

    faulty.install(monkeypatch)
    limits = Limits(max_seconds=1000)
    result = find_culprit_layers(
        stack(), samples(0), target=TARGET, backend=backend, limits=limits, progress=tick
    )
    assert (sum(trial.backend == "emulator" for trial in result.trials) <= 4) == is_cut_short
    assert result.target_met
    assert (result.environment.route == "emulated") != is_cut_short


@pytest.mark.parametrize("trials", [8, 20, 36])
def test_a_limit_delivers_no_plan_that_only_just_passes(trials):
    limits, plain = (
        Limits(max_trials=trials),
        find_culprit_layers(stack(), samples(0), backend="emulator").plan,
    )
    target = f"rel_l2={0.999 * plain.error_before}"
    result = find_culprit_layers(stack(), samples(0), target=target, backend="emulator", limits=limits)
    assert result.plan.error_after <= plain.error_before / 2
