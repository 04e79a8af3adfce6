"""Pairing the rows of two results whose order and count may differ, as a detector's do."""

import math
from collections import deque
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from precbisect.common.signature import Array, Tensors, is_float
from precbisect.errors import TargetError
from precbisect.targets.distance import MASK_MAGNITUDE, relative_l2, same, worst
from precbisect.targets.heads import LOWEST_SCORE, Head, find_head

# A table this wide packs a box with its score and class, so its columns have no common scale.
_PACKED_WIDTHS = range(5, 9)
# Candidates are thinned on this many single columns before whole rows are compared.
_SIEVE_COLUMNS = 4


class RowMatch(NamedTuple):
    hits: int
    total: int
    rel_l2: float


def match_rows(reference: Tensors, actual: Tensors, tol: float, axis: int | None) -> RowMatch:
    """Pair as many rows as can be. A row spans all of `reference`; axes before the row axis are batch."""
    scores = {name: array for name, array in reference.items() if not _may_be_count(array)} or reference
    head = find_head(next(iter(scores.values())), axis) if len(scores) == 1 else None
    if head:
        (name,) = scores
        return _match_head(head, reference[name], actual[name], tol)
    if axis is None:
        axis = _row_axis(scores, actual)
    names = list(scores if axis else reference)
    leads = {reference[name].shape[: axis + 1] for name in names}
    if len(leads) > 1 or len(lead := leads.pop()) <= axis:
        shapes = ", ".join(f"'{name}' {reference[name].shape}" for name in names)
        raise TargetError(
            f"The outputs {shapes} share no row axis, so their rows cannot be matched. Name those that "
            "do, as in 'boxes,scores,labels:rows=1', and add axis=N if the rows lie along another axis."
        )
    batches, count = math.prod(lead[:-1]), lead[-1]
    found = actual[names[0]].shape[axis] if actual[names[0]].ndim > axis else 0
    if any(actual[n].shape != (*lead[:-1], found, *reference[n].shape[axis + 1 :]) for n in names):
        return RowMatch(0, max(batches * count, 1), math.inf)
    total = batches * max(count, found)
    if not (batches and count and found):
        return RowMatch(0, total, 0.0)

    expected = [reference[name].reshape(batches, count, -1) for name in names]
    got = [actual[name].reshape(batches, found, -1) for name in names]
    allowed = np.concatenate([tol * _scale(table) for table in expected])
    with np.errstate(all="ignore"):
        partners = np.stack([_pair(_join(expected, b), _join(got, b), allowed) for b in range(batches)])
    batch, row = np.nonzero(partners >= 0)
    errors = (
        relative_l2(left[batch, row], right[batch, partners[batch, row]])
        for left, right in zip(expected, got, strict=True)
        if is_float(left.dtype)
    )
    return RowMatch(len(row), total, worst(errors))


def _match_head(head: Head, reference: Array, actual: Array, tol: float) -> RowMatch:
    """Background is left out, or thousands of empty anchors would outvote every lost detection."""
    other = 3 - head.axis
    if actual.ndim != 3 or (len(actual), actual.shape[other]) != (len(reference), reference.shape[other]):
        return RowMatch(0, len(reference) * reference.shape[head.axis], math.inf)
    hits = missed = 0
    errors = []
    for images in zip(*(np.moveaxis(side, head.axis, 1) for side in (reference, actual)), strict=True):
        # A row just under the line may be the partner of one just over it.
        expected, got = (rows[head.scores(rows) >= LOWEST_SCORE - tol].astype(np.float64) for rows in images)
        with np.errstate(all="ignore"):
            partner = _pair(expected, got, tol * head.scales)
        paired = partner >= 0
        alone = expected[~paired], np.delete(got, partner[paired], axis=0)
        hits += int(paired.sum())
        missed += max(int((head.scores(rows) >= LOWEST_SCORE).sum()) for rows in alone)
        errors.append(relative_l2(expected[paired], got[partner[paired]]))
    return RowMatch(hits, hits + missed, worst(errors))


def _may_be_count(array: Array) -> bool:
    """One integer for each first index: a batch's `num_detections`, or else unbatched labels."""
    return not is_float(array.dtype) and math.prod(array.shape[1:]) == 1


def _row_axis(reference: Tensors, actual: Tensors) -> int:
    leads = {array.shape[:2] for array in reference.values()}
    name, first = next(iter(reference.items()))
    if len(leads) > 1 or first.ndim < 2 or (len(reference) == 1 and first.ndim == 2):
        return 0
    # With one row on each side the axis is either, and (rows, 1, ...) is the commoner layout.
    return int(first.shape[1] != 1 or actual[name].shape[1:2] != (1,))


def _scale(table: Array) -> Array:
    """The magnitude that each column's tolerance is a share of; zero where it must be exact."""
    if not is_float(table.dtype):
        return np.zeros(table.shape[-1])
    size = np.abs(table.astype(np.float64))
    peaks: Array = size.max(axis=(0, 1), where=size < MASK_MAGNITUDE, initial=0.0)
    return peaks if len(peaks) in _PACKED_WIDTHS else np.full_like(peaks, peaks.max(initial=0.0))


def _join(tables: list[Array], batch: int) -> Array:
    return np.concatenate([table[batch].astype(np.float64) for table in tables], axis=1)


def _near(expected: Array, got: Array, allowed: Array) -> Array:
    return np.asarray((np.abs(got - expected) <= allowed) | same(expected, got))


def _pair(expected: Array, got: Array, allowed: Array) -> Array:
    """For each expected row its partner in a maximum matching, or -1."""
    partner, owner = np.full(len(expected), -1), np.full(len(got), -1)
    common = min(len(expected), len(got))
    in_place = np.flatnonzero(_near(expected[:common], got[:common], allowed).all(axis=1))
    partner[in_place] = owner[in_place] = in_place
    if len(in_place) == common:
        return partner
    spread = np.nan_to_num(expected.std(axis=0) / allowed)
    sieve = [(c, np.ascontiguousarray(got[:, c])) for c in np.argsort(-spread)[:_SIEVE_COLUMNS]]

    def neighbours(row: int, candidates: Array) -> Array:
        for c, values in sieve:
            candidates = candidates[_near(expected[row, c], values[candidates], allowed[c])]
        return np.asarray(candidates[_near(expected[row], got[candidates], allowed).all(axis=1)])

    # Rows that a failed search reached lead to no free row, then or later.
    alive = np.ones(len(got), bool)
    for row in np.flatnonzero(partner < 0):
        alive = _augment(int(row), neighbours, partner, owner, alive)
    return partner


def _augment(
    start: int, neighbours: Callable[[int, Array], Array], partner: Array, owner: Array, alive: Array
) -> Array:
    """Find `start` a partner, moving others along if need be. Return the rows still worth a visit."""
    unseen, reached_from = alive.copy(), np.full(len(owner), -1)
    queue = deque([start])
    while queue:
        row = queue.popleft()
        near = neighbours(row, np.flatnonzero(unseen))
        unseen[near], reached_from[near] = False, row
        if (free := near[owner[near] < 0]).size:
            taken = int(free[0])
            while taken >= 0:
                row = int(reached_from[taken])
                owner[taken] = row
                partner[row], taken = taken, int(partner[row])
            return alive
        queue.extend(owner[near].tolist())
    return unseen
