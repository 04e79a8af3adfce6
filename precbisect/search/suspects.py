"""Moves for a fault that no finding names: the nodes that a trace makes suspect."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace

from precbisect.common.notes import Event, Note, note
from precbisect.cures.base import Cure
from precbisect.cures.pin import Pin
from precbisect.diagnose.diagnosis import Evidence, diagnose_needed
from precbisect.diagnose.findings import Fault, Finding
from precbisect.diagnose.measures import NOTABLE_ERROR, severity
from precbisect.diagnose.stats import TensorStats, look_closer, revisit
from precbisect.diagnose.suspicion import rank, suspicion
from precbisect.diagnose.table import jumps, telling_errors
from precbisect.graph.schemas import Kind
from precbisect.precision.shaping import index_arithmetic
from precbisect.search import policy
from precbisect.search.attempt import Attempt
from precbisect.search.builder_faults import inspect_engine
from precbisect.search.moves import Move, Moves, Names
from precbisect.search.spread import pin_spread
from precbisect.search.state import Update


def pin_emulated_suspects(at: Attempt, excluded: Names = frozenset()) -> Iterator[Update]:
    """Trials are cheap, so each move is one node. The suspects come from a trace under the present pins."""
    stats, evidence, accumulated = at.stats, at.state.evidence, dict[str, float | None]()
    if stats.peak:
        typing = at.assignment.typing(at.state.stats.model)
        worst = at.judge.problem.feeds_to_trace(at.judge.active[0], stats.interpreter, at.assignment)[0]
        stats, table = revisit(stats, worst, typing)
        accumulated = telling_errors(stats, table)
    error_jumps = {**evidence.error_jumps, **jumps(stats.model, accumulated, NOTABLE_ERROR)}
    yield from (stats, evidence := replace(evidence, error_jumps=error_jumps))
    names = rank(stats.model, suspicion(stats, evidence, accumulated), at.unpinned - excluded).ranked
    goal, obstacles = _reachable_goal(at, names)
    yield from obstacles
    if goal is None:
        return
    moves = Moves("bisect", [_suspecting([name]) for name in names], 4, at.by_place(names), goal)
    is_mild = at.trial.verdict is not None and 0 < at.trial.verdict.error < policy.SPREAD_ERROR
    if may_be_spread := is_mild and len(names) > 2 * policy.FEW_NODES:
        # Chance alone moves such an error twofold, so only a wide margin shows a few nodes at fault.
        moves = replace(moves, moves=moves.moves[: policy.FEW_NODES], goal=policy.SPREAD_MARGIN)
    if needed := at.needed(moves):
        yield from _with_findings(at, needed, stats, evidence)
    elif may_be_spread:
        yield from pin_spread(at, Names(names))


def pin_engine_suspects(at: Attempt) -> Iterator[Update]:
    """Trials are builds, so each move is one place in every block. The suspects come from the engine."""
    if at.trial.failure and at.judge.measured(at.all_pinned) is None:
        return
    model, evidence, names = at.stats.model, at.state.evidence, at.unpinned
    if at.trial.verdict:
        evidence, _, notes = inspect_engine(at, at.assignment)
        yield evidence
        yield from notes
    if at.judge.environment.route == "constraints":
        # The builder may also lower a plugin, an op that ONNX keeps in FP32, or a table of indices.
        fixed = (node for node in model.nodes.values() if node.kind is Kind.FIXED and not node.subgraphs)
        others = index_arithmetic(model).union(n.id for n in fixed if not model.floats.isdisjoint(n.outputs))
        names |= others - at.assignment.pins - at.assignment.forced_low
    suspects = rank(model, suspicion(at.stats, evidence, {}), names & at.state.stats.model.nodes.keys())
    goal, obstacles = _reachable_goal(at, suspects.ranked)
    yield from obstacles
    if goal is None:
        return
    group = at.by_place(suspects.ranked)
    places = sorted(group(Names(suspects.ranked)), key=lambda place: suspects.ranked.index(place[0]))
    moves = Moves("bisect", list(map(_suspecting, filter(None, [suspects.leading, *places]))), 1, group, goal)
    # The cure may share its place with a node that cannot be built.
    singles = replace(moves, moves=[_suspecting([name]) for name in suspects.ranked])
    if needed := at.needed(moves) or at.needed(singles):
        yield from _with_findings(at, needed, at.stats, evidence)


def _suspecting(names: Iterable[str]) -> Move:
    return Move({name: Pin(Finding(name, Fault.UNEXPLAINED)) for name in names})


def _reachable_goal(at: Attempt, names: Sequence[str]) -> tuple[float | None, list[Note]]:
    """The share of the allowance to aim at. If pinning all of these is no use, None and the reason."""
    best = at.trial_with(_suspecting(names).cures.values(), "everything pinned")
    if best.verdict and not best.met:
        reachable = best.verdict.worth_offering
        if forced := [node.id for node in at.state.stats.model.in_order(at.assignment.forced_low)]:
            return None, [note(Event.FORCED_NODES_MISS, nodes=forced, reachable=reachable)]
        return None, [note(Event.FP32_MISSES, reachable=reachable)]
    has_room = best.ratio <= policy.MARGIN / 2 or best.failure
    return None if best.limit else policy.MARGIN if has_room else 1.0, []


def _with_findings(at: Attempt, pins: list[Cure], stats: TensorStats, evidence: Evidence) -> Iterator[Update]:
    needed = Names(pin.finding.node for pin in pins)
    if stats.peak:
        # A fault may show on only one sample.
        quiet = {name for name in needed if severity(stats.local[name].in_range) <= NOTABLE_ERROR}
        samples = map(at.judge.problem.feed, at.judge.active[: policy.MOST_INSPECTED_SAMPLES])
        yield (stats := look_closer(stats, samples, quiet))
    pinned = at.assignment.pins & stats.model.pinnable
    known = {name: finding for name, finding in at.state.candidate.findings.items() if name in pinned}
    yield from map(Pin, diagnose_needed(stats, needed, known, evidence).values())
