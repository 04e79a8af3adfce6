"""Finding out whether a model runs at other sizes than its samples have."""

import math
import re
from collections.abc import Callable, Mapping, Sequence

import numpy as np

from precbisect.common.signature import Array, Shape, Tensors
from precbisect.errors import SampleError
from precbisect.samples.profile import Dimension, Sizes, shape_at

Probe = Callable[[Tensors], Tensors | None]
"""Runs the model, and gives results that only too small an input leaves empty.

It raises SampleError with the reason if the model fails, and gives None if it cannot run the model at all.
"""

# The name of an input that says how much of a padded one is in use.
LENGTHS = re.compile(r"(^|_)(len|lens|length|lengths)$", re.IGNORECASE)
_MOST_RUNS = 96


def is_filled(outputs: Tensors) -> bool:
    return all(array.size for array in outputs.values())


class Resizer:
    """Tries sizes on one sample, cropped or repeated to fit them."""

    def __init__(
        self, probe: Probe | None, sample: Tensors, axes: Mapping[str, Sequence[int | Dimension]]
    ) -> None:
        self._probe, self._sample, self.axes = probe, sample, axes
        pairs = (pair for name in axes for pair in zip(axes[name], sample[name].shape, strict=True))
        self.sizes: Sizes = {axis: size for axis, size in pairs if not isinstance(axis, int)}
        self._answers: dict[tuple[Shape, ...], bool] = {}
        self._runs_left = _MOST_RUNS

    def shapes(self, sizes: Sizes) -> dict[str, Shape]:
        return {name: shape_at(axes, sizes) for name, axes in self.axes.items()}

    def elements(self, sizes: Sizes) -> int:
        return sum(map(math.prod, self.shapes(sizes).values()))

    def feed(self, sizes: Sizes) -> dict[str, Array]:
        return {name: self._resized(name, shape, sizes) for name, shape in self.shapes(sizes).items()}

    def holds_integers(self, name: str) -> bool:
        """As token ids do, and pixels or sound do not."""
        return self._sample[name].dtype.kind in "iu" and self._sample[name].itemsize > 2

    def assume_runs(self, sizes: Sizes) -> None:
        self._answers[tuple(self.shapes(sizes).values())] = True

    def runs(self, sizes: Sizes) -> bool | None:
        """None if that cannot be told."""
        shapes = self.shapes(sizes)
        key = tuple(shapes.values())
        if key not in self._answers and self._probe and self._runs_left:
            self._runs_left -= 1
            try:
                outputs = self._probe(self.feed(sizes))
            except SampleError:
                self._answers[key] = False
            else:
                if outputs is None:
                    self._probe = None
                else:
                    self._answers[key] = is_filled(outputs)
        return self._answers.get(key)

    def _resized(self, name: str, shape: Shape, sizes: Sizes) -> Array:
        array = self._sample[name]
        if not array.size:
            return np.full(shape, "" if array.dtype.kind == "O" else 0, array.dtype)
        if LENGTHS.search(name) and array.dtype.kind in "iuf":
            array = self._lengths(array, self.axes[name], sizes)
        for axis, size in enumerate(shape):
            if size != array.shape[axis]:
                array = array.take(range(size), axis, mode="wrap")
        return np.asarray(array, order="C")

    def _lengths(self, array: Array, own: Sequence[int | Dimension], sizes: Sizes) -> Array:
        """Lengths count along the shortest other axis that holds them, and shrink or grow with it."""
        holding = [axis for axis, size in self.sizes.items() if axis not in own and size >= array.max()]
        if not holding:
            return array
        axis = min(holding, key=self.sizes.__getitem__)
        follows = (array == self.sizes[axis]) | (array > sizes[axis])
        return np.where(follows, sizes[axis], array).astype(array.dtype)
