"""What a fault gives the search. Faults differ in their moves, and not in how these are searched."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass

from precbisect.cures.base import Cure
from precbisect.cures.pin import Pin
from precbisect.diagnose.diagnosis import Findings

Names = frozenset[str]


@dataclass(frozen=True)
class Move:
    """One change to an assignment. Each of its cures holds the finding behind it."""

    # By the name of the node or tensor that each acts on.
    cures: Mapping[str, Cure]
    # Estimates of the squared error that it removes and of the latency that it adds, in any units.
    gain: float = 0.0
    cost: float = 1.0

    @classmethod
    def pinning(cls, names: Iterable[str], found: Findings, gain: float = 0.0, cost: float = 1.0) -> "Move":
        return cls({name: Pin(found[name]) for name in sorted(names)}, gain, cost)


@dataclass(frozen=True)
class Moves:
    # What the log calls their trials.
    purpose: str
    # Those with no estimates are tried in this order.
    moves: Sequence[Move]
    # As in `core.search`.
    first: int = 1
    group: Callable[[Names], Sequence[Sequence[str]]] | None = None
    # The share of the allowance that counts as a pass.
    goal: float = 1.0


def ranked(moves: Iterable[Move]) -> list[Move]:
    """The most error removed for the least latency first."""
    return sorted(moves, key=lambda move: -move.gain / move.cost)


def cures_of(moves: Iterable[Move]) -> list[Cure]:
    cures = {name: cure for move in moves for name, cure in move.cures.items()}
    return [cures[name] for name in sorted(cures)]
