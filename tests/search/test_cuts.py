"""An engine that misses grossly is searched on one block, whose builds are quick. The faults are injected."""

from collections import Counter
from dataclasses import replace
from functools import partial

import pytest

from precbisect import Limits, find_culprit_layers
from precbisect.backends import choice
from precbisect.trials.budget import Budget
from tests.helpers.faulty import Faults, FaultyBackend
from tests.helpers.graphs import Builder, names
from tests.helpers.graphs_repeated import DEPTH, each, hidden, noisy, transformer


class Counting(FaultyBackend):
    def __init__(self, faults, sizes, setup):
        super().__init__(faults, setup)
        self.sizes = sizes

    def prepare(self, model, variant, engine):
        if not engine.exists():
            self.sizes["whole" if len(model.nodes) > 13 * DEPTH else "cut"] += 1
        super().prepare(model, variant, engine)


@pytest.fixture
def find_and_count(monkeypatch):
    def run(faults, **options):
        """The result, and how many builds were of the whole model and of a cut."""
        sizes = Counter()
        monkeypatch.setitem(choice._BY_NAME, "faulty", {"faulty": partial(Counting, Faults(**faults), sizes)})
        case = transformer(Builder())
        return find_culprit_layers(*case, backend="faulty", measure_latency=False, **options), sizes

    return run


@pytest.mark.slow
@pytest.mark.parametrize(("name", "cuts"), [("act", 4), ("norm", 6)])
def test_a_cheap_cure_is_found_on_a_cut_and_proved_on_the_whole_in_one_build(find_and_count, name, cuts):
    result, builds = find_and_count(noisy(each(name)))
    assert (result.target_met, names(result)) == (True, each(name))
    assert builds["whole"] <= 2
    assert 0 < builds["cut"] <= cuts
    assert result.plan.engine_builds == builds.total()
    assert [len(group.instances) for group in result.groups] == [DEPTH]


@pytest.mark.slow
def test_a_costly_pin_stays_only_in_the_block_that_needs_it(find_and_count):
    result, builds = find_and_count(noisy(["0.up"]))
    assert (result.target_met, names(result)) == (True, ["0.up"])
    assert builds["whole"] <= 6
    assert builds.total() <= 10


@pytest.mark.slow
def test_the_last_block_is_tried_if_the_first_is_sound(find_and_count):
    result, builds = find_and_count(noisy(each("up")[-1:]))
    assert (result.target_met, names(result)) == (True, each("up")[-1:])
    assert builds["cut"] >= 2
    assert builds["whole"] <= 8
    assert builds.total() <= 13


@pytest.mark.slow
def test_a_cure_from_a_cut_that_does_not_mend_the_whole_is_not_kept_in_sound_blocks(find_and_count):
    result, builds = find_and_count(noisy(["0.act", "6.up"]))
    assert (result.target_met, set(names(result))) == (True, {"0.act", "6.up"})
    assert builds["cut"] > 0
    assert builds.total() <= 11


def test_a_barrier_from_a_cut_goes_to_every_block(find_and_count):
    result, builds = find_and_count(hidden(each("softmax")) | {"in_fp32_too": True})
    assert (result.target_met, names(result)) == (True, [])
    assert builds["whole"] <= 2
    assert [rewrite.parameters["nodes"] for rewrite in result.plan.rewrites] == [each("scale")]


@pytest.mark.slow
def test_a_second_run_builds_no_cut_again(find_and_count, tmp_path):
    (first, _), (second, builds) = (find_and_count(noisy(each("act")), work_dir=tmp_path) for _ in range(2))
    assert (names(second), builds) == (names(first), {})


@pytest.mark.slow
@pytest.mark.parametrize("most", [5, 6])
def test_what_a_cut_has_located_outlasts_a_limit(find_and_count, most):
    result, _ = find_and_count(noisy(each("act")) | {"in_fp32_too": True}, limits=Limits(max_builds=most))
    assert not result.target_met
    assert sum("first diverges at '0.act'" in note for note in result.notes) == 1


@pytest.mark.slow
def test_a_time_limit_leaves_time_for_the_fp32_engine(find_and_count, monkeypatch):
    """Each build takes 100 s, and the search on a cut would need more than are left."""
    record = Budget.record
    monkeypatch.setattr(Budget, "seconds", property(lambda budget: 100.0 * budget.builds))
    monkeypatch.setattr(
        Budget,
        "record",
        lambda budget, trial: record(budget, replace(trial, seconds=100.0 * bool(budget.builds))),
    )
    faults = noisy([*each("act"), *each("norm")])
    result, _ = find_and_count(faults, limits=Limits(max_seconds=450))
    assert result.target_met
