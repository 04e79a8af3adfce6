"""Bisection for when each question costs a build: first over parts, then within those that are needed.

A part is the nodes or tensors that have the same place in repeated blocks. A builder gives such blocks the
same kernels, so a fault in one is often in all, and no set passes until it has every one of them.
"""

from collections.abc import Sequence

from precbisect.search import core
from precbisect.search.core import Answer, Ask, T
from precbisect.search.policy import MOST_PARTS_LEFT_OUT, MOST_SINGLE_BUILDS


def passing_parts(parts: Sequence[frozenset[T]], ask: Ask[T], first: int = 1) -> frozenset[T] | None:
    """A union of parts that passes, the earlier parts for choice. The empty set is taken to fail.

    A part that leaves a set unresolved is left out from then on, since it would spoil every longer prefix.
    """
    failing: frozenset[T] = frozenset()

    def ends_prefix(places: frozenset[int]) -> Answer:
        return Answer.of(ask(failing.union(*(parts[place] for place in places))) is not Answer.FAIL)

    for _ in range(MOST_PARTS_LEFT_OUT + 1):
        prefix = core.passing_prefix(range(len(parts)), ends_prefix, first)
        if prefix is None:
            break
        *before, last = parts[: len(prefix)]
        failing, parts = failing.union(*before), parts[len(prefix) :]
        if chosen := next(filter(ask, (last, failing | last)), None):
            return chosen
        if ask(last) is Answer.FAIL:
            # The part gets an answer alone, so the lack of one may have been an accident.
            failing |= last
    return None


def trim(parts: Sequence[Sequence[T]], passes: Ask[T]) -> frozenset[T]:
    """What is needed of parts that pass together. The earlier part goes first, and its later members."""
    groups = [frozenset(part) for part in parts]
    kept = core.drop_groups(frozenset[T]().union(*groups), groups, passes)
    for part, group in zip(parts, groups, strict=True):
        if group <= kept:
            kept = _needed_repeats(part, kept - group, passes)
    if len(kept) > MOST_SINGLE_BUILDS:
        return kept
    return core.prune([item for part in parts for item in reversed(part) if item in kept], passes)


def _needed_repeats(part: Sequence[T], others: frozenset[T], passes: Ask[T]) -> frozenset[T]:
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
