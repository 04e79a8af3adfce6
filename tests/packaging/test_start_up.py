"""The package imports lazily, so that Ctrl-C is quiet from the start."""

import re
import subprocess
import sys

import pytest

from tests.helpers.paths import ROOT

(ENTRY,) = re.findall(r'^precbisect = "(.*):(.*)"$', (ROOT / "pyproject.toml").read_text(), re.MULTILINE)
INTERRUPT = """
import signal, sys

class Interrupter:
    def find_spec(self, name, *_):
        if name == sys.argv[1]:
            try:
                signal.raise_signal(signal.SIGINT)
            except KeyboardInterrupt:
                raise ImportError("as an extension module would report it")

signal.signal(signal.SIGINT, signal.default_int_handler)
sys.meta_path.insert(0, Interrupter())
"""


def python(code, *arguments):
    command = [sys.executable, "-c", code, *arguments]
    return subprocess.run(command, capture_output=True, text=True, check=False, cwd=ROOT)


@pytest.mark.slow
@pytest.mark.parametrize(
    "start",
    [
        f"from {ENTRY[0]} import {ENTRY[1]} as run; run()",
        "import runpy; runpy.run_module('precbisect', run_name='__main__')",
    ],
    ids=["script", "module"],
)
@pytest.mark.parametrize("importing", ["numpy", "typer", "onnxruntime"])
def test_ctrl_c_during_a_slow_import(start, importing):
    done = python(INTERRUPT + start, importing)
    assert (done.returncode, done.stderr) == (130, "")


@pytest.mark.slow
def test_names_and_submodules_are_there_on_first_use():
    done = python(
        "import sys, precbisect\n"
        "assert 'numpy' not in sys.modules\n"
        "assert precbisect.errors.ModelError and not hasattr(precbisect, 'missing')\n"
        "from precbisect import *\n"
        "assert find_culprit_layers is precbisect.find_culprit_layers and 'Plan' in dir(precbisect)\n"
    )
    assert (done.returncode, done.stderr) == (0, "")


def test_the_builders_process_starts_without_onnx():
    code = "import sys, precbisect.backends.tensorrt.runtime; sys.exit('onnx' in sys.modules)"
    assert python(code).returncode == 0
