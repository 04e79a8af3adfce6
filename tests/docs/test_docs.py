"""The manual's examples run, and its links lead somewhere."""

import re
import shlex

import numpy as np
import onnx
import pytest

import precbisect
from precbisect.cli.demo import demo_model, demo_samples
from tests.helpers.paths import ROOT

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
BLOCK = re.compile(r"^(<!-- not run[^\n]*\n)?```(\w*)\n(.*?)^```", re.MULTILINE | re.DOTALL)
OUTPUT = re.compile(r"\n\n```text\n(.*?)^```", re.MULTILINE | re.DOTALL)


def examples(page):
    """Each block's language and code, and the output that is shown straight after it."""
    source = page.read_text(encoding="utf-8")
    return [
        (block[2], block[3], shown[1] if (shown := OUTPUT.match(source, block.end())) else "")
        for block in BLOCK.finditer(source)
        if block[2] in ("python", "sh") and not block[1]
    ]


def without_figures(text):
    """Their last digits depend on the CPU, and so may the places where lines wrap."""
    return " ".join(re.sub(r"\d[\d.,]*(e-?\d+)?", "0", text).split())


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::precbisect.NotRunWarning")
@pytest.mark.parametrize("page", [page for page in PAGES if examples(page)], ids=lambda page: page.name)
def test_examples_run(page, tmp_path, monkeypatch, cli):
    if any(re.search(r"_engine\(|precbisect build", text) for _, text, _ in examples(page)):
        pytest.importorskip("tensorrt_rtx")
    monkeypatch.chdir(tmp_path)
    onnx.save(demo_model(), "model.onnx")
    np.savez("samples.npz", tokens=np.stack([sample["tokens"] for sample in demo_samples()]))
    precbisect.find_culprit_layers("model.onnx", "samples.npz", backend="emulator").plan.save("plan.json")
    namespace = {}
    for language, text, shown in examples(page):
        if language == "python":
            exec(compile(text, page.name, "exec"), namespace)
            continue
        for line in text.replace("\\\n", " ").splitlines():
            words = shlex.split(line, comments=True)
            assert words[0] == "precbisect", line
            status, printed, _ = cli(*words[1:])
            assert status == line.endswith("# exits with 1"), line
        assert without_figures(shown) in without_figures(printed)


@pytest.mark.slow
def test_the_readme_shows_the_demos_real_summary(cli):
    shown = OUTPUT.search((ROOT / "README.md").read_text(encoding="utf-8"))[1]
    assert without_figures(shown) == without_figures(cli("demo")[1])


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    prose = BLOCK.sub("", page.read_text(encoding="utf-8"))
    for link in re.findall(r"\]\((?!https?:)([^)\s]+)\)", prose):
        name, _, anchor = link.partition("#")
        target = page.parent / name if name else page
        assert target.exists(), link
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(encoding="utf-8"), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", text.lower()).replace(" ", "-") for text in headings], (
                link
            )


def test_every_public_name_is_in_the_manual():
    manual = "".join(page.read_text(encoding="utf-8") for page in PAGES)
    assert [name for name in precbisect.__all__ if name not in manual and name != "__version__"] == []
