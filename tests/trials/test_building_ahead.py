"""A large model's likely plan is built while the emulator still checks it."""

import threading
from concurrent.futures import wait
from functools import partial

import pytest

from precbisect import find_culprit_layers
from precbisect.backends import choice
from precbisect.search import policy
from precbisect.trials.oracle import Oracle
from tests.helpers.faults import square_in_rms_norm
from tests.helpers.faulty import Faults, FaultyBackend
from tests.helpers.graphs import Builder, normal
from tests.helpers.graphs_beyond import loud_row
from tests.helpers.runtimes import PATIENCE
from tests.helpers.searching import find

pytestmark = pytest.mark.slow


class Recording(FaultyBackend):
    """Notes the pins of each build. A build with other pins than `final` never ends."""

    def __init__(self, built, begun, final, setup):
        super().__init__(Faults(), setup)
        self.built, self.begun, self.final = built, begun, final

    def build(self, model, variant, engine):
        self.built.append(variant.typing.pinned)
        self.begun.set()
        if variant.typing.pinned != self.final:
            self.worker.call("build", "hang")
        super().build(model, variant, engine)


def builds_of(monkeypatch, case, **options):
    """The result and the pins of each build, where the edge samples wait for a build to begin."""
    final = find(*case, **options)._deliverables.variant.typing.pinned
    built, begun, edge_misses = [], threading.Event(), Oracle.edge_misses

    def after_a_build_began(oracle, assignment):
        assert begun.wait(PATIENCE)
        return edge_misses(oracle, assignment)

    monkeypatch.setattr(Oracle, "edge_misses", after_a_build_began)
    monkeypatch.setattr(policy, "OVERLAP_MULTIPLY_ADDS", 0)
    monkeypatch.setitem(choice._BY_NAME, "faulty", {"faulty": partial(Recording, built, begun, final)})
    return find_culprit_layers(*case, backend="faulty", measure_latency=False, **options), built, final


def test_a_right_guess_is_the_proof(monkeypatch):
    result, built, final = builds_of(monkeypatch, square_in_rms_norm(), edges="none")
    assert result.target_met
    assert built == [final]
    assert result.plan.engine_builds == 1


def test_a_wrong_guess_is_ended_and_not_counted(monkeypatch):
    result, built, final = builds_of(monkeypatch, loud_row()[:2])
    assert result.target_met
    assert built[0] != final == built[-1]
    assert result.plan.engine_builds == 1


def test_a_guess_has_the_precautions(monkeypatch):
    g = Builder()
    scores = g.op("Sigmoid", "scores", g.op("MatMul", "dense", g.input("x", [8, 16]), 2 * normal(16, 16)))
    result, built, final = builds_of(monkeypatch, (g.model(scores), {"x": normal(8, 16, seed=1)}))
    assert {culprit.role for culprit in result.culprits} >= {"precaution"}
    assert built == [final]


def test_a_guess_of_plain_fp16_that_misses_is_timed_without_another_build(monkeypatch, find_on_engine):
    monkeypatch.setattr(policy, "OVERLAP_MULTIPLY_ADDS", 0)
    prefetch = Oracle.prefetch

    def to_the_end(oracle, assignments, **options):
        prefetch(oracle, assignments, **options)
        wait(oracle.runner.ahead.values())

    monkeypatch.setattr(Oracle, "prefetch", to_the_end)
    result = find_on_engine(loud_row()[:2], {})
    assert (result.target_met, result.figures["fp16"].met) == (True, False)
    assert "rebuild" not in {trial.purpose for trial in result.trials}
