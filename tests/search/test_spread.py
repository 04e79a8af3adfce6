"""A model that magnifies ordinary rounding from all its nodes gets whole parts pinned, in few trials."""


import pytest

from precbisect import Limits, find_culprit_layers, verify_plan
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
def test_whole_parts_are_pinned_with_room_for_other_samples(seed):
    result = find_culprit_layers(model := stack(seed), samples(0), target=TARGET, backend="emulator")
    parts = {name.split("/")[1] for name in names(result)}
    assert "dense" not in parts
    assert len(names(result)) >= len(parts) * (BLOCKS - 1)
    assert {culprit.cause for culprit in result.culprits} == {"unexplained"}
    assert result.plan.error_after <= 4e-4
    assert len(result.trials) < 20
    assert verify_plan(model, result.plan, samples(100, 16), backend="emulator").target_met
    assert "fragile" in result.verdict


def test_the_target_that_is_offered_instead_is_one_that_plain_fp16_meets():
    result = find_culprit_layers(model := stack(), samples(0), target=TARGET, backend="emulator")
    (offer,) = (line for line in result.warnings if line.startswith("If it will do, plain FP16 meets"))
    looser = find_culprit_layers(model, samples(0), target=offer.split("'")[1::2], backend="emulator")
    assert (looser.target_met, names(looser)) == (True, [])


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
