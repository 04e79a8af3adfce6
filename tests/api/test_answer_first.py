"""The candidate is built before anything that serves a comparison, and nothing afterwards loses it."""

import json
from functools import partial

import pytest

from precbisect import Limits, Plan, find_culprit_layers
from precbisect.backends import choice
from precbisect.trials.budget import Budget
from tests.helpers import faulty
from tests.helpers.commands import save_case
from tests.helpers.faulty import Faults
from tests.helpers.graphs import broken_norm, names
from tests.helpers.runtimes import wait_for
from tests.helpers.scripted import Script, ScriptedBackend, is_gone

PINS = ["mean", "square"]
EVERYTHING = ["head", "mean", "root", "scale", "shift", "square"]
FILES = {"plan.json", "model.mixed.onnx", "model.engine", "report.html"}


class Watched(ScriptedBackend):
    """Calls `watch` with the number of each build, counted from 1, as it begins."""

    def __init__(self, script, watch, setup):
        super().__init__(script, setup)
        self.watch = watch

    def prepare(self, model, variant, engine):
        if not engine.exists():
            self.watch(len(self.script.builds()) + 1)
        super().prepare(model, variant, engine)


@pytest.fixture
def install_watched(monkeypatch, tmp_path):
    def run(watch=lambda _: None, accidents=None):
        script = Script(tmp_path, accidents or {}, Faults())
        monkeypatch.setitem(choice._BY_NAME, "scripted", {"scripted": partial(Watched, script, watch)})
        return script

    return run


@pytest.fixture
def command(cli, tmp_path):
    model, sample = broken_norm()
    path, inputs = save_case(tmp_path, model, [sample])
    options = ("--inputs", inputs, "--backend", "scripted", "--out", tmp_path / "out")
    return partial(cli, "find", path, *options)


def find_scripted(**options):
    return find_culprit_layers(*broken_norm(), backend="scripted", **options)


def written(tmp_path):
    return {path.name: path.read_bytes() for path in (tmp_path / "out").iterdir() if path.is_file()}


def diagnosis(result):
    return result.culprits, result.groups, result.trace


@pytest.fixture
def plain_run(monkeypatch):
    faulty.install(monkeypatch)
    return find_culprit_layers(*broken_norm(), backend="faulty")


@pytest.mark.slow
def test_drafts_come_before_the_first_build_and_before_the_comparisons(install_watched):
    script, drafts = install_watched(), []
    result = find_scripted(on_draft=lambda draft: drafts.append((len(script.builds()), draft)))
    first, *compared = (json.loads(line)[0] for line in script.builds())
    assert (first, sorted(compared)) == (PINS, [[], EVERYTHING])
    assert [(builds, draft.environment.route, draft.target_met) for builds, draft in drafts] == [
        (0, "emulated", False),
        (1, "constraints", True),
    ]
    (_, emulated), (_, proved) = drafts
    assert emulated.verdict.startswith("No engine has been built yet. So far the plan meets")
    assert emulated.culprits == proved.culprits == result.culprits
    assert proved.plan.proofs[0].engine_sha256 == result.plan.proofs[0].engine_sha256


def test_there_is_no_draft_where_nothing_slow_follows(install_watched):
    drafts = []
    find_culprit_layers(*broken_norm(), backend="emulator", on_draft=drafts.append)
    assert drafts == []
    install_watched()
    find_scripted(on_draft=drafts.append, measure_latency=False)
    assert [draft.environment.route for draft in drafts] == ["emulated"]


@pytest.mark.slow
def test_the_command_has_a_plan_on_disk_at_the_first_build_and_the_engine_at_the_second(
    install_watched, command, tmp_path
):
    seen = []
    install_watched(lambda _: seen.append(written(tmp_path)))
    assert command()[0] == 0
    assert [set(files) for files in (*seen, written(tmp_path))] == [
        {"plan.emulated.json"},
        FILES,
        FILES,
        FILES,
    ]
    emulated, proved = json.loads(seen[0]["plan.emulated.json"]), json.loads(seen[1]["plan.json"])
    assert emulated["fp32_nodes"] == proved["fp32_nodes"]
    assert (emulated["target_met"], proved["target_met"]) == (False, True)
    assert seen[1]["model.engine"] == written(tmp_path)["model.engine"]


def interrupt_at(words):
    def progress(line):
        if words in line:
            raise KeyboardInterrupt

    return progress


@pytest.mark.slow
@pytest.mark.parametrize("engine", ["FP16", "FP32"])
def test_an_interrupt_during_a_comparison_keeps_the_answer_and_the_diagnosis(
    install_watched, plain_run, tmp_path, engine
):
    install_watched()
    drafts = []
    result = find_scripted(progress=interrupt_at(f"Building ({engine})"), on_draft=drafts.append)
    assert (result.target_met, diagnosis(result)) == (True, diagnosis(plain_run))
    assert result.notes == ("The comparison with the FP16 and FP32 engines was interrupted.",)
    result.save_engine(tmp_path / "last.engine")
    drafts[-1].save_engine(tmp_path / "draft.engine")
    assert (tmp_path / "last.engine").read_bytes() == (tmp_path / "draft.engine").read_bytes()


def test_an_interrupt_before_the_proof_is_no_answer(install_watched):
    install_watched()
    with pytest.raises(KeyboardInterrupt):
        find_scripted(progress=interrupt_at("(tensorrt, "))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("options", "skipped"),
    [({"limits": Limits(max_builds=1)}, ["FP16", "FP32"]), ({"measure_latency": False}, [])],
)
def test_a_skipped_comparison_does_not_change_the_diagnosis(install_watched, plain_run, options, skipped):
    script, result = install_watched(), find_scripted(**options)
    assert (result.target_met, len(script.builds()), diagnosis(result)) == (True, 1, diagnosis(plain_run))
    assert [note for note in result.notes if "comparison" in note] == [
        f"The {name} engine was not built for comparison: the limit of 1 build was reached."
        for name in skipped
    ]
    assert result.advice == plain_run.advice


def run_out_of_time_in_build(number, install_watched, monkeypatch):
    """That build hangs, and once it does the clock is past the limit."""
    script = install_watched(accidents={number: "hang"})
    monkeypatch.setattr(Budget, "seconds", property(lambda _: 2000.0 * script.marker.exists()))
    return script


@pytest.mark.slow
def test_the_time_limit_ends_the_first_build_and_leaves_the_emulated_plan(
    install_watched, command, monkeypatch, tmp_path
):
    script = run_out_of_time_in_build(1, install_watched, monkeypatch)
    status, out, _ = command("--max-seconds", 1000)
    wait_for(lambda: is_gone(int(script.marker.read_text())))
    assert (status, len(script.builds()), set(written(tmp_path))) == (1, 1, FILES - {"model.engine"})
    assert "ship this? Not yet.\n  No engine was finished before the limit of 1000 s was reached." in out
    plan = Plan.load(tmp_path / "out" / "plan.json")
    assert (plan.target_met, sorted(node.name for node in plan.fp32_nodes)) == (False, PINS)
    assert [proof.route for proof in plan.proofs] == ["emulated"]


@pytest.mark.slow
def test_the_time_limit_ends_a_comparison_and_keeps_the_answer(install_watched, plain_run, monkeypatch):
    script = run_out_of_time_in_build(2, install_watched, monkeypatch)
    result = find_scripted(limits=Limits(max_seconds=1000))
    wait_for(lambda: is_gone(int(script.marker.read_text())))
    assert (result.target_met, len(script.builds()), diagnosis(result)) == (True, 2, diagnosis(plain_run))
    assert result.notes[0] == "The FP16 engine was not built for comparison: the limit of 1000 s was reached."


@pytest.mark.slow
@pytest.mark.parametrize(
    ("faults", "options", "pins"),
    [
        ({"ignores_fp16": True}, {}, PINS),
        ({"noisy": {"head": 0.1}}, {"limits": Limits(max_builds=2)}, EVERYTHING),
    ],
    ids=["the builder's choice", "the search's last resort"],
)
def test_an_all_fp32_engine_is_named_in_the_headline(monkeypatch, faults, options, pins):
    faulty.install(monkeypatch, **faults)
    result = find_culprit_layers(*broken_norm(), backend="faulty", **options)
    assert (result.target_met, sorted(names(result))) == (True, pins)
    assert "Only an all-FP32 plan" in result.verdict or "kept the whole engine in FP32" in result.verdict
    assert result.advice[0].startswith("Do not ship")
