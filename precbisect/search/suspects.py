"""Moves for a fault that no finding names: the nodes that a trace makes suspect."""

from collections.abc import Sequence
from dataclasses import replace

from precbisect.common.notes import Event, note
from precbisect.diagnose.diagnosis import diagnose_needed
from precbisect.diagnose.measures import NOTABLE_ERROR, severity
from precbisect.diagnose.stats import look_closer, revisit
from precbisect.diagnose.table import jumps, telling_errors
from precbisect.graph.schemas import Kind
from precbisect.precision.shaping import index_arithmetic
from precbisect.search import policy
from precbisect.search.builder_faults import inspect_engine
from precbisect.search.costs import grouping_by_place, pin_costs
from precbisect.search.oracles import Moves, Names, Oracles, pinning
from precbisect.search.ranking import rank, suspicion
from precbisect.search.spread import pin_spread
from precbisect.search.state import State
from precbisect.trials.oracle import Oracle, Trial


def pin_emulated_suspects(
    state: State, oracles: Oracles, missed: Trial, excluded: Names = frozenset()
) -> State:
    """Trials are cheap, so each move is one node. The suspects come from a trace under the present pins."""
    oracle, state = oracles.judge, state.with_built_stats(oracles.judge)
    stats, accumulated = state.built_stats, dict[str, float | None]()
    if stats.peak:
        stats, table = revisit(stats, oracle.problem.feed(oracle.active[0]), state.typing)
        accumulated = telling_errors(stats, table)
    error_jumps = {**state.evidence.error_jumps, **jumps(stats.model, accumulated, NOTABLE_ERROR)}
    state = replace(state.with_stats(stats), evidence=replace(state.evidence, error_jumps=error_jumps))
    ranked = rank(
        stats.model, suspicion(stats, state.evidence, accumulated), state.unpinned - excluded
    ).ranked
    state, goal = _check_reachable(state, oracle, ranked)
    if goal is None:
        return state
    singles, group = (
        [Names([name]) for name in ranked],
        grouping_by_place(stats.model, pin_costs(stats), ranked),
    )
    moves = Moves("bisect", singles, first=4, group=group, goal=goal)
    is_mild = missed.verdict is not None and 0 < missed.verdict.error < policy.SPREAD_ERROR
    if not (is_mild and len(ranked) > 2 * policy.FEW_NODES):
        return _pin_needed(state, oracle, oracles.find_needed(moves, state.assignment))
    # Chance alone moves such an error by a factor of two, so only a wide margin shows a few nodes at fault.
    few = replace(moves, ranked=singles[: policy.FEW_NODES], goal=policy.SPREAD_MARGIN)
    needed = oracles.find_needed(few, state.assignment)
    return _pin_needed(state, oracle, needed) if needed else pin_spread(state, oracles, Names(ranked))


def pin_engine_suspects(state: State, oracles: Oracles, missed: Trial) -> State:
    """Trials are builds, so each move is one place in every block. The suspects come from the engine."""
    oracle = oracles.judge
    if missed.failure and oracle.measured(state.all_pinned) is None:
        return state
    state = state.with_built_stats(oracle)
    if missed.verdict:
        state, _ = inspect_engine(state, oracles, state.assignment)
    stats, model, names = state.built_stats, state.built_stats.model, state.unpinned
    if oracle.environment.route == "constraints":
        # The builder may also lower a plugin, an op that ONNX keeps in FP32, or a table of indices.
        fixed = (node for node in model.nodes.values() if node.kind is Kind.FIXED and not node.subgraphs)
        others = index_arithmetic(model).union(n.id for n in fixed if not model.floats.isdisjoint(n.outputs))
        names |= others - state.assignment.pins - state.assignment.forced_low
    suspects = rank(model, suspicion(stats, state.evidence, {}), names & state.stats.model.nodes.keys())
    state, goal = _check_reachable(state, oracle, suspects.ranked)
    if goal is None:
        return state
    group = grouping_by_place(model, pin_costs(stats), suspects.ranked)
    parts = sorted(group(Names(suspects.ranked)), key=lambda part: suspects.ranked.index(part[0]))
    moves = Moves("bisect", [*filter(None, [suspects.leading]), *map(Names, parts)], group=group, goal=goal)
    # The cure may share a part with a node that cannot be built.
    singles = replace(moves, ranked=[Names([name]) for name in suspects.ranked])
    needed = oracles.find_needed(moves, state.assignment) or oracles.find_needed(singles, state.assignment)
    return _pin_needed(state, oracle, needed)


def _check_reachable(state: State, oracle: Oracle, names: Sequence[str]) -> tuple[State, float | None]:
    """The share of the allowance to aim at, or None if pinning all of these is no use."""
    best = oracle.trial(pinning(state.assignment, Names(names)), "everything pinned")
    if best.verdict and not best.met:
        obstacle = note(Event.FP32_MISSES, reachable=best.verdict.worth_offering)
        if forced := [node.id for node in state.stats.model.in_order(state.assignment.forced_low)]:
            obstacle = note(Event.FORCED_NODES_MISS, nodes=forced, **obstacle.facts)
        return replace(state, obstacles=(obstacle,)), None
    if best.limit:
        return state, None
    return state, policy.MARGIN if best.ratio <= policy.MARGIN / 2 or best.failure else 1.0


def _pin_needed(state: State, oracle: Oracle, needed: Names | None) -> State:
    if not needed:
        return state
    stats = state.built_stats
    if stats.peak:
        # A fault may show on only one sample.
        quiet = {name for name in needed if severity(stats.local[name].in_range) <= NOTABLE_ERROR}
        stats = look_closer(
            stats, map(oracle.problem.feed, oracle.active[: policy.MOST_INSPECTED_SAMPLES]), quiet
        )
    pinned = state.assignment.pins & stats.model.pinnable
    known = {name: finding for name, finding in state.candidate.findings.items() if name in pinned}
    return state.with_stats(stats).pinning(diagnose_needed(stats, needed, known, state.evidence))
