"""The manual's examples run, and its links lead somewhere."""

import re
import shlex
import sys

import numpy as np
import onnx
import pytest

import precbisect
from precbisect.cli import main
from precbisect.cli.demo import demo_model, demo_samples
from tests.helpers.paths import ROOT

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
BLOCK = re.compile(r"^(<!-- not run[^\n]*\n)?```(\w*)\n(.*?)^```", re.MULTILINE | re.DOTALL)


def examples(page):
    blocks = BLOCK.findall(page.read_text(encoding="utf-8"))
    return [
        (language, text) for skipped, language, text in blocks if language in ("python", "sh") and not skipped
    ]


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::precbisect.NotRunWarning")
@pytest.mark.parametrize("page", [page for page in PAGES if examples(page)], ids=lambda page: page.name)
def test_examples_run(page, tmp_path, monkeypatch):
    if any("engine" in text for _, text in examples(page)):
        pytest.importorskip("tensorrt_rtx")
    monkeypatch.chdir(tmp_path)
    onnx.save(demo_model(), "model.onnx")
    np.savez("samples.npz", tokens=np.stack([sample["tokens"] for sample in demo_samples()]))
    precbisect.find_culprit_layers("model.onnx", "samples.npz", backend="emulator").plan.save("plan.json")
    namespace = {}
    for language, text in examples(page):
        if language == "python":
            exec(compile(text, page.name, "exec"), namespace)
            continue
        for line in text.replace("\\\n", " ").splitlines():
            words = shlex.split(line, comments=True)
            assert words[0] == "precbisect", line
            monkeypatch.setattr(sys, "argv", words)
            with pytest.raises(SystemExit) as stop:
                main()
            assert stop.value.code == 0, line


@pytest.mark.slow
def test_the_readme_shows_the_demos_real_culprits():
    shown = (ROOT / "README.md").read_text(encoding="utf-8")
    group = precbisect.find_culprit_layers(demo_model(), demo_samples(), backend="emulator").groups[0]
    assert group.title in shown
    assert group.reason in shown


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
