"""How many values of an integer output changed, leaving out the changes that a near tie explains."""

from typing import NamedTuple

import numpy as np

from precbisect.common.signature import Array
from precbisect.targets.distance import is_numeric, same
from precbisect.targets.structure import thinned

# Pixels and coordinates round either way. Past 2,048, FP16 skips integers, which is a fault.
_ROUNDED_PEAKS = (32, 2048)
_FARTHEST_SWAP = 8


class Changes(NamedTuple):
    changed: int
    total: int
    foreground: int
    """Values other than the reference's commonest one."""


def count_changes(reference: Array, actual: Array) -> Changes:
    if reference.shape != actual.shape:
        # One more or one fewer detection moves all the others, so places mean nothing.
        total = max(reference.size, actual.size, 1)
        kept = min(actual.size, int(np.isin(reference, actual).sum()))
        return Changes(total - kept, total, total)
    reference, actual = (thinned(np.atleast_1d(a.squeeze()), whole_rows=True) for a in (reference, actual))
    changed = ~same(reference, actual)
    if not changed.any():
        return Changes(0, reference.size, reference.size)
    if is_numeric(reference.dtype):
        if _ROUNDED_PEAKS[0] <= max(int(reference.max()), -int(reference.min())) <= _ROUNDED_PEAKS[1]:
            changed &= np.abs(np.subtract(actual, reference, dtype=np.float64)) > 1
        ordered = np.sort(reference)
        if (ordered[..., 1:] != ordered[..., :-1]).all():
            changed &= ~_swapped(reference, actual)
    commonest = int(np.unique(reference, return_counts=True)[1].max())
    return Changes(int(changed.sum()), reference.size, reference.size - commonest)


def _swapped(reference: Array, actual: Array) -> Array:
    """Where an entry of a ranking, such as TopK's indices, only moved a few places."""
    near = np.zeros(reference.shape, bool)
    for step in range(1, min(_FARTHEST_SWAP, (reference.shape[-1] + 1) // 3) + 1):
        near[..., step:] |= actual[..., step:] == reference[..., :-step]
        near[..., :-step] |= actual[..., :-step] == reference[..., step:]
    return near
