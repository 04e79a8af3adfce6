"""How many builders a search starts by itself, and what the spare ones do."""

import os
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from functools import partial
from types import SimpleNamespace

import pytest

from precbisect import BuildOptions, Limits, Workers, find_culprit_layers, verify_plan
from precbisect.backends import choice, cuda
from precbisect.backends.base import Capabilities
from precbisect.graph.load import load_model
from precbisect.trials import serving, spare_jobs
from precbisect.trials.run import RunOptions
from precbisect.trials.serving import BackendSpec, Call, Server
from tests.helpers.faulty import Faults, FaultyBackend
from tests.helpers.graphs import Builder, broken_norm, normal
from tests.helpers.runtimes import PATIENCE, wait_for

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="elsewhere there is one builder")
GIB = 1 << 30


def pretend_machine(monkeypatch, tmp_path, cores=16, container="max", gpu=80):
    (limit := tmp_path / "memory.max").write_text(f"{container}\n")
    monkeypatch.setattr(spare_jobs, "_CONTAINER_LIMITS", (str(limit), str(tmp_path / "absent")))
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(cores))
    pages, sysconf = 128 * GIB // os.sysconf("SC_PAGE_SIZE"), os.sysconf
    monkeypatch.setattr(os, "sysconf", lambda name: pages if name == "SC_PHYS_PAGES" else sysconf(name))
    monkeypatch.setattr(cuda, "memory_bytes", lambda: gpu * GIB)


@pytest.mark.parametrize(
    ("machine", "convs", "max_builds", "jobs"),
    [
        ({}, 1, 40, 4),
        ({}, 5, 40, 1),
        ({}, 1, 10, 1),
        ({"cores": 8}, 1, 40, 2),
        ({"cores": 2}, 1, 40, 1),
        ({"container": 20 * GIB}, 1, 40, 2),
        ({"container": 4 * GIB}, 1, 40, 1),
        ({"gpu": 4}, 1, 40, 1),
    ],
)
def test_the_jobs_follow_the_machine_and_the_model(monkeypatch, tmp_path, machine, convs, max_builds, jobs):
    pretend_machine(monkeypatch, tmp_path, **machine)
    g = Builder()
    value = g.input("x", [1, 2, 4, 4])
    for number in range(convs):
        value = g.op("Conv", f"conv{number}", value, normal(2, 2, 1, 1))
    jobs_with = partial(spare_jobs.jobs_for, load_model(g.model(value)), Limits(max_builds=max_builds))
    assert (jobs_with(BuildOptions()), jobs_with(BuildOptions(timing_cache="kernels"))) == (jobs, 1)


class Local(FaultyBackend):
    """No build ends until `together` have begun."""

    capabilities = Capabilities(builds_engines=True, builds_here=True)

    def __init__(self, started, begun, together, setup):
        super().__init__(Faults(), setup)
        self.started, self.begun, self.together = started, begun, together

    def describe(self, options):
        self.started.add(self)
        return super().describe(options)

    def prepare(self, model, variant, engine):
        if not engine.exists():
            self.begun.append(variant.typing.pinned)
            wait_for(lambda: len(self.begun) >= self.together)
        super().prepare(model, variant, engine)


def with_local_builder(monkeypatch, tmp_path, together):
    pretend_machine(monkeypatch, tmp_path)
    started, begun = set(), []
    monkeypatch.setitem(choice._BY_NAME, "local", {"local": partial(Local, started, begun, together)})
    return started, begun


@pytest.mark.slow
def test_the_engines_to_compare_with_are_built_beside_the_proof(monkeypatch, tmp_path):
    _, begun = with_local_builder(monkeypatch, tmp_path, together=3)
    result = find_culprit_layers(*broken_norm(), backend="local")
    assert result.target_met
    assert len(set(begun)) == len(begun) == result.plan.engine_builds == 3
    assert all(figures.latency_ms for figures in result.figures.values())


@pytest.mark.slow
def test_the_first_builder_starts_alone_and_a_spare_one_after_it(monkeypatch, tmp_path):
    started, _ = with_local_builder(monkeypatch, tmp_path, together=1)
    steps, describe = [], Local.describe

    def slowly(*given):
        steps.append("begins")
        time.sleep(0.05)
        environment = describe(*given)
        steps.append("ends")
        return environment

    monkeypatch.setattr(Local, "describe", slowly)
    assert find_culprit_layers(*broken_norm(), backend="local", measure_latency=False).target_met
    assert (steps, len(started)) == (["begins", "ends"] * 2, 2)


@pytest.mark.slow
def test_one_job_and_other_commands_start_one_builder(monkeypatch, tmp_path):
    started, _ = with_local_builder(monkeypatch, tmp_path, together=1)
    model, sample = broken_norm()
    plan = find_culprit_layers(model, sample, backend="local", workers=Workers(jobs=1)).plan
    assert len(started) == 1
    assert verify_plan(model, plan, sample, backend="local").target_met
    assert len(started) == 2


def test_of_the_idle_builders_the_one_that_has_worked_longest_is_next(monkeypatch):
    clock, used = SimpleNamespace(now=0), []
    monkeypatch.setattr(serving, "time", SimpleNamespace(monotonic=lambda: clock.now))
    server = Server(BackendSpec(partial(FaultyBackend, Faults()), RunOptions().setup, BuildOptions()))
    environment = server.run(Call(None, (), None, None), None, None)

    def run(ends_at, meanwhile=lambda: None):
        def task(backend, *_):
            used.append(backend)
            meanwhile()
            clock.now = ends_at

        server.run(Call(task, (), None, environment), None, None)

    with closing(server):
        # By this clock, the builder that is back first has worked for a minute, and the other a second.
        run(1, meanwhile=lambda: run(60))
        run(2)
    assert used[2] is used[1] is not used[0]


def test_a_task_waits_for_the_spare_builder_that_is_starting():
    opened, may_start = [], threading.Event()

    class Slow(FaultyBackend):
        def describe(self, options):
            opened.append(self)
            assert self is opened[0] or may_start.wait(PATIENCE)
            return super().describe(options)

    server = Server(BackendSpec(partial(Slow, Faults()), RunOptions().setup, BuildOptions()))
    environment = server.run(Call(None, (), None, None), None, None)

    def run(task):
        return server.run(Call(task, (), None, environment), None, None)

    def beside_another(backend, *_):
        threading.Timer(0.05, may_start.set).start()
        return [backend, run(lambda other, *_: may_start.is_set() and other)]

    with closing(server), ThreadPoolExecutor(1) as threads:
        threads.submit(server.open_spare, None)
        wait_for(lambda: len(opened) == 2)
        assert run(beside_another) == opened
