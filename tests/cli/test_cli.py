"""The command line, as a real process."""

import csv
import json
import re
import subprocess
import sys

import numpy as np
import onnx
import pytest

from tests.helpers.graphs import broken_norm
from tests.helpers.graphs_rewritten import WIDTH, Net
from tests.helpers.plans import plan_for

pytestmark = pytest.mark.slow


def run_process(*arguments, cwd=None):
    command = [sys.executable, "-m", "precbisect", *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, encoding="utf-8", cwd=cwd, check=False)


@pytest.fixture(scope="module")
def first_run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("modèle test")
    model, sample = broken_norm()
    model.graph.node[0].name = "[bold]square\x1b[2J"
    onnx.save(model, folder / "model.onnx")
    np.savez(folder / "sample.npz", **sample)
    arguments = [folder / "model.onnx", "--inputs", folder / "sample.npz", "--backend", "emulator"]
    return folder, arguments, run_process("find", *arguments, "--out", folder / "out")


def files_in_out(folder):
    return {path.name: path.read_bytes() for path in (folder / "out").iterdir() if path.is_file()}


def test_find_writes_its_files_and_shows_progress(first_run):
    folder, _, done = first_run
    assert done.returncode == 0, done.stderr
    assert files_in_out(folder).keys() == {"plan.json", "model.mixed.onnx", "report.html"}
    assert json.loads(files_in_out(folder)["plan.json"])["fp32_nodes"][0]["name"] == "[bold]square\x1b[2J"
    assert re.search(r"Trial \d+ \(emulator, [\w ]+\): 2 pinned, met", done.stderr)
    assert "[bold]square\\x1b[2J" in done.stdout
    assert "\x1b" not in done.stdout + done.stderr
    assert len(done.stdout.splitlines()) <= 24
    assert " \n" not in done.stdout


def test_a_missed_target_exits_with_1(first_run, tmp_path):
    done = run_process("find", *first_run[1], "--force-fp16", "Pow", "--out", tmp_path)
    assert done.returncode == 1
    assert json.loads((tmp_path / "plan.json").read_text())["target_met"] is False


@pytest.mark.parametrize(
    ("extra", "words"),
    [
        (["--target", "rel_l2=lots"], "rel_l2=lots"),
        (["--inputs", "absent.npz"], "absent.npz"),
        (["--force-fp32", "maen"], "Did you mean 'mean'?"),
        (["--optimization-level", "9"], "--optimization-level is 9. Give 0 to 5."),
        (["--max-trials", "0"], "--max-trials is 0. Give"),
        (["--plugin", "absent.so"], "absent.so"),
    ],
)
def test_bad_input_exits_with_2_and_leaves_earlier_outputs_alone(first_run, extra, words):
    folder, arguments, _ = first_run
    before = files_in_out(folder)
    done = run_process("find", *arguments, "--out", folder / "out", *extra)
    assert done.returncode == 2
    assert words in done.stderr
    assert "Traceback" not in done.stderr
    assert files_in_out(folder) == before


def test_a_folder_that_cannot_be_written_is_found_before_the_search(first_run):
    done = run_process("find", *first_run[1], "--out", first_run[0] / "model.onnx" / "out")
    assert done.returncode == 2
    assert "Cannot write" in done.stderr
    assert "Trial" not in done.stderr


def test_trace_prints_the_layers_and_writes_them_as_csv(first_run, tmp_path):
    done = run_process("trace", *first_run[1], "--csv", tmp_path / "layers.csv")
    assert done.returncode == 0, done.stderr
    assert "emulated" in done.stdout
    assert "\x1b" not in done.stdout
    with (tmp_path / "layers.csv").open(encoding="utf-8-sig", newline="") as file:
        rows = list(csv.DictReader(file))
    assert [row["op_type"] for row in rows] == ["Pow", "ReduceMean", "Add", "Sqrt", "Div", "MatMul"]
    assert float(rows[0]["max_abs"]) == 160000


def test_build_makes_a_real_engine_from_the_saved_plan(first_run, tmp_path):
    pytest.importorskip("tensorrt_rtx")
    done = run_process("build", first_run[0] / "model.onnx", first_run[0] / "out" / "plan.json", cwd=tmp_path)
    assert done.returncode == 0, done.stderr
    assert "has not been run" in done.stdout
    assert (tmp_path / "model.engine").read_bytes()[1:4] == b"trt"


def test_demo_runs_the_real_search(tmp_path):
    done = run_process("demo", cwd=tmp_path)
    assert done.returncode == 0, done.stderr
    assert "3 RMSNorms" in done.stdout
    assert not list(tmp_path.iterdir())


def test_help_has_a_short_flag():
    short, long = (run_process("find", flag) for flag in ("-h", "--help"))
    assert (short.returncode, short.stdout) == (0, long.stdout)


@pytest.mark.parametrize("command", ["find", "verify", "export", "build", "trace", "reduce"])
def test_help_shows_no_value_for_a_switch(cli, command):
    lines = cli(command, "-h")[1].splitlines()
    assert [line for line in lines if "<bool>" in line and "--help" not in line] == []


def test_the_tightest_of_many_checks_comes_first(cli, tmp_path):
    g, weights = Net(), np.random.default_rng(0).standard_normal((WIDTH, WIDTH), "f")
    x = g.input("x", [1, WIDTH])
    rounded = g.MatMul(x, weights, outputs=["rounded"])[0]
    model = g.done(*(g.Mul(g.Sign(x), float(2**at)) for at in range(11)), rounded)
    onnx.save(model, tmp_path / "m.onnx")
    plan_for(model).save(tmp_path / "p.json")
    output = cli("verify", tmp_path / "m.onnx", tmp_path / "p.json", "--backend", "emulator")[1]
    checks = re.findall(r"Target check: (\S+):", output)
    assert (len(checks), checks[0]) == (8, "rounded")
    assert "--json also lists the other 4." in output
    summary = cli("find", tmp_path / "m.onnx", "--backend", "emulator", "--out", tmp_path / "out")[1]
    assert re.findall(r"Target check: (\S+):", summary)[0] == "rounded"


def test_help_leads_with_the_few_options_that_most_people_need(cli):
    _, first_panel, *_ = re.split("[╭┌+].* Options |[╭┌+].* What the search", cli("find", "-h")[1])
    assert re.findall(r"^\S (--\w+)", first_panel, re.MULTILINE) == [
        *("--inputs", "--target", "--precision", "--out", "--backend", "--quiet", "--help")
    ]


@pytest.mark.parametrize("option", ["--fp16", "--int8"])
def test_trtexecs_precision_options_are_answered_with_ours(option, tmp_path):
    done = run_process("find", "model.onnx", option, cwd=tmp_path)
    assert done.returncode == 2
    assert f"--precision {option[2:]}" in " ".join(done.stderr.split())
    assert not list(tmp_path.iterdir())
