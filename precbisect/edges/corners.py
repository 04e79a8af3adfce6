"""A sample at the smallest and at the largest shapes of the profile."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

import numpy as np

from precbisect.common.signature import Array, Profile, Tensors
from precbisect.graph.interface import input_specs
from precbisect.graph.model import Model
from precbisect.samples.probing import Resizer
from precbisect.samples.profile import Dimension, dimensions
from precbisect.targets import relative_l2

# An input with more times its usual values takes too long in FP32, unless it only grows to such a length.
_MOST_GROWTH, _AFFORDABLE_LENGTH = 128, 8192
_SAME = 1e-4


@dataclass(frozen=True)
class Batch:
    """Copies of one row, which take an engine to its largest batch while FP32 computes only the one."""

    size: int = 1
    # The batch axis of each input that has one.
    axes: Mapping[str, int] = field(default_factory=dict)

    def filled(self, sample: Tensors) -> Tensors:
        return {
            **sample,
            **{name: np.repeat(sample[name], self.size, axis) for name, axis in self.axes.items()},
        }

    def last_row(self, output: Array, like: Array) -> Array:
        if output.ndim != like.ndim:
            return output
        sizes = zip(output.shape, like.shape, strict=True)
        return output[tuple(slice(-one if whole == one * self.size else 0, None) for whole, one in sizes)]


def _resized(model: Model, sample: Tensors, shapes: Mapping[str, tuple[int, ...]]) -> Tensors:
    axes = {spec.name: dimensions(spec, sample[spec.name].ndim) for spec in input_specs(model)}
    pairs = (pair for name in axes for pair in zip(axes[name], shapes[name], strict=True))
    sizes: dict[Dimension, int] = {axis: size for axis, size in pairs if not isinstance(axis, int)}
    return Resizer(None, sample, axes).feed(sizes)


def smallest(model: Model, sample: Tensors, profile: Profile) -> Tensors:
    return _resized(model, sample, {name: limits.min for name, limits in profile.items()})


def largest(
    model: Model, sample: Tensors, profile: Profile, run: Callable[[Tensors], Tensors | None]
) -> tuple[Tensors, Batch] | None:
    """None if it is too large to compute."""
    shapes, batch = {name: limits.max for name, limits in profile.items()}, _batch(model, profile)

    def one_row(shapes: Mapping[str, tuple[int, ...]]) -> dict[str, tuple[int, ...]]:
        return {
            n: tuple(1 if a == batch.axes.get(n) else size for a, size in enumerate(s))
            for n, s in shapes.items()
        }

    if batch.axes and _rows_are_independent(
        _resized(model, sample, one_row({n: a.shape for n, a in sample.items()})), batch, run
    ):
        shapes = one_row(shapes)
    else:
        batch = Batch()
    for name, shape in shapes.items():
        grown = [size for size, usual in zip(shape, profile[name].opt, strict=True) if size > usual]
        is_long = len(grown) == 1 and grown[0] <= _AFFORDABLE_LENGTH
        if not is_long and math.prod(shape) > _MOST_GROWTH * max(math.prod(profile[name].opt), 1):
            return None
    return _resized(model, sample, shapes), batch


def _batch(model: Model, profile: Profile) -> Batch:
    """The first axis of the first input, if it runs from 1 up, and the axes that go with it."""
    specs = [spec for spec in input_specs(model) if profile[spec.name].max]
    if not specs or profile[specs[0].name].min[0] != 1 or (size := profile[specs[0].name].max[0]) == 1:
        return Batch()
    symbol, axes = dimensions(specs[0], len(profile[specs[0].name].max))[0], {}
    for spec in specs:
        limits = profile[spec.name]
        own = dimensions(spec, len(limits.max))
        if symbol in own or (limits.min[0], limits.max[0]) == (1, size):
            axes[spec.name] = own.index(symbol) if symbol in own else 0
    return Batch(size, axes)


def _rows_are_independent(row: Tensors, batch: Batch, run: Callable[[Tensors], Tensors | None]) -> bool:
    pair = Batch(2, batch.axes)
    alone, twice = run(row), run(pair.filled(row))
    if alone is None or twice is None:
        return False
    return all(
        twice[name].size == 2 * value.size
        and value.dtype.kind in "fiub"
        and relative_l2(value, pair.last_row(twice[name], value)) < _SAME
        for name, value in alone.items()
    )
