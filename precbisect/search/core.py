"""The one search: bisection over moves, with any oracle. A move is a set of anything hashable.

Error is not monotone in the pinned set, so nothing is inferred from a subset or a superset: every set
that is returned is one that the oracle accepted.
"""

from collections import deque
from collections.abc import Callable, Hashable, Mapping, Sequence
from enum import Enum, auto
from typing import Generic, TypeVar

T = TypeVar("T", bound=Hashable)
# A builder may answer any pin at all with FP32, as it does for small models, so only so many moves are left
# out for giving no answer.
_MOST_LEFT_OUT = 4


class Answer(Enum):
    """Only a pass is true."""

    PASS = auto()
    FAIL = auto()
    # The trial shows nothing about the set, as when its engine cannot be built.
    UNRESOLVED = auto()

    def __bool__(self) -> bool:
        return self is Answer.PASS

    @classmethod
    def of(cls, passes: bool) -> "Answer":
        return cls.PASS if passes else cls.FAIL


Ask = Callable[[frozenset[T]], Answer]


def search(
    moves: Sequence[frozenset[T]],
    ask: Ask[T],
    *,
    first: int = 1,
    group: Callable[[frozenset[T]], Sequence[Sequence[T]]] | None = None,
    most_singles: int = 0,
) -> frozenset[T] | None:
    """Take the shortest prefix of the moves that passes, then drop what is not needed of it.

    `group` sorts the items into those that are dropped together, the first to go first. Without it, the
    prefix is the answer. Of a result with up to `most_singles` items, no single one can be dropped.
    """
    if group is None:
        prefix = passing_prefix(moves, lambda chosen: ask(frozenset[T]().union(*chosen)), first)
        return frozenset[T]().union(*prefix) if prefix else None
    kept = _passing_moves(moves, ask, first)
    return kept and _trim(group(kept), ask, most_singles)


def passing_prefix(ranked: Sequence[T], passes: Ask[T], first: int = 1) -> frozenset[T] | None:
    """A prefix that passes where the one before it fails. The empty set is taken to fail.

    Lengths double from `first`. The result is None only if all of `ranked` fails.
    """
    failing, length = 0, min(first, len(ranked))
    while not (length and passes(frozenset(ranked[:length]))):
        if length == len(ranked):
            return None
        failing, length = length, min(2 * length, len(ranked))
    while length - failing > 1:
        middle = (failing + length) // 2
        failing, length = (failing, middle) if passes(frozenset(ranked[:middle])) else (middle, length)
    return frozenset(ranked[:length])


def drop_groups(kept: frozenset[T], groups: Sequence[frozenset[T]], passes: Ask[T]) -> frozenset[T]:
    """Drop what can be dropped of `groups`, the earlier ones first, many at once where that works."""
    pending = [groups] if groups else []
    while pending:
        batch = pending.pop()
        rest = kept.difference(*batch)
        if passes(rest):
            kept = rest
        elif len(batch) > 1:
            pending += [batch[len(batch) // 2 :], batch[: len(batch) // 2]]
    return kept


def prune(items: Sequence[T], passes: Ask[T]) -> frozenset[T]:
    """From a passing set, a passing subset of which no single item can be dropped."""
    kept = drop_groups(frozenset(items), [frozenset([item]) for item in items], passes)
    settled = False
    while not settled:
        settled = True
        for item in items:
            if item in kept and passes(kept - {item}):
                kept, settled = kept - {item}, False
    return kept


def _passing_moves(moves: Sequence[frozenset[T]], ask: Ask[T], first: int) -> frozenset[T] | None:
    """A union of moves that passes, preferring the earlier moves. The empty set is taken to fail.

    A move that leaves a set unresolved is left out from then on, since it would spoil every longer prefix.
    """
    failing: frozenset[T] = frozenset()

    def ends_prefix(places: frozenset[int]) -> Answer:
        return Answer.of(ask(failing.union(*(moves[place] for place in places))) is not Answer.FAIL)

    for _ in range(_MOST_LEFT_OUT + 1):
        prefix = passing_prefix(range(len(moves)), ends_prefix, first)
        if prefix is None:
            break
        *before, last = moves[: len(prefix)]
        failing, moves = failing.union(*before), moves[len(prefix) :]
        if chosen := next(filter(ask, (last, failing | last)), None):
            return chosen
        if ask(last) is Answer.FAIL:
            # The move gets an answer alone, so the lack of one may have been an accident.
            failing |= last
    return None


def _trim(parts: Sequence[Sequence[T]], passes: Ask[T], most_singles: int) -> frozenset[T]:
    """What is needed of groups that pass together. Earlier groups, and later members, are dropped first."""
    groups = [frozenset(part) for part in parts]
    kept = drop_groups(frozenset[T]().union(*groups), groups, passes)
    for part, group in zip(parts, groups, strict=True):
        if group <= kept and 0 < most_singles < len(kept):
            kept = _needed_repeats(part, kept - group, passes)
    if len(kept) > most_singles:
        return kept
    return prune([item for part in parts for item in reversed(part) if item in kept], passes)


def _needed_repeats(part: Sequence[T], others: frozenset[T], passes: Ask[T]) -> frozenset[T]:
    """A fault at one place of repeated blocks is often in all of them, which two questions show."""

    def is_in_every_block(members: Sequence[T]) -> bool:
        return not any(passes(others.union(members) - {member}) for member in members[-2:])

    if len(part) > 2 and not is_in_every_block(part):
        prefix = passing_prefix(part, lambda chosen: passes(others | chosen), first=len(part))
        part = part[: len(prefix or part)]
        # The member that tipped the prefix is often enough alone.
        if passes(alone := others | {part[-1]}):
            return alone
        if not is_in_every_block(part):
            rest = [frozenset([member]) for member in reversed(part[:-1])]
            return drop_groups(others.union(part), rest, passes)
    return others.union(part)


class _Unanswered(Exception, Generic[T]):
    def __init__(self, question: frozenset[T]) -> None:
        self.question = question


def upcoming(
    run: Callable[[Ask[T]], object], answers: Mapping[frozenset[T], Answer], count: int
) -> list[frozenset[T]]:
    """The next questions that a deterministic search may ask, the nearest first.

    It is replayed with guessed answers, so that workers can run ahead while the search itself stays
    serial, and ends as it would have without them.
    """
    questions: dict[frozenset[T], None] = {}
    guesses: deque[dict[frozenset[T], Answer]] = deque([{}])
    for _ in range(4 * count):
        if not guesses or len(questions) == count:
            break
        known = {**answers, **(guess := guesses.popleft())}

        def oracle(question: frozenset[T], known: dict[frozenset[T], Answer] = known) -> Answer:
            if question not in known:
                raise _Unanswered(question)
            return known[question]

        try:
            run(oracle)
        except _Unanswered as stop:
            questions[stop.question] = None
            guesses += [guess | {stop.question: Answer.FAIL}, guess | {stop.question: Answer.PASS}]
    return list(questions)
