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
from precbisect.errors import BuildError
from precbisect.graph.load import load_model
from precbisect.trials import serving, spare_jobs
from precbisect.trials.pool import Pool
from precbisect.trials.remote import Remote
from precbisect.trials.run import RunOptions
from precbisect.trials.serving import BackendSpec, Call, Server
from tests.helpers.faulty import Faults, FaultyBackend
from tests.helpers.graphs import Builder, broken_norm, normal
from tests.helpers.runtimes import PATIENCE, wait_for
from tests.helpers.scripted import NOISY, chain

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
def test_the_builders_of_the_three_engines_start_together_and_no_other_after_them(monkeypatch, tmp_path):
    started, _ = with_local_builder(monkeypatch, tmp_path, together=3)
    together, describe = threading.Barrier(3), Local.describe

    def unevenly(*given):
        time.sleep(0.1 * together.wait(PATIENCE))
        return describe(*given)

    monkeypatch.setattr(Local, "describe", unevenly)
    assert find_culprit_layers(*broken_norm(), backend="local").target_met
    assert len(started) == 3


@pytest.mark.slow
@pytest.mark.parametrize("admitted", [0, 2])
def test_a_gpu_that_admits_one_process_gets_one_builder(monkeypatch, tmp_path, admitted):
    started, _ = with_local_builder(monkeypatch, tmp_path, together=1)
    opened, together, describe = [], threading.Barrier(3), Local.describe

    def opener(setup):
        opened.append(Local(started, [], 1, setup))
        return opened[-1]

    def exclusively(backend, options):
        together.wait(PATIENCE)
        if backend is not opened[admitted]:
            raise BuildError("CUDA-capable device is busy or unavailable")
        return describe(backend, options)

    monkeypatch.setattr(choice, "capabilities", lambda _: Local.capabilities)
    monkeypatch.setitem(choice._BY_NAME, "local", {"local": opener})
    monkeypatch.setattr(Local, "describe", exclusively)
    result = find_culprit_layers(*broken_norm(), backend="local")
    assert result.target_met and all(figures.latency_ms for figures in result.figures.values())
    assert (len(opened), len(started)) == (3, 1)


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


def pool_of_four(are_spare=True, remote=None):
    spec = BackendSpec(partial(FaultyBackend, Faults()), RunOptions().setup, BuildOptions())
    return closing(Pool(spec, 4, remote, are_spare=are_spare))


def test_the_task_that_was_started_first_gets_the_best_builder_however_slow_its_thread():
    def start(pool, both, delay):
        def task(backend, *_):
            both.wait(PATIENCE)
            return backend

        return pool.start(lambda run: time.sleep(delay) or run(task, None, None))

    with pool_of_four() as pool:
        pool.describe()
        best = pool.call(lambda backend, *_: time.sleep(0.1) or backend, None, None)
        both = threading.Barrier(2)
        first, second = start(pool, both, delay=0.1), start(pool, both, delay=0)
        assert first.result() is best is not second.result()


def test_a_task_that_fails_before_it_has_a_builder_holds_up_no_other():
    with pool_of_four() as pool:
        pool.describe()
        failed = pool.start(lambda _: 1 / 0)
        assert pool.start(lambda run: run(lambda *_: "ran", None, None)).result(PATIENCE) == "ran"
        assert isinstance(failed.exception(), ZeroDivisionError)


@pytest.mark.parametrize("is_remote", [False, True])
def test_an_abort_also_ends_a_task_that_has_no_builder_yet(is_remote):
    with (
        ThreadPoolExecutor(1) as workers,
        pool_of_four(remote=Remote(workers, 1) if is_remote else None) as pool,
    ):
        pool.describe()
        aborted, ran = threading.Event(), []
        late = pool.start(
            lambda run: aborted.wait(PATIENCE) and run(lambda *_: ran.append("late"), None, None)
        )
        pool.abort()
        aborted.set()
        assert isinstance(late.exception(), BuildError)
        pool.call(lambda *_: ran.append("next"), None, None)
    assert ran == ["next"]


@pytest.mark.parametrize(("are_spare", "idle", "beside_one"), [(True, 2, 1), (False, 4, 4)])
def test_spare_builders_take_guesses_only_while_warm_and_idle(monkeypatch, are_spare, idle, beside_one):
    clock, together = threading.local(), threading.Barrier(3)
    monkeypatch.setattr(serving, "time", SimpleNamespace(monotonic=lambda: getattr(clock, "now", 0)))

    def build(*given):
        together.wait(PATIENCE)
        clock.now = getattr(clock, "now", 0) + given[-1]

    with pool_of_four(are_spare) as pool:
        pool.describe()
        # The proof, plain FP16 and FP32.
        for future in [pool.start(lambda run, s=s: run(build, None, None, s)) for s in (85, 99, 20)]:
            future.result()
        assert pool.jobs_for_guesses == idle
        assert pool.call(lambda *_: pool.jobs_for_guesses, None, None) == beside_one


@pytest.mark.slow
@pytest.mark.parametrize("warm", [1, 4])
def test_a_search_on_the_engine_builds_guesses_only_on_warm_builders(monkeypatch, tmp_path, warm):
    pretend_machine(monkeypatch, tmp_path)
    monkeypatch.setattr(FaultyBackend, "capabilities", Local.capabilities)
    monkeypatch.setattr(Server, "warm_and_idle", warm)
    monkeypatch.setitem(choice._BY_NAME, "local", {"local": partial(FaultyBackend, Faults(noisy=NOISY))})
    search = partial(find_culprit_layers, *chain(), backend="local", measure_latency=False)
    alone, spare = search(workers=Workers(jobs=1)), search()
    assert spare.pinned == alone.pinned
    assert (spare.plan.engine_builds > alone.plan.engine_builds) == (warm > 1)
