"""Moves for a model that magnifies ordinary rounding from all its nodes.

Errors then differ between similar sets of pins mostly by chance, so dropping single nodes would fit the
samples' noise. Large groups are ranked by the error that each makes for the latency that it saves. The plan
is the cheapest point on that curve from which every costlier one passes too.
"""

from collections import defaultdict
from dataclasses import replace
from itertools import accumulate, pairwise

from precbisect.diagnose.diagnosis import diagnose_spread
from precbisect.diagnose.findings import Finding
from precbisect.diagnose.measures import severity
from precbisect.graph.model import Model
from precbisect.graph.ops import Trait
from precbisect.search import policy
from precbisect.search.costs import added_latency, costly_nodes, total_cost
from precbisect.search.oracles import Moves, Names, Oracles, pinning
from precbisect.search.state import State, Tradeoff
from precbisect.trials.oracle import Trial

# The model is cut into so many slices by depth, each with its products, its attention and its other nodes.
_SLICES = 12
# Where the curve is measured, as shares of the latency that pinning everything adds.
_POINTS = (0.01, 0.03, 0.06, 0.12, 0.2, 0.3, 0.4, 0.5, 0.6, 0.7, 0.85)


def pin_spread(state: State, oracles: Oracles, names: Names) -> State:
    """On the emulator. Pinning all these names has passed."""
    oracle, stats, base = oracles.judge, state.built_stats, state.assignment
    costs, gains, found = added_latency(stats), dict[Names, float](), dict[str, Finding]()
    for group in _groups(stats.model, names):
        if not oracle.budget.allows_trial():
            return state
        alone = oracle.check(pinning(base, names - group), oracle.active[:1], "one group in FP16")
        # Independent errors add up as squares.
        gains[group] = severity(alone.error if oracle.problem.target.is_coarse else alone.ratio) ** 2
        found |= diagnose_spread(stats.model, group, alone.error)
    ranked = sorted(gains, key=lambda group: -gains[group] / total_cost(costs, group))
    whole_cost = total_cost(costs, names)
    shares = list(accumulate(total_cost(costs, group) / whole_cost for group in ranked))
    lengths = sorted({0, *(sum(share <= point for share in shares) for point in _POINTS), len(ranked)})
    curve = []
    for pins in (Names().union(*ranked[:length]) for length in lengths):
        if (verdict := oracle.trial(pinning(base, pins), "curve", whole=True).verdict) is None:
            return state
        curve.append(Tradeoff(pinning(base, pins), {name: found[name] for name in sorted(pins)}, verdict))
    goal = policy.SPREAD_MARGIN if curve[-1].verdict.ratio <= policy.SPREAD_MARGIN / 2 else 1.0
    last_miss = max((at for at, point in enumerate(curve[:-1]) if point.verdict.ratio > goal), default=0)
    pins, between = Names(curve[last_miss].findings), ranked[lengths[last_miss] : lengths[last_miss + 1]]
    moves = Moves("curve", between, first=len(between), goal=goal)
    pins |= oracles.find_needed(moves, pinning(base, pins)) or Names(curve[last_miss + 1].findings)
    return replace(state, curve=tuple(curve)).pinning({name: found[name] for name in sorted(pins)})


def pin_next_curve_points(state: State, oracles: Oracles, missed: Trial) -> State:
    """On the engine, whose kernels may round more than the emulator does."""
    points = [Names(point.findings) - state.assignment.pins for point in state.curve]
    moves = Moves("curve", [after - before for before, after in pairwise(points) if after - before])
    needed = (
        None
        if oracles.exceeds_rounding_error(missed) or missed.failure
        else oracles.find_needed(moves, state.assignment)
    )
    return state.pinning({name: state.curve[-1].findings[name] for name in sorted(needed or ())})


def _groups(model: Model, names: Names) -> list[Names]:
    costly, groups = costly_nodes(model), defaultdict[tuple[int, bool, bool], set[str]](set)
    for at, node in enumerate(model.in_order(names)):
        groups[at * _SLICES // len(names), node.has(Trait.PRODUCT), node.id in costly].add(node.id)
    return list(map(Names, groups.values()))
