"""The number formats that a node can run in, one row for each."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from onnx import TensorProto

from precbisect.common.signature import Array


@dataclass(frozen=True, kw_only=True)
class Format:
    name: str
    onnx_type: int
    # Converting to this NumPy type rounds as a Cast to `onnx_type` does.
    dtype: type[Any]
    # Its range, as magnitudes.
    largest: float
    smallest_normal: float
    # Its resolution: the bits that it stores after the binary point.
    mantissa_bits: int
    # Roughly how long a product takes in it, relative to FP32. It is for ranking; only an engine gives times.
    cost: float
    # Its values count in units of a scale, which Q/DQ nodes carry. Otherwise a Cast converts to it.
    is_scaled: bool = False

    def __hash__(self) -> int:
        """Formats key look-ups that are made for every node, and hashing all the fields would be slow."""
        return self.onnx_type

    @property
    def smallest(self) -> float:
        """The smallest magnitude other than zero."""
        return self.spacing(0.0)

    @property
    def schema_type(self) -> str:
        """How the ONNX schemas spell a tensor of this format."""
        return f"tensor({TensorProto.DataType.Name(self.onnx_type).lower()})"

    def spacing(self, magnitude: float) -> float:
        """The gap between neighbouring values at this magnitude."""
        return float(2.0 ** (np.floor(np.log2(max(magnitude, self.smallest_normal))) - self.mantissa_bits))

    def cast(self, values: Array) -> Array:
        """Round to this format, and store in it. What is out of range becomes infinite."""
        with np.errstate(over="ignore", invalid="ignore"):
            return np.asarray(values.astype(self.dtype))

    def round_scaled(self, values: Array, scale: Array) -> Array:
        """For a scaled format: round FP32 values to it and back. What is out of range is clipped."""
        with np.errstate(over="ignore"):
            steps = np.asarray(values / scale)
        limits = np.iinfo(self.dtype)
        np.clip(np.rint(steps, out=steps), limits.min, limits.max, out=steps)
        return np.asarray(np.multiply(steps, scale, out=steps))

    def round_mantissa(self, values: Array) -> Array:
        """Round FP32 values to this format's resolution but keep FP32's range."""
        step = 1 << (FP32.mantissa_bits - self.mantissa_bits)
        bits = np.asarray(values.view(np.uint32) + np.uint32(step // 2))
        bits &= ~np.uint32(step - 1)
        rounded = bits.view(np.float32)
        np.copyto(rounded, values, where=~(np.isfinite(rounded) & np.isfinite(values)))
        return rounded


INT8 = Format(
    name="INT8",
    onnx_type=TensorProto.INT8,
    dtype=np.int8,
    largest=127.0,
    # Its steps are all alike, as those of a float are below its normal range.
    smallest_normal=128.0,
    mantissa_bits=7,
    cost=1 / 16,
    is_scaled=True,
)
FP16 = Format(
    name="FP16",
    onnx_type=TensorProto.FLOAT16,
    dtype=np.float16,
    largest=65504.0,
    smallest_normal=2.0**-14,
    mantissa_bits=10,
    cost=1 / 8,
)
FP32 = Format(
    name="FP32",
    onnx_type=TensorProto.FLOAT,
    dtype=np.float32,
    largest=(2 - 2.0**-23) * 2.0**127,
    smallest_normal=2.0**-126,
    mantissa_bits=23,
    cost=1.0,
)
