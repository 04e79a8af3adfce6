"""Keeping clear of the constraints that builders are known to refuse."""

from precbisect.diagnose.diagnosis import Findings
from precbisect.diagnose.findings import Finding, Link
from precbisect.precision.kernels import unpinned_in_same_kernel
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
    is_new = whole.assignment != state.assignment
    return (
        whole
        if is_new and oracles.judge.trial(whole.assignment, "constraints", whole=True).verdict
        else state
    )


def _rest_of_kernels(state: State, every_split: bool) -> Findings:
    assignment, findings = state.assignment, state.candidate.findings
    rest = unpinned_in_same_kernel(
        assignment.model(state.stats.model), assignment.pins, every_split=every_split
    )
    names = sorted((rest.keys() & state.stats.model.pinnable) - assignment.forced_low)
    # A node whose pin a rewrite had replaced keeps its own reason.
    fused = {name: Finding(name, findings[rest[name]].fault, Link.SAME_KERNEL, rest[name]) for name in names}
    return {name: findings.get(name, finding) for name, finding in fused.items()}
