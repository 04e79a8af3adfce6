"""Bisection for when each question costs a build: first over parts, then within those that are needed.

A part is the nodes or tensors that have the same place in repeated blocks. A builder gives such blocks the
same kernels, so a fault in one is often in all, and no set passes until it has every one of them.
"""

from collections.abc import Container, Sequence

from precbisect.search import core
from precbisect.search.core import Oracle, T

# Up to this many items, each is tried without.
MOST_SINGLE_BUILDS = 8
# A builder may answer any pin at all with FP32, as it does for small models.
_MOST_PARTS_LEFT_OUT = 4


def passing_parts(
    parts: Sequence[frozenset[T]], passes: Oracle[T], void: Container[frozenset[T]] = (), first: int = 1
) -> frozenset[T] | None:
    """A union of parts that passes, the earlier parts for choice. The empty set is taken to fail.

    Asking about a set puts it in `void` if the answer shows nothing about the fault. The part that made it
    so is left out from then on, since it would spoil every longer prefix. A void set that passes is the
    result only if no other does.
    """
    failing: frozenset[T] = frozenset()
    fallback = None

    def ends_prefix(places: frozenset[int]) -> bool:
        chosen = failing.union(*(parts[place] for place in places))
        return passes(chosen) or chosen in void

    for _ in range(_MOST_PARTS_LEFT_OUT + 1):
        prefix = core.passing_prefix(range(len(parts)), ends_prefix, first)
        if prefix is None:
            break
        *before, last = parts[: len(prefix)]
        failing, parts = failing.union(*before), parts[len(prefix) :]
        for chosen in (last, failing | last):
            if passes(chosen):
                if chosen not in void:
                    return chosen
                fallback = fallback or chosen
        if last not in void and not passes(failing | last):
            # The part builds alone, so the failure may have been an accident.
            failing |= last
    return fallback


def trim(parts: Sequence[Sequence[T]], passes: Oracle[T]) -> frozenset[T]:
    """What is needed of parts that pass together. The earlier part goes first, and its later members."""
    groups = [frozenset(part) for part in parts]
    kept = core.drop_groups(frozenset[T]().union(*groups), groups, passes)
    for part, group in zip(parts, groups, strict=True):
        if group <= kept:
            kept = _needed_repeats(part, kept - group, passes)
    if len(kept) > MOST_SINGLE_BUILDS:
        return kept
    return core.prune([item for part in parts for item in reversed(part) if item in kept], passes)


def _needed_repeats(part: Sequence[T], others: frozenset[T], passes: Oracle[T]) -> frozenset[T]:
    def is_in_every_block(members: Sequence[T]) -> bool:
        return not any(passes(others.union(members) - {member}) for member in members[-2:])

    if len(part) > 2 and not is_in_every_block(part):
        prefix = core.passing_prefix(part, lambda chosen: passes(others | chosen), first=len(part))
        part = part[: len(prefix or part)]
        # The member that tipped the prefix is often enough alone.
        if passes(alone := others | {part[-1]}):
            return alone
        if not is_in_every_block(part):
            rest = [frozenset([member]) for member in reversed(part[:-1])]
            return core.drop_groups(others.union(part), rest, passes)
    return others.union(part)
