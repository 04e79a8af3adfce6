"""Evenly spaced values of each tensor of a run, from which two runs can be compared without repeating them."""

import math
from typing import Any

import numpy as np

from precbisect.graph.model import Model
from precbisect.graph.precision import Typing
from precbisect.signature import Array, Tensors

# For each node, what is kept of its outputs.
Sketch = dict[str, list[Array | None]]
_VALUES_PER_RUN = 1 << 24


def spaced_values(model: Model, value: Any) -> Array | None:
    if not isinstance(value, np.ndarray):
        return None
    stride = 1 + value.size * len(model.nodes) // _VALUES_PER_RUN
    # With a common factor, some channels would never be seen.
    while math.gcd(stride, value.size) > 1:
        stride += 1
    return value.reshape(-1)[::stride].copy()


class Sketches:
    """Those of the last FP32 run and the last rounded run on one sample."""

    def __init__(self) -> None:
        self.sample: Tensors | None = None
        self._last: dict[bool, tuple[Model, Tensors, frozenset[str], Sketch]] = {}

    def keep(self, model: Model, sample: Tensors, typing: Typing | None, sketch: Sketch) -> None:
        low = typing.low_nodes if typing else frozenset()
        self._last[bool(low)] = model, sample, low, sketch

    def find(self, model: Model, sample: Tensors, typing: Typing | None) -> Sketch | None:
        low = typing.low_nodes if typing else frozenset()
        last = self._last.get(bool(low))
        return last[3] if last and last[0] is model and last[1] is sample and last[2] == low else None
