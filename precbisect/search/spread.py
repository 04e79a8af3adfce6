"""When no few nodes are at fault, and the model magnifies ordinary rounding from all of them.

Errors then differ between sets of pins mostly by chance. Bisecting down to single nodes would take hundreds
of trials, and fit the samples' noise. So whole parts are pinned, the cheap ones first, with room to spare.
"""

from collections.abc import Callable
from itertools import permutations

from precbisect.diagnose.stats import TensorStats
from precbisect.precision.assignment import Assignment
from precbisect.search import core, policy
from precbisect.search.asking import Names, Oracles
from precbisect.search.core import Ask
from precbisect.search.costs import by_cost, costly_nodes, pin_costs, total_cost
from precbisect.search.ranking import Suspects


def whole_parts(
    view: TensorStats,
    oracles: Oracles,
    suspects: Suspects,
    pinning: Callable[[Names], Assignment],
    goal: float,
) -> Names | None:
    """The pins, or None if a few nodes are at fault after all.

    Its first questions are those of a bisection for this `goal`, so they cost that one nothing.
    """
    oracle, likeliest = oracles.asked, suspects.ranked[: policy.FEW_NODES]
    before = oracle.trial(pinning(Names()), "bisect").verdict
    if len(suspects.ranked) < 2 * len(likeliest) or not (before and 0 < before.error < policy.SPREAD_ERROR):
        return None

    def few_matter() -> bool:
        ratios = {trial.assignment.pins: trial.ratio for trial in oracle.judged(like=pinning(Names()))}
        return any(
            ratios[less] > policy.LEAP * max(ratios[more], 1)
            for less, more in permutations(ratios, 2)
            if less < more and len(more - less) <= policy.FEW_NODES
        )

    if (
        oracles.run(lambda ask: core.passing_prefix(likeliest, ask, first=4), pinning, "bisect", goal)
        or few_matter()
    ):
        return None
    is_roomy = oracle.verdict(pinning(Names(suspects.ranked))).ratio <= policy.SPREAD_MARGIN / 2
    parts, aim = _cheap_and_suspect_first(view, suspects), policy.SPREAD_MARGIN if is_roomy else goal
    needed = oracles.run(lambda ask: _narrow(view, parts, ask), pinning, "bisect", aim)
    return None if few_matter() else needed


def _cheap_and_suspect_first(view: TensorStats, suspects: Suspects) -> list[Names]:
    place, costly = {name: at for at, name in enumerate(suspects.ranked)}, costly_nodes(view.model)
    return sorted(
        by_cost(view.model, suspects.ranked, pin_costs(view)),
        key=lambda part: (not part.isdisjoint(costly), sum(map(place.__getitem__, part)) / len(part)),
    )


def _narrow(view: TensorStats, parts: list[Names], ask: Ask[str]) -> Names | None:
    prefix = core.passing_prefix(parts, lambda chosen: ask(Names().union(*chosen)), first=len(parts))
    if prefix is None:
        return None
    kept, costs, costly = Names().union(*prefix), pin_costs(view), costly_nodes(view.model)
    floor = policy.COSTLY_SHARE * total_cost(costs, kept)
    spare = [part for part in parts if part <= kept and part & costly and total_cost(costs, part) >= floor]
    return core.drop_groups(kept, sorted(spare, key=lambda part: -total_cost(costs, part)), ask)
