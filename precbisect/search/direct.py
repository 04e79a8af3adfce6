"""The steps in which findings name their cures, with no bisection."""

import contextlib
from dataclasses import replace

from precbisect.diagnose.diagnosis import diagnose_offsets, diagnose_ranges, diagnose_split_norms
from precbisect.diagnose.findings import Fault, Finding, Link
from precbisect.diagnose.ranges import find_hazards
from precbisect.graph.patterns.norm import split_norms
from precbisect.graph.schemas import Kind
from precbisect.plan.schema import builds_engines
from precbisect.precision.kernels import pinned_shuffles, rest_of_kernels
from precbisect.precision.typing_rules import as_authored
from precbisect.search import policy
from precbisect.search.asking import Oracles
from precbisect.search.state import State
from precbisect.trials.budget import BudgetExceeded
from precbisect.trials.oracle import Oracle, Trial


def pin_ranges(state: State, oracles: Oracles, missed: Trial) -> State:
    """These pins are never pruned: the trace measured their harm, or they are headroom."""
    known = state.candidate.findings.keys() | as_authored(state.stats.model, state.assignment.typing_rules)
    return state.pinning({n: f for n, f in diagnose_ranges(state.stats).items() if n not in known})


def pin_headroom(state: State, oracles: Oracles, passed: Trial) -> tuple[State, Trial]:
    """The samples may pass by luck: an overflow can hide in a small part, or begin just beyond them."""
    pinned = pin_ranges(state, oracles, passed)
    with contextlib.suppress(BudgetExceeded):
        if (
            pinned.assignment != state.assignment
            and (trial := oracles.asked.trial(pinned.assignment, "cures")).met
        ):
            return pinned, trial
    return state, passed


def pin_offsets(state: State, oracles: Oracles, missed: Trial) -> State:
    """Beside an output's offset this error looks ordinary, so bisection would come to it last."""
    found = diagnose_offsets(state.stats) if state.stats.peak else {}
    pinned = state.pinning({name: f for name, f in found.items() if name not in state.candidate.findings})
    if pinned.assignment == state.assignment:
        return state
    before = oracles.asked.trial(state.assignment, "offsets", whole=True)
    return (
        pinned
        if oracles.asked.trial(pinned.assignment, "offsets", whole=True).ratio < before.ratio
        else state
    )


def _with_whole_kernels(state: State, every_split: bool) -> State:
    assignment, findings = state.assignment, state.candidate.findings
    rest = rest_of_kernels(assignment.model(state.stats.model), assignment.pins, every_split=every_split)
    names = sorted((rest.keys() & state.stats.model.pinnable) - assignment.forced_low)
    return state.pinning({n: Finding(n, findings[rest[n]].fault, Link.SAME_KERNEL, rest[n]) for n in names})


def avoid_split_kernels(state: State, emulator: Oracle) -> State:
    """Before the first build, for a candidate that has passed."""
    whole = _with_whole_kernels(state, every_split=False)
    with contextlib.suppress(BudgetExceeded):
        if whole.assignment != state.assignment and emulator.trial(whole.assignment, "whole kernels").met:
            return state if emulator.edge_misses(whole.assignment) else whole
    return state


def make_buildable(state: State, oracles: Oracles, missed: Trial) -> State:
    """After a failed build, without the constraints that builders are known to refuse."""
    if not missed.failure:
        return state
    whole = _with_whole_kernels(state, every_split=True)
    for other in (_without_pinned_shuffles(state), whole):
        if (
            other.assignment != state.assignment
            and oracles.asked.trial(other.assignment, "constraints", whole=True).verdict
        ):
            return other
    return state


def _without_pinned_shuffles(state: State) -> State:
    """Without the pins whose results would be reordered in FP32. Headroom and the user's own pins stay."""
    model, findings = state.assignment.model(state.stats.model), state.candidate.findings
    nodes = pinned_shuffles(model, state.assignment.typing(state.stats.model))
    for node in nodes:
        nodes += [other for other in model.feeders(node) if node.kind is Kind.MOVE and other not in nodes]
    pins = state.assignment.pins.intersection(node.id for node in nodes) - find_hazards(state.stats).nodes
    return replace(
        state, candidate=state.candidate.without({n for n in pins if findings[n].fault is not Fault.GIVEN})
    )


def pin_whole_norms(state: State, oracles: Oracles, missed: Trial) -> State:
    """The emulator needs only the square and the mean in FP32, and only where they overflow.

    TensorRT 8.6 gets ViT at batch 4 wrong unless every norm is pinned whole. Bisection would reach those
    nodes too, but only after many builds.
    """

    def passes(other: State) -> bool:
        return bool(oracles.answer(oracles.asked.trial(other.assignment, "whole norms")))

    model, pins = state.stats.model, state.assignment.pins
    left = state.assignment.model(model).nodes
    found = {
        n: f
        for n, f in diagnose_split_norms(model, state.candidate.findings).items()
        if f.node in left and (f.source or n) in left
    }
    whole = state.pinning(found)
    # Among a few nodes, bisection soon finds the very one.
    is_few = len(whole.assignment.pins - pins) <= policy.MOST_SINGLE_BUILDS
    if not builds_engines(oracles.asked.environment.backend) or is_few or not passes(whole):
        return state
    begun = {name for norm in split_norms(model) if norm.nodes & pins for name in norm.nodes}
    fewer = state.pinning({name: finding for name, finding in found.items() if name in begun})
    with contextlib.suppress(BudgetExceeded):
        if (
            oracles.economizes
            and fewer.assignment not in (state.assignment, whole.assignment)
            and passes(fewer)
        ):
            return fewer
    return whole
