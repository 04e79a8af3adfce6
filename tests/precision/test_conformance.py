"""The outside check: the float cases of the onnx package's own backend node tests."""

import pytest

from benchmarks.conformance import FAILED, PASSED, check, float_cases

pytestmark = pytest.mark.slow


def test_no_float_case_fails_and_most_are_run():
    outcomes = {case.name: check(case) for case in float_cases()}
    assert {name: reason for name, (outcome, reason) in outcomes.items() if outcome == FAILED} == {}
    assert sum(outcome == PASSED for outcome, _ in outcomes.values()) > len(outcomes) / 2
