"""The worker process: what a failing runtime costs, and that it never outlives its parent."""

import os
import pickle
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import replace

import nbformat
import psutil
import pytest
from nbclient import NotebookClient

from precbisect import Limits, find_culprit_layers
from precbisect.backends.base import Setup
from precbisect.backends.worker import Worker
from precbisect.backends.worker_backend import WorkerBackend
from precbisect.errors import BuildError, OptionError
from tests.helpers.graphs import names
from tests.helpers.marks import posix
from tests.helpers.paths import ROOT
from tests.helpers.runtimes import LAST_WORDS, PATIENCE, Runtime, wait_for
from tests.helpers.scripted import NOISY, Script, chain, environment, is_gone


@pytest.fixture
def worker():
    with closing(Worker(Runtime, {}, PATIENCE)) as opened:
        yield opened


@pytest.mark.slow
@pytest.mark.parametrize(
    ("accident", "words"),
    [
        ("crash", "exited with status 139"),
        pytest.param("oom", "signal 9 .* memory runs out", marks=posix),
        ("raise", "MemoryError: no tactic fits"),
        ("poison", "CUDA error 700"),
    ],
)
def test_a_failed_call_is_explained_and_the_next_has_a_new_process(worker, accident, words):
    first = worker.call("act")
    assert worker.call("act") == first
    with pytest.raises(BuildError, match=words) as caught:
        worker.call("act", accident)
    assert LAST_WORDS in str(caught.value)
    assert worker.call("act") != first
    assert is_gone(first)


def test_a_hang_is_ended(worker):
    pid = worker.call("act")
    worker._seconds = 0.2
    with pytest.raises(BuildError, match=r"no answer in 0\.2 s"):
        worker.call("act", "hang")
    assert is_gone(pid)


def test_a_death_between_calls_is_reported(worker):
    pid = worker.call("act")
    psutil.Process(pid).kill()
    wait_for(lambda: is_gone(pid))
    with pytest.raises(BuildError, match=r"runtime's process (died|exited)"):
        worker.call("act")
    assert worker.call("act") != pid


def test_a_runtime_may_use_the_standard_streams(worker):
    assert worker.call("act", "chatter") == worker.call("act")


class Talker:
    def work(self, steps, progress=None):
        with ThreadPoolExecutor(steps) as threads:
            list(threads.map(progress or str, [f"step {step}" for step in range(steps)]))
        return "done"


@pytest.mark.slow
def test_progress_arrives_before_the_answer_from_any_thread():
    heard = []
    with closing(Worker(Talker, {}, PATIENCE)) as worker:
        assert worker.call("work", 3, progress=heard.append) == worker.call("work", 3) == "done"
    assert sorted(heard) == ["step 0", "step 1", "step 2"]


def test_a_callback_stays_behind_when_a_setup_travels():
    setup = Setup(host="me@box", progress=lambda text: None)
    arrived = pickle.loads(pickle.dumps(setup))
    assert (arrived, arrived.progress) == (setup, None)
    assert replace(setup, device=1).progress is setup.progress


def test_a_request_that_cannot_be_sent_spoils_no_later_one(worker):
    with pytest.raises(TypeError):
        worker.call("act", bytes(1 << 20), threading.Lock())
    assert worker.call("getenv", "PATH") == os.environ["PATH"]


def test_the_process_outlasts_the_thread_that_first_called(worker):
    with ThreadPoolExecutor(1) as threads:
        pid = threads.submit(worker.call, "act").result()
    assert [worker.call("act") for _ in range(20)] == [pid] * 20


def test_closing_ends_a_call_under_way(worker, tmp_path):
    with ThreadPoolExecutor(1) as threads:
        call = threads.submit(worker.call, "act", "hang", tmp_path / "marker")
        wait_for((tmp_path / "marker").exists)
        worker.close()
        assert isinstance(call.exception(), BuildError)
    assert is_gone(int((tmp_path / "marker").read_text()))
    with pytest.raises(BuildError, match="was stopped"):
        worker.call("act")


@pytest.mark.parametrize("entry", [[], [""]], ids=["script", "prompt"])
def test_files_in_the_current_folder_shadow_no_standard_module(worker, tmp_path, monkeypatch, entry):
    for name in ("queue", "pickle", "runpy", "ctypes"):
        (tmp_path / f"{name}.py").write_text("raise SystemExit('the user file ran')")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", [*entry, *filter(None, sys.path)])
    assert worker.call("act")


def test_the_current_folder_is_searched_only_if_the_parent_searches_it(tmp_path, monkeypatch):
    (tmp_path / "tests").mkdir()
    (tmp_path / "tests" / "__init__.py").write_text("raise SystemExit('the user file ran')")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(filter(None, sys.path)))
    with closing(Worker(Runtime, {}, PATIENCE)) as worker:
        assert worker.call("act")


def test_devices_count_within_the_visible_ones(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "5,3")
    with closing(WorkerBackend(Runtime, Setup(device=1), {})) as backend:
        assert backend._worker.call("getenv", "CUDA_VISIBLE_DEVICES") == "3"
    with pytest.raises(OptionError, match="no device 2"):
        WorkerBackend(Runtime, Setup(device=2), {})


@pytest.mark.slow
@pytest.mark.parametrize(
    ("accident", "words"),
    [
        ("crash", LAST_WORDS),
        ("oom", LAST_WORDS),
        ("raise", "no tactic fits"),
        ("poison", "CUDA error 700"),
        ("die after the build", "The runtime's process"),
    ],
)
def test_an_accident_costs_one_trial_and_is_no_verdict(monkeypatch, tmp_path, accident, words):
    Script(tmp_path, {1: accident}).install(monkeypatch)
    result = find_culprit_layers(*chain(), backend="scripted", measure_latency=False)
    [failed] = [trial for trial in result.trials if trial.outcome == "failed"]
    assert failed.error is None
    assert words in failed.message
    assert any(words in warning for warning in result.warnings)
    assert result.target_met
    assert set(names(result)) == set(NOISY)


@pytest.mark.slow
def test_a_hung_build_costs_one_trial(monkeypatch, tmp_path):
    Script(tmp_path, {1: "hang"}).install(monkeypatch)
    limits = Limits(build_seconds=4)
    result = find_culprit_layers(*chain(), backend="scripted", measure_latency=False, limits=limits)
    [failed] = [trial for trial in result.trials if trial.outcome == "failed"]
    assert failed.message == f"The runtime's process gave no answer in 4 s. {LAST_WORDS}"
    assert set(names(result)) == set(NOISY)


@pytest.mark.slow
def test_a_failed_build_is_not_remembered(monkeypatch, tmp_path):
    Script(tmp_path, dict.fromkeys((1, 2, 3), "crash")).install(monkeypatch)
    options = {"backend": "scripted", "measure_latency": False, "work_dir": tmp_path / "work"}
    with pytest.raises(BuildError, match="last words"):
        find_culprit_layers(*chain(), **options)
    assert find_culprit_layers(*chain(), **options).target_met


PARENT = """
import sys, threading
from pathlib import Path
from precbisect.backends.worker import Worker
from tests.helpers.runtimes import Runtime

workers = {accident: Worker(Runtime, {}, 600) for accident in sys.argv[1:]}
for accident, worker in workers.items():
    threading.Thread(target=worker.call, args=("act", accident, Path(accident).absolute())).start()
threading.Event().wait()
"""


def test_no_worker_outlives_a_killed_parent(tmp_path):
    states = ["idle", "hang", *["hang in C"] * (sys.platform == "linux")]
    parent = subprocess.Popen([sys.executable, "-c", PARENT, *states], cwd=tmp_path, env=environment())
    try:
        wait_for(lambda: all((tmp_path / state).exists() for state in states))
    finally:
        parent.kill()
        parent.wait()
    wait_for(lambda: all(is_gone(int((tmp_path / state).read_text())) for state in states))


UNGUARDED = """
from functools import partial
from pathlib import Path
from precbisect import Workers, find_culprit_layers
from precbisect.backends import choice
from tests.helpers.scripted import Script, ScriptedBackend, chain

choice._BY_NAME["scripted"] = {"scripted": partial(ScriptedBackend, Script(Path.cwd()))}
result = find_culprit_layers(*chain(), backend="scripted", workers=Workers(jobs=2))
print([culprit.name for culprit in result.culprits])
"""


@pytest.mark.slow
def test_a_script_needs_no_main_guard(tmp_path):
    (tmp_path / "script.py").write_text(UNGUARDED)
    done = subprocess.run(
        [sys.executable, "script.py"], cwd=tmp_path, env=environment(), capture_output=True, text=True
    )
    assert (done.returncode, done.stdout, done.stderr) == (0, "['mix1', 'mix4']\n", "")


@pytest.mark.slow
def test_a_notebook_can_search(tmp_path, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    cells = [nbformat.v4.new_code_cell(source) for source in (UNGUARDED, "result")]
    notebook = nbformat.v4.new_notebook(cells=cells)
    NotebookClient(notebook, startup_timeout=PATIENCE, resources={"metadata": {"path": tmp_path}}).execute()
    assert "".join(output.text for output in notebook.cells[0].outputs) == "['mix1', 'mix4']\n"
    assert "The plan meets the target" in notebook.cells[1].outputs[0].data["text/html"]
