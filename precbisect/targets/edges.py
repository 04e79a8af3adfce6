"""Judging outputs on inputs that the user did not give.

The user's limits bind the user's samples, and a run of calls on them. An edge sample must only not go grossly
wrong.
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from enum import Flag, auto
from typing import NamedTuple

import numpy as np

from precbisect.common.signature import Array, is_float
from precbisect.targets.check import Measurement, Reading, key, keyed
from precbisect.targets.distance import MASK_MAGNITUDE, is_numeric, same
from precbisect.targets.structure import thinned
from precbisect.targets.variation import ABSENT


class Case(Flag):
    """What is unusual about an edge sample. One sample may hold several cases."""

    ZEROS = auto()
    DOUBLED = auto()
    QUADRUPLED = auto()
    HALVED = auto()
    NEAR_ZERO = auto()
    BLENDED = auto()
    EMPTY = auto()
    LEFT_PADDED = auto()
    TABLE_ROWS = auto()
    LATE = auto()
    SMALLEST = auto()
    LARGEST = auto()
    CALLS = auto()
    DECODING = auto()


# For each case, the kind by which the user turns it off, and its words.
CASES = {
    Case.ZEROS: ("zeros", "zeroed inputs"),
    Case.DOUBLED: ("amplitudes", "larger inputs"),
    Case.QUADRUPLED: ("amplitudes", "larger inputs"),
    Case.HALVED: ("amplitudes", "smaller inputs"),
    Case.NEAR_ZERO: ("amplitudes", "smaller inputs"),
    Case.BLENDED: ("amplitudes", "blends of samples"),
    Case.EMPTY: ("masks", "empty rows"),
    Case.LEFT_PADDED: ("masks", "left padding"),
    Case.TABLE_ROWS: ("tables", "token ids with extreme embeddings"),
    Case.LATE: ("positions", "late positions"),
    Case.SMALLEST: ("shapes", "the smallest shapes"),
    Case.LARGEST: ("shapes", "the largest shapes"),
    Case.CALLS: ("state", "the state fed back"),
    Case.DECODING: ("state", "greedy decoding"),
}
# What a case's error says of that on later inputs. Other runs, and other blends, err more than these few.
_WEIGHTS = {Case.QUADRUPLED: 0, Case.NEAR_ZERO: 0, Case.BLENDED: 2, Case.CALLS: 2}
# These change every row alike, so they single out none.
UNIFORM = Case.DOUBLED | Case.QUADRUPLED | Case.HALVED | Case.NEAR_ZERO | Case.BLENDED
# The keys that mark an edge sample's measurement, and one that the runtime refused to run.
EDGE, REFUSED = "edge", "edge.refused"
# An error is gross beyond this, and beyond so many times what the user allows.
GROSS_ERROR, GROSS_FACTOR = 0.05, 3
# The same for the share of an integer output that changes, and for a target that only counts answers.
GROSS_SHARE = 0.2
# One row of many may err this many times as much as the whole may.
_ROW_FACTOR = 5
_SHORTEST_ROW = 8
# A few rows more or fewer are no gross fault of a detector.
_SPARE_ROWS = 2


class EdgeError(NamedTuple):
    error: float = 0.0
    # For a decoder's logits: the error among the best, and how many near ties a chosen token is behind.
    among_best: float = ABSENT
    parting: float = 0.0
    nonfinite: bool = False


class Allowance(NamedTuple):
    """What the target allows one output on the user's samples. None where it sets no such limit."""

    error: float | None
    among_best: float | None
    is_compared: bool


def cases_in(cases: Case) -> list[Case]:
    return [case for case in CASES if case in cases]


def cases_of(measurement: Measurement) -> Case:
    return Case(int(measurement[EDGE]))


def edge_error(
    reference: Array, actual: Array, usual_size: float, judged: Array | None = None, by_row: bool = True
) -> EdgeError:
    """An output that is far smaller than usual is judged against `usual_size`, its usual root mean square.

    Where `judged` is false, a value need only be finite.
    """
    if not is_numeric(reference.dtype):
        return EdgeError()
    if is_float(actual.dtype) and np.count_nonzero(~np.isfinite(actual)) > np.isinf(reference).sum():
        return EdgeError(math.nan if np.isnan(actual).any() else math.inf, nonfinite=True)
    if reference.shape != actual.shape:
        if reference.ndim != actual.ndim:
            return EdgeError(math.inf)
        sizes = zip(reference.shape, actual.shape, strict=True)
        return EdgeError(max(max(abs(a - b) - _SPARE_ROWS, 0) / max(a, b, 1) for a, b in sizes))
    if not reference.size:
        return EdgeError()
    if judged is not None:
        actual = np.where(judged, actual, reference)
    if not is_float(reference.dtype):
        return EdgeError(1 - float(same(reference, actual).mean()))
    expected, got = (
        np.atleast_1d(thinned(a, whole_rows=True)).astype(np.float64) for a in (reference, actual)
    )
    is_value = np.abs(expected) < MASK_MAGNITUDE
    expected, got = np.where(is_value, expected, 0), np.where(is_value, got, 0)
    signal, noise = np.square(expected).mean(-1), np.square(got - expected).mean(-1)
    whole = max(float(signal.mean()), usual_size**2) or 1.0
    error = math.sqrt(noise.mean() / whole)
    if by_row and expected.shape[-1] >= _SHORTEST_ROW:
        error = max(error, math.sqrt((noise / np.maximum(signal, whole)).max()) / _ROW_FACTOR)
    return EdgeError(error)


def edge_measurement(cases: Case, errors: Mapping[str, EdgeError]) -> Measurement:
    fields = [f"{EDGE}.{field}" for field in EdgeError._fields]
    return {EDGE: float(cases.value)} | {
        name: value
        for output, error in errors.items()
        for name, value in keyed(fields, output, error).items()
    }


def _errors(measurements: Sequence[Measurement], name: str) -> Iterator[tuple[Case, EdgeError]]:
    for each in (each for each in measurements if REFUSED not in each):
        *values, nonfinite = (each[key(f"{EDGE}.{field}", name)] for field in EdgeError._fields)
        yield cases_of(each), EdgeError(values[0], values[1], values[2], bool(nonfinite))


def read_edges(measurements: Sequence[Measurement], name: str, allowed: Allowance) -> Iterator[Reading]:
    for cases, found in _errors(measurements, name):
        place = f" with {' and '.join(CASES[case][1] for case in cases_in(cases))}"
        if found.nonfinite:
            yield Reading(
                math.inf, 0.0, False, f"{name}: {'NaN' if math.isnan(found.error) else 'infinity'}{place}"
            )
        if found.nonfinite or not allowed.is_compared:
            continue
        factor = 1 if cases is Case.CALLS else GROSS_FACTOR
        limit = GROSS_SHARE if allowed.error is None else factor * allowed.error
        limit = limit if cases is Case.CALLS else max(limit, GROSS_ERROR)
        yield Reading.at_most(f"{name}: error", found.error, round(limit, 12), place)
        if allowed.among_best is not None and found.among_best != ABSENT:
            limit = allowed.among_best
            yield Reading.at_most(f"{name}: error", found.among_best, limit, f" among its best values{place}")
        if allowed.among_best is not None and found.parting > 1:
            fact = "greedy decoding picks another token, where FP32's choice is clear"
            yield Reading(found.parting, 1.0, False, f"{name}: {fact}")


def edge_use(measurements: Sequence[Measurement], name: str, allowed: Allowance) -> float:
    """The share of the user's own allowance that inputs like these edge samples can be expected to use."""
    if not (allowed.error and allowed.is_compared):
        return 0.0
    errors = (found.error * _WEIGHTS.get(cases, 1) for cases, found in _errors(measurements, name))
    return max(errors, default=0.0) / allowed.error


def worst_edge_error(measurements: Sequence[Measurement], names: Sequence[str]) -> list[float]:
    return [found.error for name in names for _, found in _errors(measurements, name)]
