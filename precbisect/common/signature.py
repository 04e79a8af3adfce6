"""What goes into a model and what comes out, as plain data."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]
Tensors = Mapping[str, Array]
Shape = tuple[int, ...]

_UNKNOWN = re.compile(r"\W*|-\d+|none|null|unk|unknown|dynamic", re.IGNORECASE)


def is_anonymous(symbol: str) -> bool:
    """Whether an axis's name is only an exporter's word for "unknown", and so ties it to no other."""
    return bool(_UNKNOWN.fullmatch(symbol.strip()))


def is_float(dtype: np.dtype[Any]) -> bool:
    # By name too, since NumPy does not count bfloat16 and the 8-bit floats as floating types.
    return dtype.kind == "f" or "float" in dtype.name


@dataclass(frozen=True)
class TensorSpec:
    """One input or output of a model."""

    name: str
    dtype: np.dtype[Any]
    # A dimension is a size, a symbol, or None if unnamed. The shape is None if the rank is unknown.
    shape: tuple[int | str | None, ...] | None
    # The length of the shortest table that this input's values index, as token ids do an embedding.
    index_limit: int | None = None
    # An output that is a sequence of tensors reaches a target as one flat array.
    is_sequence: bool = False


@dataclass(frozen=True)
class ShapeRange:
    """The shapes that an engine accepts for one input, and the one that it is tuned for."""

    min: Shape
    opt: Shape
    max: Shape


Profile = Mapping[str, ShapeRange]
