"""Tests share code through `tests/helpers` alone, and each function or class is defined once."""

import ast
import re
from collections import defaultdict

from tests.helpers.paths import ROOT

SOURCES = {
    path.relative_to(ROOT).as_posix(): path.read_text(encoding="utf-8")
    for path in sorted((ROOT / "tests").rglob("*.py"))
}
# On the text, since some tests hand a script to another process.
IMPORT_OF_A_TEST = re.compile(
    r"^ *(?:from|import) (?:tests\b|\.)(?:[^(\n]*|.*\([^)]*)\btest_\w+", re.MULTILINE
)


def test_no_test_file_is_imported():
    assert [file for file, text in SOURCES.items() if IMPORT_OF_A_TEST.search(text)] == []


def test_no_function_or_class_is_defined_in_two_files():
    """Move it to `tests/helpers` or, if the two differ, name each for what it does."""
    files = defaultdict(list)
    for file, text in SOURCES.items():
        for node in ast.parse(text).body:
            if isinstance(node, ast.FunctionDef | ast.ClassDef) and not node.name.startswith("test_"):
                files[node.name].append(file)
    # This one searches on real TensorRT.
    files["find"] = [file for file in files["find"] if file != "tests/gpu/test_tensorrt.py"]
    assert {name: found for name, found in files.items() if len(found) > 1} == {}
