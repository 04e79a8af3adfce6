"""Changes that turn one of the user's samples into an edge sample."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from precbisect.common.signature import Array, Tensors
from precbisect.edges.roles import Roles
from precbisect.samples.room import RESERVED_ROWS
from precbisect.targets.edges import Case

# FP16 steps by 4 at the first, and ends before the second.
_LATE, _LATER = 4099, 70001
# 60 dB down: the noise of a quiet room.
_FAINT = 2.0**-10
_MOST_CHANNELS = 3
# With the samples, blends make up this many inputs.
_BLENDS = 24


class Change(NamedTuple):
    case: Case
    # Gives the inputs that it changes.
    apply: Callable[[Tensors], Tensors]
    # Whether it leaves part of a sample as it was, so that other changes can be tried in the same run.
    shares: bool = True


def _each(names: list[str], change: Callable[[Array], Array], sample: Tensors) -> Tensors:
    return {name: change(sample[name]) for name in names}


def _fitted(values: Array, dtype: np.dtype[Any]) -> Array:
    limits = np.finfo(dtype) if dtype.kind == "f" else np.iinfo(dtype)
    return np.asarray(np.clip(values, limits.min, limits.max), dtype)


def _scaled(factor: float, array: Array) -> Array:
    return _fitted(array.astype(np.float64) * factor, array.dtype)


def _zeroed_tail(array: Array) -> Array:
    """The later half of the batch or, without one, of the first axis that is too long for colours."""
    axes = [axis for axis, size in enumerate(array.shape) if size > (_MOST_CHANNELS if axis else 1)]
    if not axes:
        return np.zeros_like(array)
    changed = array.copy()
    np.moveaxis(changed, axes[0], 0)[array.shape[axes[0]] // 2 :] = 0
    return changed


def of_signals(roles: Roles, sample: Tensors, is_cheap: bool) -> Iterator[Change]:
    each = partial(partial, _each, roles.signals)
    if not roles.signals:
        return
    has_batch = all(sample[name].ndim > 1 and len(sample[name]) > 1 for name in roles.signals)
    yield Change(Case.ZEROS, each(_zeroed_tail))
    if is_cheap or not has_batch:
        yield Change(Case.ZEROS, each(np.zeros_like), shares=False)
    if is_cheap and roles.signals[1:]:
        yield from (Change(Case.ZEROS, partial(_each, [name], _zeroed_tail)) for name in roles.signals)
    yield Change(Case.NEAR_ZERO, each(partial(_scaled, _FAINT)), shares=False)


def of_amplitudes(roles: Roles, is_cheap: bool) -> Iterator[Change]:
    factors = {Case.DOUBLED: 2.0} | ({Case.QUADRUPLED: 4.0, Case.HALVED: 0.5} if is_cheap else {})
    for case, factor in factors.items() if roles.signals else ():
        yield Change(case, partial(_each, roles.signals, partial(_scaled, factor)), shares=False)


def _blended(roles: Roles, sources: Sequence[Tensors], weights: Array, sample: Tensors) -> Tensors:
    changed = {}
    for name in (name for name in roles.signals if sample[name].dtype.kind == "f"):
        values = np.stack([source[name] for source in sources]).astype(np.float64)
        changed[name] = np.asarray(
            values.mean(0) + np.tensordot(weights, values - values.mean(0), 1), sample[name].dtype
        )
    return changed


def of_blends(roles: Roles, samples: Sequence[Tensors]) -> Iterator[Change]:
    """Inputs with the samples' mean and spread, which stand in for those that the user did not give."""
    sources = [each for each in samples if all(each[n].shape == samples[0][n].shape for n in roles.signals)]
    random = np.random.default_rng(0)
    for _ in range(_BLENDS - len(samples) if sources[1:] else 0):
        weights = random.standard_normal(len(sources))
        weights /= np.linalg.norm(weights - weights.mean())
        yield Change(Case.BLENDED, partial(_blended, roles, sources, weights), shares=False)


def _emptied(roles: Roles, sample: Tensors) -> Tensors:
    hiding = {name: hidden for name, (hidden, _) in roles.masks.items()} | dict.fromkeys(roles.lengths, 0)
    changed = {name: sample[name].copy() for name in hiding}
    for name, array in changed.items():
        array[-1 if array.ndim > (name in roles.masks) else ...] = hiding[name]
    return changed


def _left_padded(roles: Roles, sample: Tensors) -> Tensors:
    changed = {name: sample[name].copy() for name in roles.masks}
    for name, (hidden, shown) in roles.masks.items():
        row = changed[name][0] if changed[name].ndim > 1 else changed[name]
        row[...] = row[..., ::-1] if shown is None else shown
        row[..., : row.shape[-1] // 2] = hidden
    return changed


def of_masks(roles: Roles, sample: Tensors) -> Iterator[Change]:
    if roles.masks:
        yield Change(Case.LEFT_PADDED, partial(_left_padded, roles))
    if roles.masks or roles.lengths:
        has_batch = all(sample[name].ndim > 1 and len(sample[name]) > 1 for name in roles.masks)
        yield Change(Case.EMPTY, partial(_emptied, roles), shares=has_batch and not roles.lengths)


def _later(roles: Roles, step: int, sample: Tensors) -> Tensors:
    changed = {}
    for name, rows in roles.positions.items():
        array = sample[name]
        room = step if rows is None else max(rows - 1 - RESERVED_ROWS - int(array.max()), 0)
        changed[name] = _fitted(array.astype(np.float64) + room, array.dtype)
    return changed


def of_positions(roles: Roles, sample: Tensors, is_cheap: bool) -> Iterator[Change]:
    if roles.positions:
        yield Change(Case.LATE, partial(_later, roles, _LATE))
    # A few integers that do not count up, such as an image's sides, are no counter.
    is_counter = all(sample[name].size == 1 or (np.diff(sample[name]) > 0).all() for name in roles.positions)
    if is_cheap and is_counter and None in roles.positions.values():
        yield Change(Case.LATE, partial(_later, roles, _LATER))


def judged_places(roles: Roles, sample: Tensors, output: Array) -> Array | None:
    """Where an output does not belong to a place that a mask hides, or to an empty row. None for all."""
    judged = np.ones((1,) * output.ndim, bool)
    for name, (hidden, _) in roles.masks.items():
        shown = np.atleast_2d(sample[name] != hidden)
        if shown.size == len(shown) * shown.shape[-1]:
            shown = shown.reshape(len(shown), -1)
        else:
            # One mask for each query: a query that sees nothing is hidden.
            shown = np.asarray(shown.any(-1).reshape(len(shown), -1, shown.shape[-2]).all(1))
        judged = judged & _spread_over(shown, output, {a.shape[1] for a in sample.values() if a.ndim > 1})
    for name in roles.lengths:
        judged = judged & _spread_over(np.reshape(sample[name] > 0, (-1, 1)), output, set())
    return None if judged.all() else judged


def _spread_over(shown: Array, output: Array, lengths: set[int]) -> Array:
    """From (batch, length) to the output's axes. A decoder's outputs are for the last places of its mask."""
    shape = [1] * output.ndim
    has_batch = output.shape[:1] == shown.shape[:1]
    shown = shown if has_batch else np.asarray(shown.all(0, keepdims=True))
    shape[:has_batch] = shown.shape[:has_batch]
    axes = [axis for axis in range(has_batch, output.ndim) if output.shape[axis] == shown.shape[1]]
    if not axes and output.ndim > 2 and output.shape[1] in lengths and output.shape[1] < shown.shape[1]:
        axes, shown = [1], shown[:, -output.shape[1] :]
    judged = shown.any(1).reshape(shape)
    for axis in axes:
        judged = judged & shown.reshape([*shape[:axis], -1, *shape[axis + 1 :]])
    return np.asarray(judged)
