"""Keeping clear of the constraints that builders are known to refuse."""

from dataclasses import replace

from precbisect.diagnose.findings import Fault, Finding, Link
from precbisect.diagnose.ranges import find_hazards
from precbisect.graph.schemas import Kind
from precbisect.precision.kernels import pinned_shuffles, rest_of_kernels
from precbisect.search.oracles import Oracles
from precbisect.search.state import State
from precbisect.trials.oracle import Oracle, Trial


def avoid_split_kernels(state: State, emulator: Oracle) -> State:
    """Before the first build, for a candidate that has passed."""
    whole = _with_whole_kernels(state, every_split=False)
    return (whole.assignment != state.assignment and whole.if_it_holds(emulator, "whole kernels")) or state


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
    nodes = pinned_shuffles(model, state.typing)
    for node in nodes:
        nodes += [other for other in model.feeders(node) if node.kind is Kind.MOVE and other not in nodes]
    pins = state.assignment.pins.intersection(node.id for node in nodes) - find_hazards(state.stats).nodes
    return replace(
        state, candidate=state.candidate.without({n for n in pins if findings[n].fault is not Fault.GIVEN})
    )


def _with_whole_kernels(state: State, every_split: bool) -> State:
    assignment, findings = state.assignment, state.candidate.findings
    rest = rest_of_kernels(assignment.model(state.stats.model), assignment.pins, every_split=every_split)
    names = sorted((rest.keys() & state.stats.model.pinnable) - assignment.forced_low)
    return state.pinning({n: Finding(n, findings[rest[n]].fault, Link.SAME_KERNEL, rest[n]) for n in names})
