"""Adding pins to a candidate until it passes, then dropping those that it does not need."""

import contextlib
from collections.abc import Callable, Mapping
from dataclasses import replace

from precbisect.common.notes import Event, note
from precbisect.diagnose.diagnosis import diagnose_needed, diagnose_spread
from precbisect.diagnose.measures import NOTABLE_ERROR, severity
from precbisect.diagnose.stats import look_closer, revisit
from precbisect.diagnose.table import jumps, telling_errors
from precbisect.graph.model import Model
from precbisect.graph.schemas import Kind
from precbisect.precision.assignment import Assignment
from precbisect.precision.shaping import index_arithmetic
from precbisect.precision.typing_rules import as_authored
from precbisect.search import core, parts, policy, spread
from precbisect.search.asking import Names, Oracles
from precbisect.search.core import Ask
from precbisect.search.costs import by_cost, pin_costs, total_cost
from precbisect.search.inspect import inspect_engine
from precbisect.search.ranking import Suspects, rank, suspicion
from precbisect.search.state import State
from precbisect.trials.budget import BudgetExceeded
from precbisect.trials.oracle import Trial

Narrow = Callable[[Model, Suspects, Mapping[str, float], Ask[str]], Names | None]


def by_nodes(state: State, oracles: Oracles, missed: Trial, spared: Names = frozenset()) -> State:
    """For an oracle whose trials are cheap. The suspects come from a trace under the present pins."""
    oracle, state = oracles.asked, state.with_stats(oracles.asked)
    view = state.view
    accumulated: dict[str, float | None] = {}
    if view.peak:
        view, table = revisit(
            view, oracle.problem.feed(oracle.active[0]), state.assignment.typing(state.stats.model)
        )
        accumulated = telling_errors(view, table)
    leaps = {**state.evidence.leaps, **jumps(view.model, accumulated, NOTABLE_ERROR)}
    state = replace(state.seeing(view), evidence=replace(state.evidence, leaps=leaps))
    suspects = rank(view.model, suspicion(view, state.evidence, accumulated), eligible(state) - spared)
    return _bisect(state, oracles, suspects, _narrow_nodes)


def by_parts(state: State, oracles: Oracles, missed: Trial) -> State:
    """For an oracle whose trials are builds. The suspects come from a trace of its engine."""
    if missed.failure and oracles.asked.measured(state.all_pinned) is None:
        return state
    state = state.with_stats(oracles.asked)
    if missed.verdict:
        state, _ = inspect_engine(state, oracles, state.assignment)
    model, names = state.view.model, eligible(state)
    if oracles.asked.environment.route == "constraints":
        # The builder may also lower a plugin, an op that ONNX keeps in FP32, or a table of indices.
        names |= index_arithmetic(model) - state.assignment.pins - state.assignment.forced_low
        fixed = (node for node in model.nodes.values() if node.kind is Kind.FIXED and not node.subgraphs)
        names |= {
            node.id for node in fixed if not model.floats.isdisjoint(node.outputs)
        } - state.assignment.pins
    suspects = rank(model, suspicion(state.view, state.evidence, {}), names & state.stats.model.nodes.keys())
    return _bisect(state, oracles, suspects, _narrow_parts)


def eligible(state: State) -> Names:
    """The authored nodes that are still there to be pinned."""
    model, assignment = state.stats.model, state.assignment
    return (
        (state.view.model.pinnable & model.pinnable)
        - assignment.pins
        - assignment.forced_low
        - as_authored(model, assignment.typing_rules)
    )


def _bisect(state: State, oracles: Oracles, suspects: Suspects, narrow: Narrow) -> State:
    oracle, view, base = oracles.asked, state.view, state.assignment

    def pinning(extra: Names) -> Assignment:
        return replace(base, pins=base.pins | extra)

    needed, costs = None, pin_costs(view)
    with contextlib.suppress(BudgetExceeded):
        best = oracle.trial(pinning(Names(suspects.ranked)), "everything pinned")
        if best.verdict and not best.met:
            obstacle = note(Event.FP32_MISSES, reachable=best.verdict.worth_offering)
            if forced := [node.id for node in state.stats.model.in_order(base.forced_low)]:
                obstacle = note(Event.FORCED_NODES_MISS, nodes=forced, **obstacle.facts)
            return replace(state, obstacles=(obstacle,))
        goal = policy.MARGIN if best.ratio <= policy.MARGIN / 2 or best.failure else 1.0
        if not oracle.runner.builds and (thin := spread.whole_parts(view, oracles, suspects, pinning, goal)):
            return state.pinning(diagnose_spread(view, thin))
        needed = oracles.run(lambda ask: narrow(view.model, suspects, costs, ask), pinning, "bisect", goal)
    if needed is None:
        return state
    if view.peak:
        # A fault may show on only one sample.
        quiet = {name for name in needed if severity(view.local[name].in_range) <= NOTABLE_ERROR}
        view = look_closer(view, map(oracle.problem.feed, oracle.active[: policy.CLOSER_LOOKS]), quiet)
    known = {
        name: f for name, f in state.candidate.findings.items() if name in base.pins & view.model.pinnable
    }
    return state.seeing(view).pinning(diagnose_needed(view, needed, known, state.evidence))


def _narrow_nodes(
    model: Model, suspects: Suspects, costs: Mapping[str, float], ask: Ask[str]
) -> Names | None:
    kept = core.passing_prefix(suspects.ranked, ask, first=4)
    if kept is None:
        return None
    kept = core.drop_groups(kept, by_cost(model, kept, costs), ask)
    least_suspect_first = [name for name in reversed(suspects.ranked) if name in kept]
    costliest_first = sorted(least_suspect_first, key=costs.__getitem__, reverse=True)
    most = policy.MOST_SINGLE_TRIALS
    if len(kept) > most:
        floor = policy.COSTLY_SHARE * total_cost(costs, kept)
        kept = core.drop_groups(kept, [Names([n]) for n in costliest_first[:most] if costs[n] >= floor], ask)
    return kept if len(kept) > most else core.prune([n for n in costliest_first if n in kept], ask)


def _narrow_parts(
    model: Model, suspects: Suspects, costs: Mapping[str, float], ask: Ask[str]
) -> Names | None:
    place = {name: at for at, name in enumerate(suspects.ranked)}.__getitem__
    groups = sorted(by_cost(model, suspects.ranked, costs), key=lambda group: min(map(place, group)))
    kept = parts.passing_parts([suspects.leading, *groups] if suspects.leading else groups, ask)
    if kept is None:
        # The cure may share a part with a node that cannot be built.
        kept = parts.passing_parts([Names([name]) for name in suspects.ranked], ask)
    return kept and parts.trim([sorted(group, key=place) for group in by_cost(model, kept, costs)], ask)
