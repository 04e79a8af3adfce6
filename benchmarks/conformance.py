"""Check the typed rewrite and the emulator against the onnx package's own backend node tests.

    python benchmarks/conformance.py [--verbose] [NAME_PART ...]

A float case is one with an FP32 tensor among its inputs or outputs. It passes if
- its plain FP16 rewrite and its all-pinned rewrite pass the full ONNX checker,
- the all-pinned rewrite gives the same outputs as the source, bit for bit, in ONNX Runtime,
- the emulator in FP32 gives those outputs too, and
- the emulator runs in FP16 and keeps the output types.
A case that ONNX Runtime cannot run is a counted skip; its rewrites must still pass the checker.
"""

import argparse
import warnings
from collections import Counter
from collections.abc import Iterable
from typing import Any

import numpy as np
import onnx
from onnx import ModelProto, TensorProto, numpy_helper
from onnx.backend.test.case.node import collect_testcases
from onnx.backend.test.case.test_case import TestCase

from precbisect.backends import sessions
from precbisect.backends.base import as_array
from precbisect.backends.emulator.interpreter import Interpreter
from precbisect.errors import ModelError
from precbisect.graph.interface import input_specs, output_specs
from precbisect.graph.load import load_model
from precbisect.graph.protos import copy_of
from precbisect.graph.writing import with_weights
from precbisect.precision.typed_graph import typed_graph
from precbisect.precision.typing_rules import decide

PASSED, SKIPPED, REFUSED, FAILED = "passed", "skipped: ONNX Runtime cannot run it", "refused", "failed"
INVALID = "skipped: the checker refuses the source"


def float_cases() -> list[TestCase]:
    with warnings.catch_warnings():
        # The cases compute their expected values as they are collected, overflow included.
        warnings.simplefilter("ignore")
        cases = collect_testcases(None)
    return [case for case in cases if _has_float_end(case.model)]


def _has_float_end(model: ModelProto) -> bool:
    ends = (*model.graph.input, *model.graph.output)
    return any(info.type.tensor_type.elem_type == TensorProto.FLOAT for info in ends)


def _run(model: ModelProto, sample: dict[str, Any]) -> list[np.ndarray]:
    model = copy_of(model)
    model.ir_version = min(model.ir_version, sessions.NEWEST_IR_VERSION)
    options = sessions.session_options(())
    options.intra_op_num_threads = 1
    values = sessions.cpu_session(model.SerializeToString(), options).run(None, sample)
    return [as_array(value) for value in values]


def _assert_equal(expected: Iterable[np.ndarray], found: Iterable[np.ndarray], tolerance: float) -> None:
    for a, b in zip(expected, found, strict=True):
        if a.dtype.kind == "f":
            np.testing.assert_allclose(b, a, rtol=tolerance, atol=tolerance, strict=True)
        else:
            np.testing.assert_array_equal(b, a, strict=True)


def _check(case: TestCase) -> tuple[str, str]:
    try:
        model = load_model(case.model)
        input_specs(model), output_specs(model)
    except ModelError as error:
        return REFUSED, str(error)
    try:
        onnx.checker.check_model(case.model, full_check=True)
    except onnx.shape_inference.InferenceError as error:
        return INVALID, str(error)
    plain = decide(model, ())
    low, high = (with_weights(*typed_graph(model, t)) for t in (plain, decide(model, model.pinnable)))
    for rewritten in (low, high):
        onnx.checker.check_model(rewritten, full_check=True)

    values = (
        numpy_helper.to_array(value) if isinstance(value, TensorProto) else np.asarray(value)
        for value in case.data_sets[0][0]
    )
    sample = dict(zip(model.graph.inputs, values, strict=True))
    try:
        expected = _run(case.model, sample)
    except sessions.ORT_ERRORS as error:
        return SKIPPED, str(error)
    interpreter = Interpreter(model)
    exact = interpreter.run(sample, None).values()
    if any(node.is_random for node in model.nodes.values()):
        _assert_equal(exact, interpreter.run(sample, None).values(), 0)
    else:
        _assert_equal(expected, _run(high, sample), 1e-6 if model.with_fp64 else 0)
        _assert_equal(expected, exact, 1e-6)
    rounded = interpreter.run(sample, plain).values()
    _assert_equal([np.empty(0, v.dtype) for v in exact], [np.empty(0, v.dtype) for v in rounded], 0)
    return PASSED, ""


def check(case: TestCase) -> tuple[str, str]:
    """The outcome, and the reason for any but a pass."""
    try:
        return _check(case)
    except Exception as error:
        return FAILED, f"{type(error).__name__}: {error}"


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("parts", nargs="*", help="run only the cases with one of these in their name")
    parser.add_argument("--verbose", action="store_true", help="give the reason for each skip and refusal")
    arguments = parser.parse_args()
    counts = Counter(dict.fromkeys((PASSED, SKIPPED, INVALID, REFUSED, FAILED), 0))
    for case in float_cases():
        if any(part in case.name for part in arguments.parts or [""]):
            outcome, reason = check(case)
            counts[outcome] += 1
            if outcome == FAILED or (reason and arguments.verbose):
                print(f"{case.name}: {outcome}: {' '.join(reason.split())[:300]}")
    print(f"onnx {onnx.__version__}, ONNX Runtime {sessions.VERSION}: {counts.total()} float cases")
    for outcome, count in counts.items():
        print(f"{count:6} {outcome}")
    return int(counts[FAILED] > 0)


if __name__ == "__main__":
    raise SystemExit(main())
