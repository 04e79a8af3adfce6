"""The order in which groups leave INT8: the most error for the least time, with conversions counted."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

from precbisect.cures.base import Cure
from precbisect.cures.lift import Lift
from precbisect.diagnose.findings import Fault
from precbisect.precision.conversions import Handover
from precbisect.search.moves import Move

# Two runs side by side share a border, so longer ones still form.
_LONGEST_RUN = 16
# A group with less than this share of the squared error of its run's worst is not to blame.
_BLAMED_SHARE = 0.25


class _Run(NamedTuple):
    places: list[int]
    gain: float
    cost: float

    @property
    def priority(self) -> tuple[bool, float]:
        return self.cost > 0, -self.gain / self.cost if self.cost > 0 else self.cost


def in_runs(lifts: Sequence[Move], handovers: Sequence[Handover]) -> list[Move]:
    """`lifts` has one move for each group, in the model's order. Each result lifts some that are neighbours.

    Its cost is what it adds after those before it. Whatever then saves no time in INT8 goes with it.
    """
    in_int8, taken = set(range(len(lifts))), list[_Run]()
    around = defaultdict[int | None, list[Handover]](list)
    for each in handovers:
        for place in each.readers | {each.maker}:
            around[place].append(each)

    def runs() -> Iterator[_Run]:
        places = sorted(in_int8)
        for start in range(len(places)):
            left, gain, cost = set(places), 0.0, 0.0
            for end, place in enumerate(places[start : start + _LONGEST_RUN], start + 1):
                cost += lifts[place].cost - sum(each.cost(left) for each in around[place])
                left.remove(place)
                cost += sum(each.cost(left) for each in around[place])
                gain += lifts[place].gain
                yield _Run(places[start:end], gain, cost)
                if not around[place]:
                    break

    while in_int8:
        run = min(runs(), key=lambda each: each.priority)
        in_int8.difference_update(run.places)
        if run.cost <= 0 and taken:
            last = taken.pop()
            run = _Run(last.places + run.places, last.gain + run.gain, last.cost + run.cost)
        taken.append(run)
    return [Move(dict(_cures([lifts[at] for at in r.places])), r.gain, max(r.cost, 1)) for r in taken]


def _cures(lifts: Sequence[Move]) -> Iterator[tuple[str, Cure]]:
    least = _BLAMED_SHARE * max(lift.gain for lift in lifts)
    for lift in lifts:
        for name, cure in lift.cures.items():
            blameless = replace(cure.finding, fault=Fault.CONVERSIONS, numbers={})
            yield name, cure if lift.gain >= least else Lift(blameless)
