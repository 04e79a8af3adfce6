"""Nothing is lost: real processes are interrupted, killed and starved of disk, then run again."""

import os
import signal
from pathlib import Path

import pytest

from precbisect import BuildOptions, Limits, Metric, Plan, Plugins, find_culprit_layers
from precbisect.common.files import STAGING_PREFIX, staged, write_file
from precbisect.errors import OutputError
from tests.helpers.commands import run_cli, save_case
from tests.helpers.faulty import Faults
from tests.helpers.graphs import names
from tests.helpers.marks import posix
from tests.helpers.plans import essence
from tests.helpers.runtimes import PATIENCE, wait_for
from tests.helpers.scripted import ENGINE_BYTES, NOISY, Script, arguments, chain, is_gone, started

FILES = {"plan.json", "model.mixed.onnx", "model.engine", "report.html"}
# After the engine has been traced, and before the search ends.
MIDWAY = 4


def visible(folder):
    return {path.name for path in (folder / "out").iterdir()} - {".precbisect"}


@pytest.fixture(scope="module")
def undisturbed(tmp_path_factory):
    """The plan and the builds of a run that nothing interrupts."""
    folder = tmp_path_factory.mktemp("undisturbed")
    with pytest.MonkeyPatch.context() as monkeypatch:
        script = Script(folder).install(monkeypatch)
        plan = find_culprit_layers(*save_case(folder, *chain()), backend="scripted").plan
    assert {node.name for node in plan.fp32_nodes} == set(NOISY)
    assert plan.engine_builds == len(script.builds()) > MIDWAY
    return essence(plan), script.builds()


@pytest.fixture
def resume(monkeypatch, capsys, tmp_path, undisturbed):
    def check(command, lost):
        """Run the command again. Only the last `lost` builds may be made twice."""
        script = Script(tmp_path).install(monkeypatch)
        before = len(script.builds())
        assert run_cli(monkeypatch, capsys, *command)[0] == 0
        plan, builds = undisturbed
        assert essence(Plan.load(tmp_path / "out" / "plan.json")) == plan
        assert script.builds() == builds[:before] + builds[before - lost :]
        assert visible(tmp_path) == FILES
        assert not list(tmp_path.rglob(f"{STAGING_PREFIX}*"))

    return check


@pytest.mark.slow
@posix
@pytest.mark.parametrize(("name", "status"), [("SIGINT", 130), ("SIGKILL", -9)])
def test_a_signal_in_mid_build_loses_only_that_build(tmp_path, resume, name, status):
    command, marker = arguments(tmp_path), Script(tmp_path).marker
    with started(tmp_path, command, [MIDWAY, "hang"]) as process:
        wait_for(marker.exists)
        # A terminal signals the whole group, and `kill` one process.
        (os.killpg if name == "SIGINT" else os.kill)(process.pid, getattr(signal, name))
        _, errors = process.communicate(timeout=PATIENCE)
    assert process.returncode == status
    assert "Traceback" not in errors
    wait_for(lambda: is_gone(int(marker.read_text())))
    assert visible(tmp_path) == {"plan.emulated.json"}
    resume(command, lost=1)


@pytest.mark.slow
@posix
@pytest.mark.parametrize(
    ("limit", "culprit", "lost"),
    [(ENGINE_BYTES // 2, ".engine", 1), (ENGINE_BYTES + 1, "out/report.html", 0)],
)
def test_a_full_disk_loses_no_finished_trial(tmp_path, resume, limit, culprit, lost):
    command = arguments(tmp_path)
    with started(tmp_path, command, [MIDWAY, limit]) as process:
        _, errors = process.communicate(timeout=PATIENCE)
    assert process.returncode == 2
    assert "Traceback" not in errors
    assert f"{culprit}': File too large" in errors
    assert visible(tmp_path) == {"plan.emulated.json"}
    resume(command, lost)


@pytest.mark.slow
def test_a_second_run_on_one_folder_waits_and_builds_nothing(tmp_path, undisturbed):
    command, script = arguments(tmp_path), Script(tmp_path)
    with started(tmp_path, command, [MIDWAY, "pause"]) as first:
        wait_for(script.marker.exists)
        with started(tmp_path, command, [0, None]) as second:
            assert "Waiting for another run" in second.stderr.readline()
            Path(f"{script.marker}.go").touch()
            for process in (first, second):
                process.communicate(timeout=PATIENCE)
    assert (first.returncode, second.returncode) == (0, 0)
    assert (essence(Plan.load(tmp_path / "out" / "plan.json")), script.builds()) == undisturbed


@pytest.fixture
def find_in_store(monkeypatch, tmp_path):
    def run(model=None, samples=None, faults=None, **options):
        Script(tmp_path, faults=faults or Faults(noisy=NOISY)).install(monkeypatch)
        options = {"backend": "scripted", "work_dir": tmp_path / "work", **options}
        return find_culprit_layers(model or chain()[0], samples or chain()[1], **options)

    return run


@pytest.mark.slow
def test_a_finished_run_is_repeated_without_a_build(find_in_store):
    # Slow pins are dropped in turn, so engines besides the delivered one are timed.
    options = {"faults": Faults(ignores_fp16=True, slow_pins={"lift1": 1.0, "lower1": 1.0})}
    first, second = (find_in_store(*chain(offset=300.0), **options) for _ in range(2))
    assert set(names(first)) < {"lift1", "lower1", "lift4", "lower4"}
    assert second.plan.engine_builds == 0
    assert all(trial.cached for trial in second.trials)
    assert second.plan.model_copy(update={"engine_builds": first.plan.engine_builds}) == first.plan


@pytest.mark.slow
def test_a_new_target_needs_no_rebuild(find_in_store):
    find_in_store()
    for target, pins in [("rel_l2=2e-2", list(NOISY)), ("cosine=0.9", [])]:
        result = find_in_store(target=target)
        assert (result.plan.engine_builds, names(result)) == (0, pins)


@pytest.mark.slow
def test_the_emulator_takes_the_same_path_from_any_store(tmp_path):
    model, samples = chain(offset=300.0)

    def path(**options):
        result = find_culprit_layers(model, samples, backend="emulator", **options)
        return essence(result.plan), [(trial.pinned, trial.error) for trial in result.trials]

    path(work_dir=tmp_path, target="rel_l2=5e-2")
    path(work_dir=tmp_path, limits=Limits(max_trials=5))
    assert path(work_dir=tmp_path) == path()


@pytest.mark.slow
@pytest.mark.parametrize("change", ["samples", "weights", "options", "plugins", "gpu"])
def test_other_settings_share_no_trials(find_in_store, tmp_path, change):
    library, (model, samples) = tmp_path / "plugin.so", chain()
    library.write_bytes(b"one")
    options = {"plugins": Plugins(tensorrt=[library]), "faults": Faults()}
    find_in_store(**options)
    assert find_in_store(**options).plan.engine_builds == 0
    if change == "samples":
        samples[2]["x"][0, 0] += 1
    elif change == "weights":
        model.graph.initializer[0].raw_data = model.graph.initializer[1].raw_data
    elif change == "options":
        options["build"] = BuildOptions(tf32=True)
    elif change == "plugins":
        library.write_bytes(b"two")
    else:
        options["faults"] = Faults(gpu="Another GPU")
    assert find_in_store(model, samples, **options).plan.engine_builds == 2


@pytest.mark.slow
def test_a_timing_cache_changes_no_trial(find_in_store):
    find_in_store(faults=Faults())
    assert find_in_store(faults=Faults(), build=BuildOptions(timing_cache="x.cache")).plan.engine_builds == 0


@pytest.mark.slow
def test_a_metric_is_never_answered_from_an_earlier_run(find_in_store):
    assert find_in_store(faults=Faults(), target=Metric(lambda *_: 0.0, at_most=1)).target_met
    assert not find_in_store(faults=Faults(), target=Metric(lambda *_: 2.0, at_most=1)).target_met


@pytest.mark.slow
@pytest.mark.parametrize("damage", [b"", b'{"0": {"rel', b"[]", b'{"0": 1}'])
def test_a_damaged_record_is_measured_again(find_in_store, tmp_path, damage):
    first = find_in_store(faults=Faults())
    for record in (tmp_path / "work").rglob("*.json"):
        record.write_bytes(damage)
    assert essence(find_in_store(faults=Faults()).plan) == essence(first.plan)


def test_a_run_leaves_the_scratch_files_of_a_nested_one(find_in_store, tmp_path):
    theirs = tmp_path / "work" / "other" / ".precbisect" / f"{STAGING_PREFIX}live"
    theirs.mkdir(parents=True)
    find_in_store(backend="emulator")
    assert theirs.exists()


def test_an_interrupted_write_leaves_the_earlier_file(tmp_path):
    write_file(tmp_path / "plan.json", "earlier")
    with pytest.raises(KeyboardInterrupt), staged(tmp_path / "plan.json") as draft:
        draft.write_text("hal")
        raise KeyboardInterrupt
    assert {path.name: path.read_text() for path in tmp_path.iterdir()} == {"plan.json": "earlier"}


@posix
def test_a_write_replaces_neither_a_link_nor_a_pipe(tmp_path):
    (tmp_path / "link").symlink_to("shared.json")
    write_file(tmp_path / "link", "new")
    assert (tmp_path / "shared.json").read_text() == "new"
    os.mkfifo(tmp_path / "pipe")
    with pytest.raises(OutputError, match="Name a plain file"):
        write_file(tmp_path / "pipe", "new")
