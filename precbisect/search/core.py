"""Bisection over anything hashable, with any oracle.

Error is not monotone in the pinned set, so nothing is inferred from a subset or a superset: every set
that is returned is one that the oracle accepted.
"""

from collections import deque
from collections.abc import Callable, Hashable, Mapping, Sequence
from enum import Enum, auto
from typing import Generic, TypeVar

T = TypeVar("T", bound=Hashable)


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


class _Unanswered(Exception, Generic[T]):
    def __init__(self, question: frozenset[T]) -> None:
        self.question = question


def upcoming(
    search: Callable[[Ask[T]], object], answers: Mapping[frozenset[T], Answer], count: int
) -> list[frozenset[T]]:
    """The next questions that a deterministic `search` may ask, the nearest first.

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
            search(oracle)
        except _Unanswered as stop:
            questions[stop.question] = None
            guesses += [guess | {stop.question: Answer.FAIL}, guess | {stop.question: Answer.PASS}]
    return list(questions)
