"""Keeping clear of the constraints that builders are known to refuse."""

from dataclasses import replace

from precbisect.common.notes import Event, note
from precbisect.diagnose.diagnosis import Findings
from precbisect.diagnose.findings import Fault, Finding, Link
from precbisect.diagnose.ranges import find_hazards
from precbisect.graph.schemas import Kind
from precbisect.precision.kernels import pinned_shuffles, unpinned_in_same_kernel
from precbisect.search.oracles import Oracles
from precbisect.search.state import State
from precbisect.trials.oracle import Oracle, Trial


def avoid_split_kernels(state: State, emulator: Oracle) -> State:
    """Before the first build, for a candidate that has passed."""
    return state.pinning_if_harmless(_rest_of_kernels(state, every_split=False), emulator, "whole kernels")


def make_buildable(state: State, oracles: Oracles, missed: Trial) -> State:
    """After a failed build, without the constraints that builders are known to refuse."""
    if not missed.failure:
        return state
    whole = state.pinning(_rest_of_kernels(state, every_split=True))
    for other in (_without_pinned_shuffles(state), whole):
        if (
            other.assignment != state.assignment
            and oracles.judge.trial(other.assignment, "constraints", whole=True).verdict
        ):
            return other
    return state


def _without_pinned_shuffles(state: State) -> State:
    """Without the pins that force a Reshape or Transpose to FP32. Headroom and the user's own stay."""
    model, findings = state.assignment.model(state.stats.model), state.candidate.findings
    nodes = pinned_shuffles(model, state.typing)
    for node in nodes:
        nodes += [other for other in model.feeders(node) if node.kind is Kind.MOVE and other not in nodes]
    pins = state.assignment.pins.intersection(node.id for node in nodes) - find_hazards(state.stats).nodes
    dropped = sorted(name for name in pins if findings[name].fault is not Fault.GIVEN)
    without = replace(state, candidate=state.candidate.without(dropped))
    return without.noting(note(Event.PINS_REFUSED, nodes=dropped))


def _rest_of_kernels(state: State, every_split: bool) -> Findings:
    assignment, findings = state.assignment, state.candidate.findings
    rest = unpinned_in_same_kernel(
        assignment.model(state.stats.model), assignment.pins, every_split=every_split
    )
    names = sorted((rest.keys() & state.stats.model.pinnable) - assignment.forced_low)
    # A node whose pin a rewrite had replaced keeps its own reason.
    fused = {name: Finding(name, findings[rest[name]].fault, Link.SAME_KERNEL, rest[name]) for name in names}
    return {name: findings.get(name, finding) for name, finding in fused.items()}
