"""The quick start runs, and every committed notebook holds a clean run."""

import json
import re

import nbformat
import onnx
import pytest
from nbclient import NotebookClient

import precbisect
from precbisect import Plan
from tests.helpers.paths import ROOT

NOTEBOOKS = ROOT / "notebooks"
MAX_BYTES = 100_000

each_notebook = pytest.mark.parametrize("name", ["quickstart", "t5", "detector", "vision", "int8"])

PROBE = """
import json

print(json.dumps({
    "first_blow_up": trace.first_blow_up,
    "error_before": result.figures["fp16"].error,
    "verified": check.target_met,
    "new_samples": check.proof.samples.count,
}))
"""


def read(name):
    return nbformat.read(NOTEBOOKS / f"{name}.ipynb", as_version=4)


def code_cells(notebook):
    return [cell for cell in notebook.cells if cell.cell_type == "code"]


def outputs(notebook):
    return [output for cell in code_cells(notebook) for output in cell.outputs]


@pytest.mark.slow
def test_the_quick_start_mends_its_model(tmp_path):
    notebook = read("quickstart")
    notebook.cells.append(nbformat.v4.new_code_cell(PROBE))
    NotebookClient(notebook, timeout=120, resources={"metadata": {"path": str(tmp_path)}}).execute()

    assert json.loads("".join(output.text for output in notebook.cells[-1].outputs)) == {
        "first_blow_up": "/norm/Pow",
        "error_before": pytest.approx(1),
        "verified": True,
        "new_samples": 32,
    }
    (shown,) = (
        output.data["text/html"] for output in outputs(notebook) if "text/html" in output.get("data", {})
    )
    assert "The plan meets the target" in shown

    saved = tmp_path / "precbisect-out" / "quickstart"
    plan = Plan.load(saved / "plan.json")
    assert plan.target_met
    assert [node.name for node in plan.fp32_nodes] == ["/norm/Pow", "/norm/ReduceMean"]
    onnx.checker.check_model(saved / "model.mixed.onnx", full_check=True)
    assert "/norm/Pow" in (saved / "report.html").read_text(encoding="utf-8")


@each_notebook
def test_it_was_run_in_order_without_errors_or_warnings(name):
    notebook = read(name)
    nbformat.validate(notebook)
    counts = [cell.execution_count for cell in code_cells(notebook)]
    assert counts == list(range(1, len(counts) + 1))
    assert outputs(notebook)
    assert not [out for out in outputs(notebook) if out.output_type == "error" or out.get("name") == "stderr"]


@each_notebook
def test_it_is_small_and_tied_to_no_machine(name):
    path = NOTEBOOKS / f"{name}.ipynb"
    assert path.stat().st_size < MAX_BYTES
    assert read(name).metadata.kernelspec.name == "python3"
    assert not re.search(
        r"""[\s"'](/home|/Users|/tmp|/opt)/|site-packages|<script""", path.read_text("utf-8")
    )


@each_notebook
def test_it_imports_only_public_names(name):
    source = "\n".join(cell.source for cell in code_cells(read(name)))
    (imported,) = re.findall(r"^from precbisect import (.+)$", source, re.MULTILINE)
    assert set(imported.split(", ")) <= set(precbisect.__all__)
    assert not re.search(r"(from|import) precbisect\.", source)
