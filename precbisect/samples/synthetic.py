"""Seeded inputs that a model will accept, guessed from its input names, types and shapes."""

import math
import re
from collections.abc import Sequence

import numpy as np

from precbisect.errors import SampleError
from precbisect.samples.limits import Budget
from precbisect.samples.profile import Dimension, Given, dimensions
from precbisect.signature import Array, Shape, TensorSpec, is_float

_SEED = 0
_LENGTH = 32
_IMAGE_SIDE = 224
# The first pattern found in a symbol's name gives its size.
_SIZE_BY_SYMBOL = (
    (r"batch|^b$|^bs$", 1),
    (r"channel|^c$", 3),
    (r"height|width|^[hw]$", _IMAGE_SIDE),
    (r"samples|audio|wave", 16_000),
    (r"frames", 128),
    (r"seq|len|time|token", _LENGTH),
)


def synthesize(inputs: Sequence[TensorSpec], given: Given) -> list[dict[str, Array]]:
    """Four samples, at the opt, max, min and opt shapes."""
    for spec in inputs:
        if spec.dtype.kind in "OSU":
            raise SampleError(f"Input '{spec.name}' holds text, which cannot be made up. Pass --inputs.")
        if spec.shape is None and spec.name not in given.ranks:
            raise SampleError(
                f"The model states no shape for input '{spec.name}'. Pass --inputs or --opt-shapes."
            )
    bounds = (given.opt, given.max, given.min, given.opt)
    layouts = [_shapes(inputs, given, {**given.opt, **bound}) for bound in bounds]
    budget = Budget()
    for shapes in layouts:
        size = sum(math.prod(shapes[spec.name]) * spec.dtype.itemsize for spec in inputs)
        budget.charge(1, size, f"Synthetic data of the shapes {shapes}")
    random = np.random.default_rng(_SEED)
    return [
        {
            spec.name: np.array(_values(spec, shapes, index, random), dtype=spec.dtype, order="C")
            for spec in inputs
        }
        for index, shapes in enumerate(layouts)
    ]


def _shapes(inputs: Sequence[TensorSpec], given: Given, stated: dict[Dimension, int]) -> dict[str, Shape]:
    axes = {spec.name: dimensions(spec, given.ranks.get(spec.name, 0)) for spec in inputs}
    sizes = dict(stated)
    for spec in inputs:
        for place, axis in enumerate(axes[spec.name]):
            if not isinstance(axis, int):
                sizes.setdefault(axis, given.clip(axis, _guess(spec, axes[spec.name], place)))
    for symbol in [axis for axis in sizes if isinstance(axis, str) and axis not in stated]:
        if total := _sum_of_parts(symbol, sizes):
            sizes[symbol] = given.clip(symbol, total)
    return {name: tuple(a if isinstance(a, int) else sizes[a] for a in each) for name, each in axes.items()}


def _guess(spec: TensorSpec, axes: Sequence[int | Dimension], place: int) -> int:
    symbol = axes[place]
    for pattern, size in _SIZE_BY_SYMBOL:
        if isinstance(symbol, str) and re.search(pattern, symbol.lower()):
            # A first axis called "num_samples" counts examples, not audio.
            return 1 if place == 0 and size > _IMAGE_SIDE and len(axes) > 1 else size
    if len(axes) == 3 and axes[0] == 3 and is_float(spec.dtype):
        return _IMAGE_SIDE
    if place == 0 and len(axes) > 1:
        return 1
    if len(axes) == 4 and (is_float(spec.dtype) or spec.dtype == np.uint8):
        return 3 if place == 1 and axes[3] not in (1, 3, 4) else _IMAGE_SIDE
    return _LENGTH


def _sum_of_parts(symbol: str, sizes: dict[Dimension, int]) -> int | None:
    """A decoder's mask spans its cache and its new tokens, and exporters say so in the symbol."""
    if symbol in ("total_sequence_length", "past_sequence_length + 1") and "sequence_length" in sizes:
        symbol = "past_sequence_length + sequence_length"
    parts = [part.strip() for part in symbol.split("+")]
    if len(parts) > 1 and all(part in sizes or part.isdecimal() for part in parts):
        return sum(sizes[part] if part in sizes else int(part) for part in parts)
    return None


def _values(spec: TensorSpec, shapes: dict[str, Shape], index: int, random: np.random.Generator) -> Array:
    shape, name, limit = shapes[spec.name], spec.name.lower(), spec.index_limit
    if "mask" in name and shape and limit in (None, 2):
        # The first sample is unpadded, and the last loses three eighths.
        kept = np.arange(shape[-1]) < shape[-1] - shape[-1] * index // 8
        # PyTorch's key_padding_mask marks the padding instead.
        return np.broadcast_to(~kept if "padding_mask" in name else kept, shape)
    if is_float(spec.dtype) and limit is None:
        if re.search(r"(^|_)scales?(_|$)", name):
            return np.ones(shape, spec.dtype)
        return random.standard_normal(shape, dtype=np.float32)
    if spec.dtype == np.bool_:
        # A lone flag takes both values, so that both branches of an If are run.
        return np.full(shape, index % 2) if math.prod(shape) == 1 else random.integers(0, 2, shape, np.uint8)
    if re.search(r"type_id|token_type|segment", name):
        return np.zeros(shape, spec.dtype)
    if re.search(r"position|pos_id", name) and shape:
        return np.broadcast_to(np.arange(shape[-1]) % (limit or shape[-1] or 1), shape)
    if limit is None and re.search(r"(^|_)(len|lens|length|lengths)$", name):
        # The axis that it counts along is unknown, so it stays within all of them.
        others = [size for each in shapes.values() for size in each[1:] if size > 1]
        return np.full(shape, min(others, default=1))
    if limit is None and re.search(r"(^|_)(size|shape)s?$", name):
        return np.full(shape, _IMAGE_SIDE)
    widest = int(np.iinfo(spec.dtype).max) + 1 if spec.dtype.kind in "iu" else limit or 2
    # Bytes are pixels. For wider integers of unknown use, 0 and 1 are the safest values.
    high = min(limit or (widest if spec.dtype.itemsize == 1 else 2), widest)
    return random.integers(0, high, shape, spec.dtype if spec.dtype.kind in "iu" else np.int64)
