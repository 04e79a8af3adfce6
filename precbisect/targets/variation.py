"""The error against what varies: what tells one sample from the next, or one candidate from its rivals."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import islice

import numpy as np

from precbisect.common.signature import Array, Tensors
from precbisect.targets.check import Measurement, Reading, Written, column, keyed, round_up
from precbisect.targets.structure import DROWNED, thinned

DEFAULT_LIMIT = 0.03
# A measurement holds this where an output has no offset to speak of.
ABSENT = -1.0
_PLACES = {"varies.samples": "against what varies between samples", "varies.best": "among its best values"}
# Below this share of its size a value is constant. Below the next, FP32 itself hardly resolves its changes.
_CONSTANT, _FINEST = 1e-6, 1e-4
# Among two or three samples, many values lie close together by chance.
_ENOUGH_SAMPLES, _SHARE_OF_FEW, _SHARE_OF_MANY = 4, 1 / 2, 1 / 16
_MOST_SAMPLES = 32
CONTENDERS = 16
_SHORTEST_ROW, _MOST_ROWS, _MOST_COLUMNS = 8, 128, 1024
# A normal distribution's quartiles lie this many standard deviations apart.
_QUARTILE_RANGE = 1.35


@dataclass(frozen=True, eq=False)
class Spread:
    """How much an output's values vary between samples, where that is little beside their size."""

    # One for each value or, if the samples differ in shape, for each channel. It is 0 at other values.
    deviation: Array
    is_by_channel: bool

    def error(self, reference: Array, actual: Array) -> float:
        expected, got = (_table(array, self.is_by_channel) for array in (reference, actual))
        if expected.shape[1:] != self.deviation.shape or not len(expected):
            return ABSENT
        noise = np.square(got - expected)[:, self.deviation > 0].sum() / len(expected)
        return math.sqrt(noise / np.square(self.deviation).sum()) if math.isfinite(noise) else ABSENT


def _table(array: Array, is_by_channel: bool) -> Array:
    width = array.shape[-1] if is_by_channel else 0
    kept = thinned(array, whole_rows=is_by_channel).astype(np.float64)
    return kept.reshape(-1, width) if width else kept.reshape(1, -1)


def spread_of(references: Sequence[Tensors], output: str) -> Spread | None:
    """None unless a fair share of the values each keep to a narrow range of their own."""

    def arrays() -> Iterator[Array]:
        """One at a time, since together they may not fit in memory."""
        return (each[output] for each in islice(references, _MOST_SAMPLES) if each[output].size)

    shapes = [array.shape for array in arrays()]
    is_by_channel = len(set(shapes)) > 1
    if len(shapes) < 2 or len({shape[-1:] for shape in shapes}) > 1:
        return None
    count, origin = 0, _table(next(arrays()), is_by_channel)[0]
    total, squares = np.zeros_like(origin), np.zeros_like(origin)
    with np.errstate(all="ignore"):
        for array in arrays():
            table = _table(array, is_by_channel) - origin
            count, total, squares = count + len(table), total + table.sum(0), squares + (table**2).sum(0)
        size = np.abs(origin + total / count)
        deviation = np.sqrt((squares - total**2 / count) / (count - 1))
        is_drowned = (deviation > _CONSTANT * size) & (deviation * DROWNED < size)
    if is_drowned.mean() < (_SHARE_OF_MANY if count >= _ENOUGH_SAMPLES else _SHARE_OF_FEW):
        return None
    return Spread(np.where(is_drowned, np.maximum(deviation, _FINEST * size), 0.0), is_by_channel)


def error_among_best(reference: Array, actual: Array) -> float:
    """For rows that share an offset, such as logits near 1,000: how far the highest values move apart.

    The spread is taken from the quartiles, since a few values often lie far from all the others.
    """
    expected, got = reference.squeeze(), actual.squeeze()
    if not (0 < expected.ndim <= 3 and expected.size) or expected.shape[-1] < _SHORTEST_ROW:
        return ABSENT
    expected, got = (array.reshape(-1, array.shape[-1]) for array in (expected, got))
    expected, got = (array[:: -(-len(array) // _MOST_ROWS)] for array in (expected, got))
    with np.errstate(all="ignore"):
        few = expected[:, :: -(-expected.shape[1] // _MOST_COLUMNS)].astype(np.float64)
        low, middle, high = np.percentile(few, [25, 50, 75], axis=1)
        size, spread = np.abs(middle), (high - low) / _QUARTILE_RANGE
        is_drowned = (spread > _CONSTANT * size) & (spread * DROWNED < size)
        # Where most values are masked, the best ones have no part in their offset.
        is_drowned &= expected.max(axis=1) - middle < size / 2
        if is_drowned.mean() <= 1 / 2:
            return ABSENT
        expected, got = expected[is_drowned], got[is_drowned]
        best = np.argsort(expected, axis=1)[:, -CONTENDERS:]
        error = np.take_along_axis(got.astype(np.float64) - expected, best, axis=1)
        found = math.sqrt(
            error.var(axis=1).sum() / np.square(np.maximum(spread, _FINEST * size))[is_drowned].sum()
        )
    return found if math.isfinite(found) else ABSENT


def measure_variation(name: str, reference: Array, actual: Array, spread: Spread | None) -> Measurement:
    if reference.shape != actual.shape:
        return keyed(_PLACES, name, (ABSENT, ABSENT))
    with np.errstate(all="ignore"):
        between = spread.error(reference, actual) if spread else ABSENT
    return keyed(_PLACES, name, (between, error_among_best(reference, actual)))


def worst_variation(measurements: Sequence[Measurement], name: str) -> tuple[float, str]:
    return max((max(column(measurements, measure, name)), place) for measure, place in _PLACES.items())


class Varies(Written):
    """Every measurement holds its numbers."""

    def read(self, measurements: Sequence[Measurement]) -> list[Reading]:
        found = ((name, *worst_variation(measurements, name)) for name in self.scope.names)
        return [
            Reading.at_most(f"{name}: error", error, self.limit, f" {place}")
            for name, error, place in found
            if error != ABSENT
        ]

    def tightest(self, measurements: Sequence[Measurement]) -> str | None:
        """Like the guards, it is only ever loosened."""
        needed = max((worst_variation(measurements, name)[0] for name in self.scope.names), default=ABSENT)
        return replace(self, limit=max(self.limit, round_up(needed))).spec
