"""Seeded inputs that a model will accept, guessed from its input names, types and shapes."""

import itertools
import math
import re
import time
from collections.abc import Iterator, Sequence

import numpy as np

from precbisect.common.signature import Array, Profile, Shape, TensorSpec, is_float
from precbisect.errors import SampleError
from precbisect.samples.limits import Budget
from precbisect.samples.probing import LENGTHS, Probe, is_filled
from precbisect.samples.profile import Dimension, Given, Sizes, shape_at
from precbisect.samples.relations import declared_relations
from precbisect.samples.shapes import spell_shapes

_SEED = 0
_LENGTH = 32
_IMAGE_SIDE = 224
_SAMPLE_RATE = 16_000
# What is tried when the first guess does not run: for all the lengths at once, then for each on its own.
_LARGER_SIZES = tuple(1 << power for power in range(6, 18))
_OTHER_SIZES = (1, 32, 48, 64, 96, 128, 256, 512, 1024)
_MOST_GUESSES = 100
_MOST_ELEMENTS = 1 << 23
# Attention grows with the square of a length, so after a failure this slow, a larger guess could fill memory.
_SLOW_SECONDS = 1.0
# The first pattern found in a symbol's name gives its size.
_SIZE_BY_SYMBOL = (
    (r"batch|^b$|^bs$", 1),
    (r"channel|^c$", 3),
    (r"height|width|^[hw]$", _IMAGE_SIDE),
    (r"samples|audio|wave", _SAMPLE_RATE),
    (r"frames", 128),
    (r"seq|len|time|token", _LENGTH),
)


def synthesize(inputs: Sequence[TensorSpec], given: Given, probe: Probe | None) -> list[dict[str, Array]]:
    """Four samples, at the opt, max, min and opt shapes."""
    for spec in inputs:
        if spec.dtype.kind in "OSU":
            raise SampleError(f"Input '{spec.name}' holds text, which cannot be made up. Pass --inputs.")
        if spec.shape is None and spec.name not in given.ranks:
            raise SampleError(
                f"The model states no shape for input '{spec.name}'. Pass --inputs or --opt-shapes."
            )
    sizes = {}
    for spec in inputs:
        for place, axis in enumerate(axes := given.axes(spec)):
            if not isinstance(axis, int) and axis not in sizes:
                sizes[axis] = _guess(spec, axes, place)
    if probe:
        sizes = _sizes_that_run(inputs, given, sizes, probe)
    bounds = (given.opt, given.max, given.min, given.opt)
    return _samples(inputs, [_shapes(inputs, given, sizes, given.opt | bound) for bound in bounds])


def at_corners(inputs: Sequence[TensorSpec], profile: Profile, *bounds: str) -> list[dict[str, Array]]:
    """One sample at each of these bounds of a profile, whose shapes agree with one another."""
    return _samples(inputs, [{name: getattr(profile[name], bound) for name in profile} for bound in bounds])


def _samples(inputs: Sequence[TensorSpec], layouts: Sequence[dict[str, Shape]]) -> list[dict[str, Array]]:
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


def _sizes_that_run(inputs: Sequence[TensorSpec], given: Given, guess: Sizes, probe: Probe) -> Sizes:
    tried: list[dict[str, Shape]] = []
    reasons: list[str] = []
    with_empty_outputs, most = [], _MOST_ELEMENTS
    for sizes in itertools.islice(_alternatives(guess, given), _MOST_GUESSES):
        shapes = _shapes(inputs, given, sizes, given.opt)
        elements = sum(map(math.prod, shapes.values()))
        if shapes in tried or (tried and elements > most):
            continue
        tried.append(shapes)
        (sample,) = _samples(inputs, [shapes])
        start = time.monotonic()
        try:
            outputs = probe(sample)
        except SampleError as error:
            # The first run also loads the model.
            most = elements if reasons and time.monotonic() - start > _SLOW_SECONDS else most
            reasons.append(str(error))
            continue
        if outputs is None or is_filled(outputs):
            return sizes
        with_empty_outputs.append(sizes)
    if with_empty_outputs:
        return with_empty_outputs[0]
    others = f" So do {len(tried) - 1} other sizes." * (len(tried) > 2)
    raise SampleError(
        f"No inputs were given, and the guess at them, {spell_shapes(tried[0])}, fails: {reasons[0]}."
        f"{others} Give sizes that the model takes with --opt-shapes, or pass real samples with --inputs."
    )


def _alternatives(guess: Sizes, given: Given) -> Iterator[Sizes]:
    # A smaller guess is of a batch or of channels.
    lengths = [axis for axis, size in guess.items() if size >= _LENGTH and axis not in given.opt]
    yield guess
    # A decoder's mask spans its cache and its new tokens.
    for axis in lengths if len(lengths) == 3 else ():
        yield guess | {axis: sum(guess[other] for other in lengths if other != axis)}
    for size in _LARGER_SIZES:
        yield guess | {axis: max(guess[axis], size) for axis in lengths}
    for size, axis in itertools.product(_OTHER_SIZES, lengths):
        yield guess | {axis: size}
        # The others may be batch axes in an unusual place, as in a recurrent state.
        if size > 1:
            yield guess | dict.fromkeys(lengths, 1) | {axis: size}


def _shapes(inputs: Sequence[TensorSpec], given: Given, guess: Sizes, stated: Sizes) -> dict[str, Shape]:
    sizes = {axis: given.clip(axis, size) for axis, size in guess.items()} | stated
    for relation in declared_relations(sizes):
        if relation.dimension not in stated:
            sizes[relation.dimension] = given.clip(relation.dimension, relation.size(sizes))
    return {spec.name: shape_at(given.axes(spec), sizes) for spec in inputs}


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
    if limit is None and LENGTHS.search(name):
        # The axis that it counts along is unknown, so it stays within all of them.
        others = [size for each in shapes.values() for size in each[1:] if size > 1]
        return np.full(shape, min(others, default=1))
    if limit is None and spec.dtype.itemsize > 1 and re.fullmatch(r"sr|sampl(e|ing)_rate", name):
        return np.full(shape, _SAMPLE_RATE)
    if limit is None and re.search(r"(^|_)(size|shape)s?$", name):
        return np.full(shape, _IMAGE_SIDE)
    widest = int(np.iinfo(spec.dtype).max) + 1 if spec.dtype.kind in "iu" else limit or 2
    # Bytes are pixels. For wider integers of unknown use, 0 and 1 are the safest values.
    high = min(limit or (widest if spec.dtype.itemsize == 1 else 2), widest)
    return random.integers(0, high, shape, spec.dtype if spec.dtype.kind in "iu" else np.int64)
