"""Taking out of an output the differences that near ties explain.

The alternatives are the outputs of FP32 runs in which near ties fell the other way. What an output shares
with any of them is right, and is put back to the reference's value before the checks see it.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from precbisect.common.signature import Array, is_float
from precbisect.targets.check import Measurement, Reading, Written
from precbisect.targets.distance import is_numeric

DEFAULT_CLOSENESS = 0.01
# A row has moved if a row elsewhere is this much nearer to it than the one in its place.
_NEARER = 0.1
_MOST_TRACKED_ROWS, _MOST_TRACKED_BATCHES = 128, 8
_MOST_COMPARED_VALUES = 1 << 26


class Ties(Written):
    """It sets how close two scores must be to tie, and checks nothing itself."""

    def read(self, measurements: Sequence[Measurement]) -> list[Reading]:
        return []

    def tightest(self, measurements: Sequence[Measurement]) -> str | None:
        return self.spec


def settle(
    reference: Array, actual: Array, alternatives: Sequence[Array], may_reorder: bool, is_signal: bool = False
) -> Array:
    """`may_reorder` is for an output after a sort or a selection of rows; `is_signal` for rounded values."""
    if not is_numeric(reference.dtype) or any(
        each.ndim != reference.ndim for each in (actual, *alternatives)
    ):
        return actual
    # No tie explains these.
    if is_float(actual.dtype) and not np.isfinite(actual).all() and np.isfinite(reference).all():
        return actual
    with np.errstate(all="ignore"):
        rows = _moving_rows(reference, alternatives) if may_reorder else None
        if rows:
            return _by_rows(reference, actual, alternatives, rows)
        if actual.shape != reference.shape:
            return actual
        alike = [reference, *(each for each in alternatives if each.shape == reference.shape)]
        if not (is_float(reference.dtype) or is_signal):
            return np.where(np.any([actual == each for each in alike], axis=0), reference, actual)
        low, high = np.min(alike, axis=0), np.max(alike, axis=0)
        if not is_float(reference.dtype):
            return np.where((low <= actual) & (actual <= high), reference, actual)
        return np.where(low < high, reference + (actual - np.clip(actual, low, high)), actual)


class _Rows(NamedTuple):
    axis: int
    # How many places a row moves, and how many rows come or go, in the alternatives.
    reach: int
    extra: int


def _tables(array: Array, axis: int) -> Array:
    """As (batch, row, column)."""
    shape = array.shape
    return array.reshape(math.prod(shape[:axis]), shape[axis], math.prod(shape[axis + 1 :]))


def _differs_only_along(axis: int, reference: Array, other: Array) -> bool:
    return all(
        a == b or at == axis for at, (a, b) in enumerate(zip(reference.shape, other.shape, strict=True))
    )


def _moving_rows(reference: Array, alternatives: Sequence[Array]) -> _Rows | None:
    """The axis along which the alternatives hold the reference's rows in other places, if there is one."""
    found = []
    for axis in range(reference.ndim):
        if all(_differs_only_along(axis, reference, other) for other in alternatives):
            extra = max((abs(other.shape[axis] - reference.shape[axis]) for other in alternatives), default=0)
            moves = [step for other in alternatives for step in _moves(reference, other, axis)]
            share = np.count_nonzero(moves) / max(len(moves), 1)
            if extra or share > 1 / 4:
                # A row that comes or goes shifts all those after it.
                found.append((share, -axis, _Rows(axis, max(moves, default=0) + extra, extra)))
    return max(found)[2] if found else None


def _moves(reference: Array, other: Array, axis: int) -> list[int]:
    """For some of the rows that differ, how far away the same row lies in the reference. 0 for nowhere."""
    moves = []
    pairs = zip(*(_tables(array, axis)[:_MOST_TRACKED_BATCHES] for array in (reference, other)), strict=True)
    for expected, got in ((a.astype(np.float64), b.astype(np.float64)) for a, b in pairs):
        common = min(len(expected), len(got))
        in_place = np.abs(got[:common] - expected[:common]).sum(1)
        changed = np.flatnonzero(in_place > 1e-4 * np.abs(expected[:common]).sum(1))
        for row in changed[:: -(-len(changed) // _MOST_TRACKED_ROWS) or 1]:
            same = np.flatnonzero(np.abs(expected - got[row]).sum(1) <= _NEARER * in_place[row])
            moves.append(int(np.abs(same - row).min()) if same.size else 0)
    return moves


def _by_rows(reference: Array, actual: Array, alternatives: Sequence[Array], rows: _Rows) -> Array:
    """Each row is judged against the likest of those that FP32 may put at or near its place."""
    axis, reach, extra = rows
    if (
        not _differs_only_along(axis, reference, actual)
        or abs(actual.shape[axis] - reference.shape[axis]) > extra
    ):
        return actual
    got = _tables(actual, axis).astype(np.float64)
    error, least = np.zeros_like(got), np.full(got.shape[:2], np.inf)
    reach = min(reach, _MOST_COMPARED_VALUES // max(got.size * (1 + len(alternatives)), 1))
    for table in (_tables(each, axis) for each in (reference, *alternatives) if each.size):
        for step in range(-reach, reach + 1):
            places = np.clip(np.arange(got.shape[1]) + step, 0, table.shape[1] - 1)
            difference = np.where(got == table[:, places], 0, got - table[:, places])
            size = np.square(difference).sum(2)
            is_nearer = size < least
            error[is_nearer], least[is_nearer] = difference[is_nearer], size[is_nearer]
    settled = _tables(reference, axis).copy()
    common = min(settled.shape[1], got.shape[1])
    kept, error = settled[:, :common], error[:, :common]
    settled[:, :common] = kept + error if is_float(reference.dtype) else np.where(error, kept == 0, kept)
    return settled.reshape(reference.shape)
