"""No command loses a file of the user's."""

import json
from pathlib import Path

import numpy as np
import onnx
import pytest
from typer.testing import CliRunner

from precbisect import build_engine, export_plan, reduce_model
from precbisect.cli import app
from precbisect.errors import OutputError
from precbisect.graph import writing
from precbisect.samples.sources import sample_files
from tests.helpers.graphs import broken_norm
from tests.helpers.plans import plan_for

MODEL, SAMPLE = broken_norm()
KEPT = Path("precbisect-kept-1")


@pytest.fixture(autouse=True)
def _in_a_project(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    onnx.save(MODEL, "model.onnx")
    np.savez("sample.npz", **SAMPLE)


def run_find(*extra):
    command = ["find", "model.onnx", "--inputs", "sample.npz", "--backend", "emulator", "--out", ".", *extra]
    done = CliRunner().invoke(app, command)
    assert done.exit_code == 0, done.output
    return done.output


def kept():
    return {path: path.read_bytes() for path in Path().glob("precbisect-kept-*/*")}


def test_find_keeps_files_that_only_share_a_name_with_its_own():
    theirs = {name: f"my {name}".encode() for name in ("plan.json", "report.html", "plan.emulated.json")}
    for name, content in theirs.items():
        Path(name).write_bytes(content)
    assert str(KEPT) in run_find()
    assert kept() == {KEPT / name: content for name, content in theirs.items()}
    assert json.loads(Path("plan.json").read_text())["target_met"]


@pytest.mark.slow
def test_a_second_run_keeps_a_plan_only_if_it_was_edited():
    run_find()
    run_find("--target", "rel_l2=0.02")
    assert not kept()
    expected = {}
    for number, node in enumerate(("head", "root"), 1):
        plan = json.loads(Path("plan.json").read_text())
        plan["fp32_nodes"].append({"name": node})
        Path("plan.json").write_text(json.dumps(plan))
        expected[Path(f"precbisect-kept-{number}", "plan.json")] = Path("plan.json").read_bytes()
        run_find()
    assert kept() == expected


@pytest.mark.slow
@pytest.mark.parametrize("record", ["", "[1]", "null"])
def test_with_a_damaged_record_everything_is_kept(record):
    run_find()
    Path(".precbisect/written.json").write_text(record)
    run_find()
    assert {path.name for path in kept()} == {"plan.json", "report.html", "model.mixed.onnx"}


def test_export_keeps_an_edited_script():
    plan = plan_for(MODEL, "square", "mean")
    export_plan(MODEL, plan, ".")
    assert not export_plan(MODEL, plan, ".").warnings
    Path("trtexec.sh").write_text("my flags")
    (warning,) = export_plan(MODEL, plan, ".").warnings
    assert str(KEPT) in warning
    assert kept() == {KEPT / "trtexec.sh": b"my flags"}


def test_a_model_is_kept_with_its_weights(monkeypatch):
    monkeypatch.setattr(writing, "SINGLE_FILE_BYTES", 0)
    export_plan(MODEL, plan_for(MODEL), ".", formats="onnx")
    edited = onnx.load("model.mixed.onnx", load_external_data=False)
    edited.doc_string = "mine"
    onnx.save(edited, "model.mixed.onnx")
    before = onnx.load("model.mixed.onnx")
    export_plan(MODEL, plan_for(MODEL, "head"), ".", formats="onnx")
    assert len(kept()) == 2
    assert onnx.load(KEPT / "model.mixed.onnx") == before


def test_reduce_keeps_a_file_that_it_did_not_write():
    Path("reduced.onnx").write_text("mine")
    for _ in range(2):
        assert reduce_model(MODEL, ".", SAMPLE, backend="emulator").fails
    assert kept() == {KEPT / "reduced.onnx": b"mine"}


@pytest.mark.parametrize(
    "inputs", ["out/reduced.npz", ["x:out/reduced.npz"], {"x": Path("out/reduced.npz")}, "out", "."], ids=str
)
def test_no_result_is_written_over_the_samples(inputs):
    Path("out").mkdir()
    before = Path("sample.npz").rename("out/reduced.npz").read_bytes()
    with pytest.raises(OutputError, match="of the samples"):
        reduce_model(MODEL, "out", inputs, backend="emulator")
    with pytest.raises(OutputError, match="of the samples"):
        build_engine(MODEL, plan_for(MODEL), "out/reduced.npz", inputs=inputs)
    assert Path("out/reduced.npz").read_bytes() == before


def test_sample_files_are_found_in_lists_and_scripts_and_no_loader_is_used_up():
    files = [Path(name) for name in ("a,b.npy", "c.bin", "loader.py")]
    for file in files:
        file.touch()
    assert list(sample_files(["'in:0':a,b.npy,mask:c.bin", "loader.py:first", SAMPLE])) == files
    loader = iter([SAMPLE])
    assert not list(sample_files(loader))
    assert next(loader) is SAMPLE
