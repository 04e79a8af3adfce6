"""Pins that the trace and the graph identify, with no bisection over nodes."""

from dataclasses import replace

from precbisect.common.signature import Array
from precbisect.diagnose.diagnosis import diagnose_offsets, diagnose_ranges, diagnose_split_norms
from precbisect.diagnose.facts import diagnose_facts
from precbisect.diagnose.findings import Fault, Link
from precbisect.diagnose.precautions import diagnose_masks, diagnose_unreached
from precbisect.graph.patterns.norm import split_norms
from precbisect.precision.typing_rules import as_authored
from precbisect.search import policy
from precbisect.search.oracles import Moves, Names, Oracles
from precbisect.search.state import State
from precbisect.trials.oracle import Trial

# The precautions that go when the user turns off this kind of edge sample.
_EDGE_KINDS = {Fault.GUARD: "zeros", Fault.EXPONENTIAL: "amplitudes", Fault.PHASE: "positions"}


def pin_ranges(state: State, oracles: Oracles, missed: Trial) -> State:
    """These pins are never dropped: the trace measured their harm, or they are headroom."""
    known = state.candidate.findings.keys() | as_authored(state.stats.model, state.assignment.typing_rules)
    return state.pinning({n: f for n, f in diagnose_ranges(state.stats).items() if n not in known})


def pin_offsets(state: State, oracles: Oracles, missed: Trial) -> State:
    """A large offset in an output hides this error from the ranking, so bisection would come to it last."""
    found = diagnose_offsets(state.stats) if state.stats.peak else {}
    pinned = state.pinning({name: f for name, f in found.items() if name not in state.candidate.findings})
    if pinned.assignment == state.assignment:
        return state
    before = oracles.judge.trial(state.assignment, "offsets", whole=True)
    return (
        pinned
        if oracles.judge.trial(pinned.assignment, "offsets", whole=True).ratio < before.ratio
        else state
    )


def pin_precautions(state: State, emulator: Oracles) -> State:
    """Pin against the faults that the samples do not show, where no rewrite has seen to them."""
    stats, problem = state.stats, emulator.judge.problem
    covered = state.assignment.pins.union(
        as_authored(stats.model, state.assignment.typing_rules),
        *(each.fallback for each in state.candidate.rewrites),
    )
    outputs = problem.references[: min(len(problem.given), policy.MOST_INSPECTED_SAMPLES)]
    scores = [name for name in outputs[0] if all(_are_scores(each[name]) for each in outputs)]
    risks = diagnose_facts(stats, problem.state, scores)
    facts = {name: f for name, f in risks.items() if _EDGE_KINDS.get(f.fault) in (None, *problem.edge_kinds)}
    found = {**facts, **diagnose_masks(stats), **diagnose_unreached(stats)}
    # What the samples show at an output may be the reason for a pin that bisection could not explain.
    shown = {name for name, f in facts.items() if f.fault in (Fault.SATURATED, Fault.BIAS)}
    unclear = {
        n for n in state.assignment.pins & shown if state.candidate.findings[n].fault is Fault.UNEXPLAINED
    }
    state = state.pinning({n: replace(facts[n], link=Link.SOURCE, source=None) for n in sorted(unclear)})
    with_precautions = state.pinning(
        {name: finding for name, finding in found.items() if name not in covered}
    )
    holds = (
        with_precautions.assignment != state.assignment
        and emulator.judge.trial(with_precautions.assignment, "precautions").met
    )
    return with_precautions if holds else state


def _are_scores(values: Array) -> bool:
    return values.dtype.kind == "f" and bool(((values >= 0) & (values <= 1)).all())


def pin_whole_norms(state: State, oracles: Oracles, missed: Trial) -> State:
    """The emulator needs only the square and the mean in FP32, and only where they overflow.

    TensorRT 8.6 gets ViT at batch 4 wrong unless every norm is pinned whole. Bisection would reach those
    nodes too, but only after many builds.
    """
    model, base = state.stats.model, state.assignment
    left = base.model(model).nodes
    found = diagnose_split_norms(model, state.candidate.findings)
    names = Names(n for n, f in found.items() if n in left and (f.source or n) in left) - base.forced_low
    # Among a few nodes, bisection soon finds the very one.
    if not oracles.judge.environment.on_engine or len(names) <= policy.MOST_SINGLE_BUILDS:
        return state
    partly_pinned = names.intersection(
        name for norm in split_norms(model) if norm.nodes & base.pins for name in norm.nodes
    )
    ranked = [
        move
        for move in ((partly_pinned, names - partly_pinned) if oracles.minimizes_latency else (names,))
        if move
    ]
    needed = oracles.find_needed(Moves("whole norms", ranked, first=len(ranked)), base)
    return state.pinning({name: finding for name, finding in found.items() if name in (needed or ())})
