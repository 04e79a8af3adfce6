"""The low-precision number format. Everything that depends on it reads it from here."""

import numpy as np
from onnx import TensorProto

from precbisect.common.signature import Array

LOW_TYPE = TensorProto.FLOAT16
LOW_TYPE_NAME = "tensor(float16)"
LOW_DTYPE = np.float16

_INFO = np.finfo(LOW_DTYPE)
LARGEST = float(_INFO.max)
SMALLEST_NORMAL = float(_INFO.smallest_normal)
SMALLEST = float(_INFO.smallest_subnormal)
_DROPPED_BITS = np.finfo(np.float32).nmant - _INFO.nmant


def narrow(values: Array) -> Array:
    """Round to the low format. What is out of range becomes infinite."""
    with np.errstate(over="ignore", invalid="ignore"):
        return values.astype(LOW_DTYPE)


def round_mantissa(values: Array) -> Array:
    """Round FP32 values to the low format's resolution but keep FP32's range."""
    bits = np.asarray(values.view(np.uint32) + np.uint32(1 << (_DROPPED_BITS - 1)))
    bits &= ~np.uint32((1 << _DROPPED_BITS) - 1)
    rounded = bits.view(np.float32)
    np.copyto(rounded, values, where=~(np.isfinite(rounded) & np.isfinite(values)))
    return rounded


def spacing(magnitude: float) -> float:
    """The gap between neighbouring low-format values at this magnitude."""
    return float(2.0 ** (np.floor(np.log2(max(magnitude, SMALLEST_NORMAL))) - _INFO.nmant))
