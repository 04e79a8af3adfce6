"""Trials side by side: threads, devices, executors and a real Dask cluster on loopback."""

import _thread
import multiprocessing
import os
import signal
import socket
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from functools import partial
from itertools import combinations

import numpy as np
import psutil
import pytest
from distributed import Client, LocalCluster

from precbisect import Limits, Metric, Plan, Workers, find_culprit_layers
from precbisect.backends import choice
from precbisect.backends.emulator.backend import Emulator
from precbisect.errors import BackendError, OptionError, TargetError
from precbisect.trials import remote, remote_worker
from tests.helpers.commands import run_cli, save_case
from tests.helpers.faulty import Faults, FaultyBackend
from tests.helpers.graphs import names
from tests.helpers.plans import essence
from tests.helpers.runtimes import PATIENCE, wait_for
from tests.helpers.scripted import NOISY, Script, arguments, chain, is_gone, started

CANCELLING = {"lift1", "lower1", "lift4", "lower4"}


def emulate(workers=None, **options):
    return find_culprit_layers(*chain(offset=300.0), backend="emulator", workers=workers, **options)


def path_of(result):
    return essence(result.plan), [(trial.purpose, trial.pinned, trial.error) for trial in result.trials]


def intervals(log):
    rows = (line.split() for line in log.read_text().splitlines())
    return [(what, float(start), float(end), device) for what, start, end, device in rows]


def overlaps(log):
    return {(a[0], b[0]) for a, b in combinations(intervals(log), 2) if a[1] < b[2] and b[1] < a[2]}


@pytest.fixture(scope="module")
def serial():
    result = emulate()
    assert set(names(result)) == CANCELLING
    # With fewer, there would be little to run side by side.
    assert len(result.trials) >= 7
    return result


@pytest.fixture(scope="module")
def processes():
    with ProcessPoolExecutor(2, multiprocessing.get_context("spawn")) as executor:
        yield executor


@pytest.mark.slow
@pytest.mark.parametrize("jobs", [2, 5])
def test_jobs_take_the_serial_path(serial, jobs):
    assert path_of(emulate(Workers(jobs=jobs))) == path_of(serial)


@pytest.mark.slow
def test_threads_take_the_serial_path_and_keep_nothing(serial):
    with ThreadPoolExecutor(3) as executor:
        assert path_of(emulate(Workers(executor=executor, jobs=3))) == path_of(serial)
    assert not remote_worker.CLIENTS.pools()


@pytest.mark.slow
def test_processes_take_the_serial_path(serial, processes):
    assert path_of(emulate(Workers(executor=processes))) == path_of(serial)


@pytest.mark.slow
def test_a_metric_that_cannot_be_sent_ends_the_run(processes):
    with pytest.raises(BackendError, match="pickle any metric"):
        emulate(Workers(executor=processes), target=Metric(lambda *_: 0.0, at_most=1))


def test_a_metric_that_raises_ends_the_run():
    with ThreadPoolExecutor(1) as executor, pytest.raises(TargetError, match="ZeroDivisionError"):
        emulate(Workers(executor=executor), target=Metric(lambda *_: 1 / 0, at_most=1))


@pytest.mark.slow
def test_an_executor_that_stops_working_ends_the_run():
    executor = ThreadPoolExecutor(1)
    with pytest.raises(BackendError, match="executor cannot run trials"):
        emulate(Workers(executor=executor), progress=lambda line: "Trial 3" in line and executor.shutdown())
    for pool in remote_worker.CLIENTS.pools():
        remote_worker.release(pool)


@pytest.mark.slow
def test_a_worker_that_is_never_released_closes_its_backends(monkeypatch, serial):
    monkeypatch.setattr(remote.Remote, "broadcast", lambda *_: None)
    monkeypatch.setattr(remote_worker, "IDLE_SECONDS", 0.002)
    with ThreadPoolExecutor(2) as executor:
        assert path_of(emulate(Workers(executor=executor))) == path_of(serial)
    wait_for(lambda: not remote_worker.CLIENTS.pools())


class Meeting(FaultyBackend):
    """No build ends until builds have begun on two devices."""

    def _spend(self, what, seconds):
        folder = self.faults.log.parent
        (folder / f"device{self.setup.device}").touch()
        wait_for(lambda: len(list(folder.glob("device*"))) > 1)
        super()._spend(what, seconds)


@pytest.mark.slow
@pytest.mark.parametrize("where", ["here", "processes"])
def test_builds_overlap_on_their_devices_and_timings_overlap_nothing(monkeypatch, request, tmp_path, where):
    log = tmp_path / "log"
    opener = partial(Meeting, Faults(noisy=NOISY, log=log, build_seconds=0.1))
    monkeypatch.setitem(choice._BY_NAME, "faulty", {"faulty": opener})
    executor = None if where == "here" else request.getfixturevalue(where)
    # With a third job, two builds on one device could take both processes.
    workers = Workers(jobs=2 if executor else 3, devices=[2, 5], executor=executor)
    result = find_culprit_layers(*chain(offset=300.0), backend="faulty", workers=workers)
    assert set(names(result)) == CANCELLING | set(NOISY)
    assert {device for what, *_, device in intervals(log) if what == "build"} == {"2", "5"}
    assert sum(what == "timing" for what, *_ in intervals(log)) >= 3
    assert overlaps(log) <= {("build", "build")}


@pytest.mark.slow
def test_unlike_gpus_are_refused(monkeypatch):
    def opener(setup):
        return FaultyBackend(Faults(gpu=f"GPU {setup.device}", build_seconds=0.5), setup)

    monkeypatch.setitem(choice._BY_NAME, "faulty", {"faulty": opener})
    with pytest.raises(OptionError, match=r"workers differ.*GPU 0.*GPU 1"):
        find_culprit_layers(*chain(offset=300.0), backend="faulty", workers=Workers(devices=[0, 1]))


@pytest.mark.slow
@pytest.mark.parametrize("most", [1, 2, 5, 9])
def test_limits_hold_with_jobs(monkeypatch, tmp_path, most):
    script = Script(tmp_path).install(monkeypatch)
    options = {"backend": "scripted", "workers": Workers(jobs=4)}
    result = find_culprit_layers(*chain(), limits=Limits(max_builds=most), **options)
    assert len(script.builds()) <= result.plan.engine_builds <= most
    assert emulate(Workers(jobs=4), limits=Limits(max_trials=most + 1)).plan.trials <= most + 1


@pytest.mark.slow
def test_an_interrupt_does_not_wait_for_an_executors_build(monkeypatch, tmp_path):
    script = Script(tmp_path, {1: "hang"}).install(monkeypatch)

    def interrupt():
        wait_for(script.marker.exists)
        _thread.interrupt_main()

    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    with ThreadPoolExecutor(3) as executor, pytest.raises(KeyboardInterrupt):
        executor.submit(interrupt)
        # With comparisons, the build that hangs could be one of those, and the answer would stand.
        find_culprit_layers(
            *chain(offset=300.0),
            backend="scripted",
            workers=Workers(executor=executor),
            measure_latency=False,
        )
    signal.signal(signal.SIGINT, previous)
    assert is_gone(int(script.marker.read_text()))


@pytest.fixture(scope="module")
def cluster():
    # The scheduler's health pages cannot be turned off, so they stay on loopback too.
    with LocalCluster(
        n_workers=2,
        threads_per_worker=1,
        processes=True,
        host="127.0.0.1",
        dashboard_address=None,
        scheduler_kwargs={"dashboard": False, "dashboard_address": "127.0.0.1:0"},
    ) as opened:
        yield opened


class Mortal(Emulator):
    """The first worker to be given some pins, but not all, is killed in mid-trial."""

    def __init__(self, grave, setup):
        super().__init__(setup)
        self.grave = grave

    def prepare(self, model, variant, engine=None):
        if 0 < len(variant.typing.pinned) < len(model.pinnable):
            try:
                self.grave.touch(exist_ok=False)
            except FileExistsError:
                pass
            else:
                psutil.Process().kill()
        return super().prepare(model, variant, engine)


@pytest.mark.slow
def test_dask_gives_the_serial_plan_though_a_worker_is_killed(monkeypatch, capsys, tmp_path, cluster):
    model, inputs = save_case(tmp_path, *chain(offset=300.0))
    monkeypatch.setitem(choice._BY_NAME, "mortal", {"mortal": partial(Mortal, tmp_path / "grave")})
    command = ["find", model, "--inputs", inputs, "--backend", "mortal", "--out", tmp_path]
    assert run_cli(monkeypatch, capsys, *command, "--scheduler", cluster.scheduler_address)[0] == 0
    assert (tmp_path / "grave").exists()
    assert Plan.load(tmp_path / "plan.json") == find_culprit_layers(model, inputs, backend="emulator").plan
    with Client(cluster, set_as_default=False) as client:
        assert not any(client.run(open_clients).values())


@pytest.mark.slow
@pytest.mark.skipif(os.name != "posix", reason="needs POSIX signals")
def test_ctrl_c_ends_a_build_on_the_cluster(tmp_path, cluster):
    command, marker = (
        [*arguments(tmp_path), "--scheduler", cluster.scheduler_address],
        Script(tmp_path).marker,
    )
    with started(tmp_path, command, [1, "hang"]) as process:
        wait_for(marker.exists)
        process.send_signal(signal.SIGINT)
        _, errors = process.communicate(timeout=PATIENCE)
    assert (process.returncode, "Traceback" in errors) == (130, False)
    wait_for(lambda: is_gone(int(marker.read_text())))


def open_clients():
    return len(remote_worker.CLIENTS.pools())


@pytest.mark.slow
def test_a_task_metric_runs_on_the_dask_workers(cluster, tmp_path):
    def drift(outputs, reference, index):
        (tmp_path / str(os.getpid())).touch()
        return max(np.abs(outputs[name] - reference[name]).max() for name in reference)

    result = emulate(Workers(scheduler=cluster.scheduler_address), target=Metric(drift, at_most=0.05))
    assert result.target_met
    assert set(names(result)) == CANCELLING
    assert {int(path.name) for path in tmp_path.iterdir()} - {os.getpid()}


@pytest.mark.slow
def test_an_absent_scheduler_is_named(monkeypatch):
    monkeypatch.setattr(remote, "CONNECT_SECONDS", 0.3)
    # The port is this test's own, and nothing listens on it.
    with socket.socket() as reserved:
        reserved.bind(("127.0.0.1", 0))
        address = f"tcp://127.0.0.1:{reserved.getsockname()[1]}"
        with pytest.raises(BackendError, match=f"Cannot reach a Dask scheduler at '{address}'"):
            emulate(Workers(scheduler=address))
