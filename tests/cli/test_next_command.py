"""The summary's last line is a command, and pasting it does what the summary says."""

import html
import json
import os
import shlex
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest

from precbisect.cli.next_command import _for_windows, typed
from tests.helpers import faulty
from tests.helpers.graphs import Builder, broken_norm, normal, three_layers
from tests.helpers.paths import ROOT

pytestmark = pytest.mark.slow
AWKWARD = "it's a $(touch hacked) [b]model[b]; `touch hacked` <i>.onnx"


@pytest.fixture(autouse=True)
def _in_a_folder_of_its_own(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def search_then_paste(cli):
    """The first summary, the command that ends it, and that command's status and output."""

    def run(case, *flags):
        onnx.save(case[0], "model.onnx")
        np.savez("my.npz", **case[1])
        _, first, _ = cli("find", "model.onnx", "--inputs", "my.npz", "--out", "o", *flags)
        command = first.splitlines()[-1].strip()
        status, second, errors = cli(*shlex.split(command)[1:])
        return " ".join(first.split()), command, status, " ".join((second + errors).split())

    return run


def in_a_shell(line):
    environment = os.environ | {"PYTHONPATH": str(ROOT)}
    return subprocess.run(line, shell=True, capture_output=True, text=True, env=environment, check=False)


@pytest.mark.skipif(os.name == "nt", reason="Windows has no such file names")
def test_a_real_shell_runs_the_command_whatever_the_files_are_called():
    model, sample = broken_norm()
    onnx.save(model, AWKWARD)
    np.savez("a b.npz", **sample)
    flags = ["--inputs", "a b.npz", "--backend", "emulator", "--force-fp16", "sq*", "--no-rewrites"]
    first = in_a_shell(shlex.join([sys.executable, "-m", "precbisect", "find", AWKWARD, *flags]))
    command = first.stdout.splitlines()[-1]
    assert (first.returncode, len(first.stdout.splitlines()) <= 23) == (1, True), first.stderr
    assert command.strip() in html.unescape(Path("precbisect-out/report.html").read_text(encoding="utf-8"))
    second = in_a_shell(command)
    assert (second.returncode, "--no-rewrites" in command) == (0, True), second.stderr
    assert json.loads(Path("precbisect-out/plan.json").read_text())["target_met"]
    assert not Path("hacked").exists()


def test_the_demo_leads_to_a_search_of_its_own_files(cli):
    words = ["demo"]
    for expected in ("demo", "find"):
        words = shlex.split(cli(*words)[1].splitlines()[-1])[1:]
        assert words[0] == expected
    status, summary, _ = cli(*words, "--backend", "emulator")
    assert (status, "3 RMSNorms" in summary) == (0, True)


def test_an_emulated_pass_leads_to_the_same_search_on_tensorrt(cli):
    onnx.save(broken_norm()[0], "model.onnx")
    np.savez("my.npz", **broken_norm()[1])
    flags = ["--inputs", "my.npz", "--target", "rel_l2=0.02", "--target", "cosine=0.9", "--no-tf32"]
    summary = cli("find", "model.onnx", "--backend", "emulator", *flags)[1]
    assert summary.splitlines()[-1] == f"  precbisect find model.onnx {' '.join(flags)} --backend tensorrt"


def test_a_search_that_was_cut_short_is_finished(search_then_paste, monkeypatch):
    faulty.install(monkeypatch, noisy={"act1": 0.1})
    first, _, status, second = search_then_paste(three_layers(), "--backend", "faulty", "--max-builds", "1")
    assert ("ship this? No." in first, status, "ship this? Yes." in second) == (True, 0, True)


def test_a_proved_engine_leads_to_an_export(search_then_paste, monkeypatch):
    faulty.install(monkeypatch)
    _, command, status, _ = search_then_paste(broken_norm(), "--backend", "faulty", "--max-trials", "50")
    assert (command, status) == ("precbisect export model.onnx o/plan.json --out o/export", 0)
    assert Path("o/export/trtexec.sh").exists()


def test_a_thin_margin_leads_to_a_check_of_the_very_engine(search_then_paste, monkeypatch, no_pin_is_free):
    faulty.install(monkeypatch, noisy={"act2": 7e-3}, in_fp32_too=True)
    first, command, status, second = search_then_paste(three_layers(), "--backend", "faulty")
    assert "The margin is thin" in first
    assert command.endswith("o/plan.json --inputs my.npz --backend faulty --engine o/model.engine")
    assert (status, "Target met" in second) == (0, True)


def test_a_wrong_fp32_engine_leads_to_a_small_model(search_then_paste, monkeypatch):
    faulty.install(monkeypatch, noisy={"dense1": 0.1}, in_fp32_too=True)
    _, _, status, second = search_then_paste(three_layers(), "--backend", "faulty")
    assert status == 0, second
    assert "dense1" in [node.name for node in onnx.load("o/reduced/reduced.onnx").graph.node]


def test_a_builder_option_that_mends_replaces_the_one_given(search_then_paste, monkeypatch):
    faulty.install(monkeypatch, noisy={"dense1": 0.1}, in_fp32_too=True, mended_by_options={"tf32": False})
    _, command, status, _ = search_then_paste(three_layers(), "--backend", "faulty", "--tf32")
    assert (command.endswith("--backend faulty --no-tf32"), status) == (True, 0)


def test_an_edge_case_that_nothing_cures_is_left_out(search_then_paste):
    g = Builder()
    x = g.input("x", [4, 64])
    size = g.op("Add", "guard", g.op("ReduceMean", "mean", g.op("Abs", "size", x), axes=[-1]), 1e-12)
    case = g.model(g.op("Div", "scale", x, size)), {"x": normal(4, 64)}
    first, command, status, _ = search_then_paste(case, "--backend", "emulator", "--force-fp16", "guard")
    assert "NaN with zeroed inputs" in first
    assert ("--edges" in command, "zeros" in command, "masks" in command, status) == (True, False, True, 0)


def test_no_command_is_given_that_a_shell_would_misread():
    assert typed(["find", "a\nb.onnx"]) == ""
    assert _for_windows(["find", r"C:\my models\a.onnx", "a,b&c"]) == r'find "C:\my models\a.onnx" "a,b&c"'
    assert _for_windows(["find", "$(calc).onnx"]) == ""
