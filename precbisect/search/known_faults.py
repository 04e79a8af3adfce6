"""Pins that the trace and the graph identify, with no bisection over nodes."""

from collections.abc import Iterator
from dataclasses import replace

from precbisect.common.signature import Array
from precbisect.cures.base import Cure
from precbisect.cures.candidate import Candidate
from precbisect.cures.pin import Pin
from precbisect.diagnose.diagnosis import diagnose_offsets, diagnose_ranges, diagnose_split_norms
from precbisect.diagnose.facts import diagnose_facts
from precbisect.diagnose.findings import Fault, Finding, Link
from precbisect.diagnose.precautions import diagnose_masks, diagnose_unreached
from precbisect.graph.model import Model
from precbisect.graph.patterns.norm import split_norms
from precbisect.precision.kernels import unpinned_in_same_kernel
from precbisect.precision.typing_rules import as_authored
from precbisect.search import policy
from precbisect.search.attempt import Attempt
from precbisect.search.moves import Move, Moves, Names

# The precautions that go when the user turns off this kind of edge sample.
_EDGE_KINDS = {Fault.GUARD: "zeros", Fault.EXPONENTIAL: "amplitudes", Fault.PHASE: "positions"}


def pin_ranges(at: Attempt) -> list[Pin]:
    """These pins are never dropped: the trace measured their harm, or they are headroom."""
    stats = at.state.stats
    known = at.state.candidate.findings.keys() | as_authored(stats.model, at.assignment.typing_rules)
    return [Pin(finding) for name, finding in diagnose_ranges(stats).items() if name not in known]


def pin_offsets(at: Attempt) -> Iterator[Pin]:
    """A large offset in an output hides this error from the ranking, so bisection would come to it last."""
    found = diagnose_offsets(at.state.stats) if at.state.stats.peak else {}
    if pins := [Pin(finding) for name, finding in found.items() if name not in at.state.candidate.findings]:
        before, after = (at.trial_with(each, "offsets", whole=True).ratio for each in ([], pins))
        yield from pins if after < before else ()


def pin_precautions(at: Attempt) -> Iterator[Pin]:
    explained, new = precautions(at)
    yield from explained
    yield from new if new and at.trial_with(new, "precautions").met else ()


def precautions(at: Attempt) -> tuple[list[Pin], list[Pin]]:
    """Against the faults that the samples do not show, where no rewrite has seen to them.

    First come the pins that the candidate has already, with a better reason.
    """
    stats, candidate, problem, pins = at.state.stats, at.state.candidate, at.judge.problem, at.assignment.pins
    outputs = problem.references[: min(len(problem.given), policy.MOST_INSPECTED_SAMPLES)]
    scores = [name for name in outputs[0] if all(_are_scores(each[name]) for each in outputs)]
    risks = diagnose_facts(stats, problem.state, scores)
    facts = {name: f for name, f in risks.items() if _EDGE_KINDS.get(f.fault) in (None, *problem.edge_kinds)}
    # What the samples show at an output may be the reason for a pin that bisection could not explain.
    explained = [
        Pin(replace(facts[name], link=Link.SOURCE, source=None))
        for name in sorted(pins & {n for n, f in facts.items() if f.fault in (Fault.SATURATED, Fault.BIAS)})
        if candidate.findings[name].fault is Fault.UNEXPLAINED
    ]
    fallbacks = (each.fallback for each in candidate.rewrites)
    covered = pins.union(as_authored(stats.model, candidate.typing_rules), *fallbacks)
    found = {**facts, **diagnose_masks(stats), **diagnose_unreached(stats)}
    return explained, [Pin(finding) for name, finding in found.items() if name not in covered]


def _are_scores(values: Array) -> bool:
    return values.dtype.kind == "f" and bool(((values >= 0) & (values <= 1)).all())


def pin_whole_norms(at: Attempt) -> list[Cure]:
    """The emulator needs only the square and the mean in FP32, and only where they overflow.

    TensorRT 8.6 gets ViT at batch 4 wrong unless every norm is pinned whole. Bisection would reach those
    nodes too, but only after many builds.
    """
    model, base = at.state.stats.model, at.assignment
    left, found = base.model(model).nodes, diagnose_split_norms(model, at.state.candidate.findings)
    names = Names(n for n, f in found.items() if n in left and (f.source or n) in left) - base.forced_low
    # Among a few nodes, bisection soon finds the very one.
    if not at.judge.environment.on_engine or len(names) <= policy.MOST_SINGLE_BUILDS:
        return []
    begun = names & {name for norm in split_norms(model) if norm.nodes & base.pins for name in norm.nodes}
    groups = (begun, names - begun) if at.oracles.minimizes_latency else (names,)
    moves = [Move.pinning(group, found) for group in groups if group]
    return at.needed(Moves("whole norms", moves, first=len(moves)))


def pin_whole_kernels(at: Attempt) -> Iterator[Pin]:
    """A builder may refuse pins that split a kernel. After a failed build, any such split is suspect."""
    return rest_of_kernels(at.state.stats.model, at.state.candidate, every_split=bool(at.trial.failure))


def rest_of_kernels(model: Model, candidate: Candidate, every_split: bool = False) -> Iterator[Pin]:
    base, known = candidate.assignment, candidate.findings
    rest = unpinned_in_same_kernel(base.model(model), base.pins, every_split=every_split)
    for name in sorted((rest.keys() & model.pinnable) - base.forced_low):
        # A node whose pin a rewrite had replaced keeps its own reason.
        yield Pin(known.get(name) or Finding(name, known[rest[name]].fault, Link.SAME_KERNEL, rest[name]))


def make_buildable(at: Attempt) -> list[Pin]:
    pins = list(pin_whole_kernels(at)) if at.trial.failure else []
    return pins if pins and at.trial_with(pins, "constraints", whole=True).verdict else []
