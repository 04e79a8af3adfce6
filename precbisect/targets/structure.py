"""The error in those parts of a float output that one norm over the whole would drown."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from precbisect.common.signature import Array

# A larger output is thinned to this many values.
_MOST_VALUES = 1 << 21
# Scales this far apart are different scales.
SCALE_GAP = 8.0
# A part this far below the whole can be mostly wrong within a relative L2 of 1e-2.
DROWNED = 32.0
# By chance, the k smallest of many values lie a factor g below the rest once in g**k times.
_ODDS = 1e6
# Where scales run on with no gap, the smaller half of the channels is a band if it is drowned, and if each
# has this many values to show its scale.
_ENOUGH_VALUES = 16
_SMALLEST_MASK, _SURELY_MASK = 64.0, 6e4
# A longer axis holds time or anchors, not channels.
_MOST_CHANNELS = 1 << 16
# A channel is dead below FP16's smallest normal number, and constant if it varies by less than this share.
_DEAD, _CONSTANT = 2.0**-14, 0.1
# Scores that all stay under this decide nothing, and their error counts for less in proportion.
_DECISIVE_SCORE = 0.25
# Values that spread less than this are one constant, and not a signal under an offset.
_LEAST_SPREAD = 0.05
# The fewest values to take a spread from: along a batch, whose samples may well be alike, and along others.
_SHORTEST_BATCH, _SHORTEST_OTHER = 8, 2


class Structure(NamedTuple):
    """Relative errors, each None where the output has no such part."""

    band: float | None = None
    offset: float | None = None
    mask: float | None = None


class _Sums(NamedTuple):
    """One entry for each channel, or for each band."""

    values: Array
    """How many are not zero."""
    signal: Array
    noise: Array
    lowest: Array
    highest: Array
    """Of the reference."""
    reached: Array
    """The largest magnitude on either side."""

    @property
    def are_scores(self) -> Array:
        return np.asarray((self.lowest >= 0) & (self.highest <= 1))

    @property
    def errors(self) -> Array:
        errors = np.sqrt(self.noise / self.signal)
        weighted = np.minimum(errors, 1) * np.minimum(self.reached / _DECISIVE_SCORE, 1)
        return np.where(self.are_scores, weighted, errors)


def thinned(array: Array, whole_rows: bool = False) -> Array:
    """A view of evenly spaced values. Long axes give way first, so that channels stay."""
    steps = [1] * array.ndim
    view = array
    while view.size > _MOST_VALUES:
        sizes = view.shape[:-1] if whole_rows else view.shape
        if max(sizes, default=1) == 1:
            break
        # Odd steps do not fall in with interleaved layouts, whose periods are mostly even.
        steps[sizes.index(max(sizes))] += 2 * max(1, math.isqrt(view.size // _MOST_VALUES) // 4)
        view = array[tuple(slice(None, None, step) for step in steps)]
    return view


def working_copy(array: Array) -> Array:
    return array.astype(np.float64 if array.itemsize > 4 else np.float32, order="C")


def measure_structure(reference: Array, actual: Array) -> Structure:
    """What is not finite is left out, since no target tolerates a change there."""
    if reference.shape != actual.shape or reference.size < 2:
        return Structure()
    expected, got = (working_copy(thinned(array.squeeze())) for array in (reference, actual))
    with np.errstate(all="ignore"):
        parts = _Parts(expected, got, got - expected, expected != 0)
        if not (finite := np.isfinite(parts.error)).all():
            parts.leave_out(~finite)
        axes = range(expected.ndim)
        # The first axis may be a batch, unless it is the only one or was squeezed away.
        is_batch = expected.ndim > 1 and reference.shape[0] > 1
        spread = [
            a
            for a in axes
            if expected.shape[a] >= (_SHORTEST_BATCH if is_batch and not a else _SHORTEST_OTHER)
        ]
        bands: list[float] = []
        offsets: list[float] = []
        masks: list[float] = []
        if (large := _far_above(expected)) is not None:
            is_mask = _is_mask(expected[large])
            if not is_mask:
                offsets += [error for axis in spread for error in parts.under_offset(axis)]
            parts.leave_out(large)
            (masks if is_mask else bands).append(parts.sums(None).errors[0])
        bands += [error for axis in axes for error in parts.bands(axis)]
        offsets += [error for axis in spread for error in parts.under_offset(axis)]
    return Structure(_largest(bands), _largest(offsets), _largest(masks))


def sums_to_one(array: Array, axis: int) -> bool:
    return bool(array.min() >= 0 and np.abs(array.sum(axis, dtype=np.float64) - 1).max() < 1e-2)


def _largest(errors: list[float]) -> float | None:
    return max((float(error) for error in errors if math.isfinite(error)), default=None)


def _is_gap(factor: Array, values_below: Array) -> Array:
    return np.asarray((factor >= SCALE_GAP) & (values_below * np.log(factor) >= math.log(_ODDS)))


def _is_mask(large: Array) -> bool:
    """Masks are negative, and all about alike unless they are too large to carry anything."""
    return bool(large.max() < max(0.8 * large.min(), -_SURELY_MASK))


def _far_above(values: Array) -> Array | None:
    """The places, along whatever axis, of values that are large and far from all the others."""
    sizes = np.abs(values)
    if sizes.max() < _SMALLEST_MASK:
        return None
    # Counted by binary exponent, with all that is below 1 together.
    counts = np.bincount(np.frexp(np.maximum(sizes, 0.5))[1].reshape(-1))
    counts[0] -= sizes.size - np.count_nonzero(sizes)
    octaves = np.flatnonzero(counts)
    edges = 2.0 ** (octaves[1:] - 1)
    found = _is_gap(2.0 ** np.diff(octaves), np.cumsum(counts[octaves])[:-1]) & (edges >= _SMALLEST_MASK)
    return np.asarray(sizes >= edges[found][0]) if found.any() else None


class _Parts(NamedTuple):
    expected: Array
    got: Array
    error: Array
    present: Array

    def leave_out(self, places: Array) -> None:
        for array in self:
            array[places] = 0

    def sums(self, axis: int | None) -> _Sums:
        """For each index of the axis, or with None for the whole."""
        expected, got, error, present = (_around(array, axis) for array in self)
        highest = expected.max(axis=(0, 2))
        return _Sums(
            present.sum(axis=(0, 2), dtype=np.int32),
            np.einsum("aib,aib->i", expected, expected).astype(np.float64),
            np.einsum("aib,aib->i", error, error).astype(np.float64),
            expected.min(axis=(0, 2)),
            highest,
            np.maximum.reduce([highest, got.max(axis=(0, 2)), -got.min(axis=(0, 2))]),
        )

    def bands(self, axis: int) -> Iterator[float]:
        """The error of all channels up to each gap in scale. The largest of them outweigh the rest."""
        if not 1 < self.expected.shape[axis] <= _MOST_CHANNELS or sums_to_one(self.expected, axis):
            return
        channels = self.sums(axis)
        # Zeros are left out of the scale, or a sparse channel would look like a faint one.
        scale = np.sqrt(channels.signal / channels.values)
        alive = np.flatnonzero(scale > np.where(channels.are_scores, 0, _DEAD))
        order = alive[np.argsort(scale[alive])]
        if len(order) < 2:
            return
        scale, each = scale[order], _Sums(*(column[order] for column in channels))
        is_constant = each.highest - each.lowest < _CONSTANT * scale
        below = _Sums(
            np.cumsum(np.where(is_constant, 1, each.values)),
            np.cumsum(each.signal),
            np.cumsum(each.noise),
            np.minimum.accumulate(each.lowest),
            np.maximum.accumulate(each.highest),
            np.maximum.accumulate(each.reached),
        )
        ends = _is_gap(scale[1:] / scale[:-1], below.values[:-1])
        half = len(order) // 2
        ends[half - 1] |= below.values[half - 1] >= _ENOUGH_VALUES * half and (
            scale[half - 1] * DROWNED < math.sqrt(below.signal[-1] / each.values.sum())
        )
        yield from below.errors[:-1][ends]

    def under_offset(self, axis: int) -> Iterator[float]:
        """The error over the spread, with the mean along the axis taken out of both."""
        expected, error, present = (_around(a, axis) for a in (self.expected, self.error, self.present))
        counts = np.maximum(present.sum(axis=1, keepdims=True, dtype=np.int32), 1)
        means = expected.sum(axis=1, keepdims=True, dtype=np.float64) / counts
        common = float((means**2 * counts).sum())
        freedom = int(counts.sum()) - counts.size
        # Most outputs have no offset, which shows without the spread's own pass.
        if not freedom or common < (1 - SCALE_GAP**-2) * _energy(expected):
            return
        error = error * present
        shift = error.sum(axis=1, keepdims=True, dtype=np.float64) / counts
        spread, noise = (
            _energy((array - mean.astype(array.dtype)) * present)
            for array, mean in ((expected, means), (error, shift))
        )
        is_drowned = freedom * _LEAST_SPREAD**2 <= spread <= common / DROWNED**2
        # A few values may lie close together by chance.
        if is_drowned and _is_gap(np.sqrt(common / spread), np.array(freedom)):
            yield math.sqrt(noise / spread)


def _around(array: Array, axis: int | None) -> Array:
    """A view with the axis in the middle of three."""
    if axis is None:
        return array.reshape(1, 1, -1)
    return array.reshape(math.prod(array.shape[:axis]), array.shape[axis], -1)


def _energy(array: Array) -> float:
    return float(np.einsum("aib,aib->i", array, array).sum(dtype=np.float64))
