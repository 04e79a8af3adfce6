"""Numbers about one execution of one node."""

import math
from collections.abc import Iterable, Sequence
from typing import Any, TypeGuard

import numpy as np

from precbisect.backends.emulator.interpreter import Step
from precbisect.common.formats import FP16
from precbisect.common.signature import Array
from precbisect.graph.model import Model
from precbisect.graph.ops import Trait
from precbisect.targets import distance, relative_l2

# One FP16 node errs by about 3e-4. Anything above this is more than ordinary rounding.
NOTABLE_ERROR = 2e-3
# FP32 kernels differ by about 1e-6 through the order of their sums.
FP32_NOISE = 2e-5
# A plan that fits its samples exactly breaks on the next input, so values this large count as too large.
HEADROOM = 4
NEAR_FP16_MAX = FP16.largest / HEADROOM
# What feeds an already large stream makes its outliers, and those vary the most from input to input.
FEEDER_HEADROOM = 8

_MAGNITUDE_BITS = np.uint32(0x7FFFFFFF)
_INFINITY_BITS = 0x7F800000
_LARGEST_FP32 = float(np.finfo(np.float32).max)
BLOCK = 1 << 16
# BLAS sums this many products on the calling thread.
_ROW = 1 << 12
# Outside these, a sum of squares in FP32 has lost terms, or holds a mask.
_ORDINARY_SUMS = (1e-12, 1e37)


def headroom_at(peak: float) -> int:
    """The room that a guarded value of this size lacks."""
    return HEADROOM if peak > NEAR_FP16_MAX else FEEDER_HEADROOM


def is_fp32_array(value: Any) -> TypeGuard[Array]:
    return isinstance(value, np.ndarray) and value.dtype == np.float32


def comfort_limit(model: Model, value: str) -> float:
    """Constants do not vary, so they need no headroom."""
    return FP16.largest if value in model.constants else NEAR_FP16_MAX


def magnitudes(values: Array, limit: float = _LARGEST_FP32) -> tuple[float, float]:
    """The largest magnitude up to `limit`, or 0, and the smallest that is not zero, or infinity."""
    ceiling = int(np.float32(limit).view(np.uint32))
    flat = values.reshape(-1).view(np.uint32)
    top, bottom = 0, _INFINITY_BITS
    # Floats order as their bits do, and integer passes over blocks that fit the cache are the quickest.
    for start in range(0, flat.size, BLOCK):
        bits = flat[start : start + BLOCK] & _MAGNITUDE_BITS
        if (largest := int(bits.max())) > ceiling:
            bits *= bits <= ceiling
            largest = int(bits.max())
        # Zeros wrap round to the top.
        bits -= np.uint32(1)
        top, bottom = max(top, largest), min(bottom, int(bits.min()) + 1)
    peak, floor = np.array([top, bottom], np.uint32).view(np.float32).tolist()
    return peak, floor


def severity(error: float | None) -> float:
    """A key that orders errors, with NaN as bad as infinity."""
    return 0.0 if error is None else math.inf if math.isnan(error) else error


def is_underflow(error: float, unbounded_error: float) -> bool:
    """Whether most of an error goes away when FP16's range has no limits, given that nothing overflows."""
    return error > 4 * unbounded_error


def mild_limit(errors: Iterable[float]) -> float:
    """Up to this, an error is mild beside the largest of these."""
    return min(max(errors, default=0.0), 1.0) / 20


def worst(errors: Iterable[float | None]) -> float | None:
    measured = [error for error in errors if error is not None]
    return distance.worst(measured) if measured else None


def output_error(reference: Sequence[Any], actual: Sequence[Any], *, in_range: bool = False) -> float | None:
    """The worst output's relative L2 error or, for integers, the share that differs.

    `in_range` leaves out the places where the reference does not fit the low format.
    """

    def error(expected: Array, found: Array) -> float:
        if expected.shape != found.shape:
            return math.inf
        if expected.dtype.kind != "f":
            return np.count_nonzero(expected != found) / max(expected.size, 1)
        is_large = expected.size > BLOCK and is_fp32_array(expected) and is_fp32_array(found)
        if is_large and (quick := _error_in_blocks(expected, found, in_range)) is not None:
            return quick
        if in_range:
            fits = np.abs(expected) <= FP16.largest
            expected, found = expected[fits], found[fits]
        return relative_l2(expected, found)

    pairs = zip(reference, actual, strict=False)
    return worst(error(a, b) for a, b in pairs if isinstance(a, np.ndarray) and isinstance(b, np.ndarray))


def _error_in_blocks(expected: Array, found: Array, in_range: bool) -> float | None:
    """`relative_l2` with no large temporary, or None where the values need its care."""
    signal = noise = 0.0
    overflows = False
    with np.errstate(all="ignore"):
        for wanted, got in distance.blocks(expected, found):
            energy = _sum_of_squares(wanted)
            if (
                in_range
                and not energy <= FP16.largest**2
                and not (fits := np.abs(wanted) <= FP16.largest).all()
            ):
                wanted, got = np.where(fits, wanted, 0), np.where(fits, got, 0)
                energy = _sum_of_squares(wanted)
            if not energy < _ORDINARY_SUMS[1]:
                return None
            lost = _sum_of_squares(got - wanted)
            if math.isnan(lost):
                return math.nan
            if lost == math.inf and not (overflows := overflows or bool(np.isinf(got).any())):
                return None
            signal, noise = signal + energy, noise + lost
    if overflows:
        return math.inf
    return math.sqrt(noise / signal) if signal > _ORDINARY_SUMS[0] else None


def _sum_of_squares(flat: Array) -> float:
    rows = flat.reshape(-1, 1, math.gcd(flat.size, _ROW))
    return float((rows @ rows.swapaxes(1, 2)).sum())


def depth(step: Step) -> int:
    """How many terms are summed into each output value."""
    op, first, result = step.node.op_type, step.inputs[0] if step.inputs else None, step.outputs[0]
    if not (is_fp32_array(first) and is_fp32_array(result) and result.size and first.ndim):
        return 1
    if op in ("MatMul", "Einsum", "Gemm"):
        return int(first.shape[0 if step.node.attribute("transA") else -1])
    if op == "Conv":
        return math.prod(step.inputs[1].shape[1:])
    if op == "ConvTranspose":
        return max(1, int(first.size * math.prod(step.inputs[1].shape[1:]) // result.size))
    if op == "CumSum":
        return int(first.shape[step.inputs[1].item()])
    sums = step.node.has(Trait.SUMS)
    return max(1, first.size // result.size) if sums else 1
