"""A few thousand numbers for each tensor of a run, by which two runs can be compared afterwards."""

import math
from collections.abc import Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from precbisect.common.formats import FP16, Format
from precbisect.common.signature import Array, Tensors
from precbisect.graph.model import Model
from precbisect.precision.quantization import Quantization
from precbisect.precision.typing_rules import Typing

# A prime, so that the pieces of a tensor do not line up with its rows.
_LENGTH = 4093


class Summary(NamedTuple):
    # The sum of its pieces under random signs. That keeps L2 distances, however few values make them.
    folded: Array
    # Evenly spaced values, for what cannot be summed: integers, masks and infinities.
    spaced: Array


# For each node, a summary of each output that is a tensor.
Sketch = dict[str, list[Summary]]
# The nodes that a run rounds, and to what. None for a run in FP32.
_Rounded = tuple[frozenset[str], Format, Quantization | None] | None


def summaries(values: Sequence[Any]) -> list[Summary]:
    return [_summary(value.reshape(-1)) for value in values if isinstance(value, np.ndarray)]


def _summary(flat: Array) -> Summary:
    stride = 1 + flat.size // _LENGTH
    # With a common factor, some channels would never be seen.
    while math.gcd(stride, flat.size) > 1:
        stride += 1
    spaced = flat[::stride].copy()
    if flat.dtype != np.float32 or stride == 1:
        return Summary(spaced, spaced)
    pieces = flat[: flat.size - flat.size % _LENGTH].reshape(-1, _LENGTH)
    folded = np.einsum("i,ij->j", _signs(len(pieces)), pieces)
    return Summary(np.concatenate([folded, flat[pieces.size :]]), spaced)


@lru_cache
def _signs(count: int) -> Array:
    return np.random.default_rng(0).choice(np.array([-1, 1], np.float32), count)


def stand_ins(exact: Sequence[Summary], rounded: Sequence[Summary]) -> tuple[list[Array], list[Array]]:
    """Small arrays that are about as far apart as a node's outputs were in the two runs."""
    pairs = [
        (a.folded, b.folded)
        if a.folded.dtype == np.float32 and (np.abs(a.folded) <= FP16.largest).all()
        else (a.spaced, b.spaced)
        for a, b in zip(exact, rounded, strict=True)
    ]
    return [a for a, _ in pairs], [b for _, b in pairs]


class Sketches:
    """Those of the last FP32 run and the last rounded run on one sample."""

    def __init__(self) -> None:
        self.sample: Tensors | None = None
        self._last: dict[bool, tuple[Model, Tensors, _Rounded, Sketch]] = {}

    def keep(self, model: Model, sample: Tensors, typing: Typing | None, sketch: Sketch) -> None:
        rounded = _rounded(typing)
        self._last[rounded is None] = model, sample, rounded, sketch

    def find(self, model: Model, sample: Tensors, typing: Typing | None) -> Sketch | None:
        rounded = _rounded(typing)
        last = self._last.get(rounded is None)
        return last[3] if last and last[0] is model and last[1] is sample and last[2] == rounded else None


def _rounded(typing: Typing | None) -> _Rounded:
    return (typing.low_nodes, typing.low_format, typing.quantization) if typing and typing.is_mixed else None
