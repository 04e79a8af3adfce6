"""Moves for a model that magnifies ordinary rounding from all its nodes.

Errors then differ between similar sets of pins mostly by chance, so dropping single nodes would fit the
samples' noise. Large groups are ranked by the error that each makes for the latency that it saves. The plan
is the cheapest point on that curve from which every costlier one passes too.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import accumulate, pairwise

from precbisect.cures.base import Cure
from precbisect.diagnose.costs import added_latency, costly_nodes, total_cost
from precbisect.diagnose.diagnosis import diagnose_spread
from precbisect.diagnose.measures import severity
from precbisect.graph.model import Model
from precbisect.graph.ops import Trait
from precbisect.search import policy
from precbisect.search.attempt import Attempt
from precbisect.search.moves import Move, Moves, Names, cures_of, ranked
from precbisect.search.state import Tradeoff, Update

# The model is cut into so many slices by depth, each with its products, its attention and its other nodes.
_SLICES = 12
# Where the curve is measured, as shares of the latency that all the moves add.
_POINTS = (0.01, 0.03, 0.06, 0.12, 0.2, 0.3, 0.4, 0.5, 0.6, 0.7, 0.85)


def pin_spread(at: Attempt, names: Names) -> Iterator[Update]:
    """On the emulator. Pinning all these names has passed."""
    oracle, model, costs, moves = at.judge, at.stats.model, added_latency(at.stats), []
    for group in _groups(model, names):
        if not oracle.budget.allows_trial():
            return
        others = replace(at.assignment, pins=at.assignment.pins | (names - group))
        alone = oracle.check(others, oracle.active[:1], "one group in FP16")
        # Independent errors add up as squares.
        gain = severity(alone.error if oracle.problem.target.is_coarse else alone.ratio) ** 2
        moves.append(
            Move.pinning(group, diagnose_spread(model, group, alone.error), gain, total_cost(costs, group))
        )
    yield from along_curve(at, ranked(moves), policy.SPREAD_MARGIN)


def along_curve(at: Attempt, moves: Sequence[Move], margin: float) -> Iterator[Update]:
    """The curve that these moves make in this order, and the cures that pass with this margin."""
    spent, curve = list(accumulate(move.cost for move in moves)), list[Tradeoff]()
    lengths = sorted(
        {0, *(sum(each / spent[-1] <= point for each in spent) for point in _POINTS), len(moves)}
    )
    while len(curve) < len(lengths):
        cures = cures_of(moves[: lengths[len(curve)]])
        if (trial := at.trial_with(cures, "curve", whole=True)).verdict is None:
            return
        curve.append(Tradeoff(trial.assignment, tuple(cures), trial.verdict))
        if trial.ratio <= margin / 4 and len(curve) > 1:
            # Chance does not undo so wide a pass, so of the costlier points only the last is of interest.
            del lengths[len(curve) : -1]
    yield curve
    goal = margin if curve[-1].verdict.ratio <= margin / 2 else 1.0
    if misses := [place for place, point in enumerate(curve[:-1]) if not point.verdict.has_margin(goal)]:
        last, between = curve[misses[-1]], moves[lengths[misses[-1]] : lengths[misses[-1] + 1]]
        needed = at.oracles.find_needed(Moves("curve", between, len(between), goal=goal), last.assignment)
        yield from (*last.cures, *(needed or cures_of(between)))


def take_next_curve_points(at: Attempt, goal: float = 1.0) -> list[Cure]:
    """On the engine, whose kernels may round more than the emulator does."""
    if at.trial.failure or at.oracles.exceeds_rounding_error(at.trial):
        return []
    taken = at.assignment.pins.union(at.state.candidate.lifted)
    points = [
        {cure.finding.node: cure for cure in point.cures if cure.finding.node not in taken}
        for point in at.state.curve
    ]
    steps = ({n: cure for n, cure in after.items() if n not in before} for before, after in pairwise(points))
    return at.needed(Moves("curve", list(map(Move, filter(None, steps))), goal=goal))


def _groups(model: Model, names: Names) -> list[Names]:
    costly, groups = costly_nodes(model), defaultdict[tuple[int, bool, bool], set[str]](set)
    for at, node in enumerate(model.in_order(names)):
        groups[at * _SLICES // len(names), node.has(Trait.PRODUCT), node.id in costly].add(node.id)
    return list(map(Names, groups.values()))
