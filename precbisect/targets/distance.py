"""How far one array is from another, whatever either holds."""

import math
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np

from precbisect.common.signature import Array, is_float

# Small enough to stay in cache, and for a float32 sum to keep its digits.
_BLOCK = 1 << 16
# Below this sum of squares, terms that underflow in float32 could matter.
_FAINT = 1e-12
# Values this large are masks. In one norm with the others, they would hide every real error.
MASK_MAGNITUDE = 1e30


class Distance(NamedTuple):
    rel_l2: float
    max_abs: float
    cosine: float
    nonfinite: int = 0
    """Places where the arrays differ and one of them is NaN or infinite."""


SHAPE_CHANGED = Distance(math.inf, math.inf, -math.inf)


def is_numeric(dtype: np.dtype[Any]) -> bool:
    return dtype.kind not in "OSUTc"


def worst(values: Iterable[float]) -> float:
    """The largest value, where NaN is larger than any."""
    return max(values, key=lambda value: (math.isnan(value), value), default=0.0)


def same(reference: Array, actual: Array) -> Array:
    """Equality, where NaN equals NaN."""
    equal: Array = np.asarray(reference == actual)
    if is_float(reference.dtype) and not equal.all():
        return np.asarray(equal | ((reference != reference) & (actual != actual)))
    return equal


def count_same(reference: Array, actual: Array) -> int:
    """With no temporary of the arrays' size."""
    reference, actual = reference.reshape(-1), actual.reshape(-1)
    pieces = (slice(start, start + _BLOCK) for start in range(0, reference.size, _BLOCK))
    return sum(int(np.count_nonzero(same(reference[piece], actual[piece]))) for piece in pieces)


def blocks(reference: Array, actual: Array) -> Iterator[tuple[Array, Array]]:
    """Matching flat pieces, in the narrower of float32 and float64 that holds both arrays."""
    narrow = all(is_float(array.dtype) and array.itemsize <= 4 for array in (reference, actual))
    dtype = np.float32 if narrow else np.float64
    reference, actual = reference.reshape(-1), actual.reshape(-1)
    for start in range(0, reference.size, _BLOCK):
        piece = slice(start, start + _BLOCK)
        yield reference[piece].astype(dtype, copy=False), actual[piece].astype(dtype, copy=False)


def relative_l2(reference: Array, actual: Array) -> float:
    """The norm of the difference over the norm of the reference, or over 1 if that is zero.

    NaN if `actual` has a new NaN; infinite for a changed shape or any other non-finite mismatch.
    Non-finite entries that match are left out.
    """
    return distance(reference, actual).rel_l2


def distance(reference: Array, actual: Array) -> Distance:
    """Every measure that takes no parameter, in one pass."""
    if reference.shape != actual.shape:
        return SHAPE_CHANGED
    signal = noise = along = peak = 0.0
    with np.errstate(all="ignore"):
        for expected, got in blocks(reference, actual):
            difference = got - expected
            signal += _dot(expected, expected)
            noise += _dot(difference, difference)
            if not math.isfinite(signal + noise):
                break
            along += _dot(expected, difference)
            peak = max(peak, float(np.abs(difference, out=difference).max()))
        if not (_FAINT < signal < MASK_MAGNITUDE**2 and math.isfinite(noise)):
            return _robust_distance(reference, actual)
        if noise > signal / 4:
            return Distance(math.sqrt(noise / signal), peak, _cosine(reference, actual))
    # From the difference, since a plain float32 cosine has no digits left near 1.
    sine_squared = max(noise - along * (along / signal), 0.0) / (signal + 2 * along + noise)
    return Distance(math.sqrt(noise / signal), peak, math.sqrt(1 - sine_squared))


def _dot(left: Array, right: Array) -> float:
    # Not np.dot: BLAS starts threads that fight the runtime's for the cores.
    return float(np.einsum("i,i->", left, right))


def _robust_distance(reference: Array, actual: Array) -> Distance:
    reference, actual = reference.reshape(-1), actual.reshape(-1)
    finite = np.isfinite(reference) & np.isfinite(actual)
    if not finite.all():
        if broken := int(np.count_nonzero(~(finite | same(reference, actual)))):
            error = math.nan if (np.isnan(actual) & ~np.isnan(reference)).any() else math.inf
            return Distance(error, error, -error, broken)
        reference, actual = reference[finite], actual[finite]
    if np.array_equal(reference, actual):
        return Distance(0.0, 0.0, 1.0)
    reference, actual = reference.astype(np.float64), actual.astype(np.float64)
    masked = np.abs(reference) >= MASK_MAGNITUDE
    parts = [(reference[part], actual[part]) for part in (masked, ~masked) if part.any()]
    return Distance(
        max(_norm(got - expected) / (_norm(expected) or 1.0) for expected, got in parts),
        float(np.abs(actual - reference).max()),
        min(_cosine(expected, got) for expected, got in parts),
    )


def _norm(values: Array) -> float:
    peak = float(np.abs(values).max())
    if peak == 0 or peak == math.inf:
        return peak
    scaled = values / peak
    return peak * math.sqrt(_dot(scaled, scaled))


def _cosine(reference: Array, actual: Array) -> float:
    left, right = (array.reshape(-1).astype(np.float64) for array in (reference, actual))
    if not (left.any() and right.any()):
        return float(left.any() == right.any())
    left /= np.abs(left).max()
    right /= np.abs(right).max()
    return max(-1.0, min(1.0, _dot(left, right) / math.sqrt(_dot(left, left) * _dot(right, right))))
