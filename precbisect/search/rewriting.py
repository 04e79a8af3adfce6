"""Trading pins for rewrites, once the pins alone are known to hold."""

from collections.abc import Sequence
from dataclasses import replace

from precbisect.common.notes import Event, note
from precbisect.cures import REWRITES
from precbisect.cures.base import Rewrite
from precbisect.cures.candidate import Candidate
from precbisect.diagnose.findings import Fault
from precbisect.graph.editing import RewriteNotApplicable
from precbisect.search import policy
from precbisect.search.costs import costly_nodes
from precbisect.search.oracles import Oracles
from precbisect.search.state import State
from precbisect.search.suspects import pin_emulated_suspects
from precbisect.trials.oracle import Oracle, Trial


def prefer_rewrites(state: State, oracles: Oracles) -> State:
    """The state's candidate has passed, and so has the result's."""
    oracle = oracles.judge
    goal = max(policy.SPREAD_MARGIN if state.curve else policy.MARGIN, oracle.verdict(state.assignment).ratio)
    offered = _offers(state, check=None)
    if offered.assignment != state.assignment and not _is_exact(_in_fp32(offered.candidate, oracle)):
        offered = _offers(state, check=oracle)
    state = replace(state, notes=offered.notes)
    new = [each for each in offered.candidate.rewrites if each not in state.candidate.rewrites]
    if found := new and _add_pins_until_passing(offered, oracles, goal):
        return _drop_useless_rewrites(found, oracle, new, goal)
    # Rewrites that hurt must not take the precautions with them.
    with_precautions = replace(
        state, candidate=state.candidate.adding(each for each in new if each.is_kept_without_fault)
    )
    is_new = with_precautions.assignment not in (state.assignment, offered.assignment)
    return (
        with_precautions
        if is_new and oracle.trial(with_precautions.assignment, "rewrites").ratio <= goal
        else state
    )


def _offers(state: State, check: Oracle | None) -> State:
    """With what each kind offers. With an oracle to `check` them on, only if it leaves FP32 as it was."""
    stats, candidate = state.stats, state.candidate
    given = {type(each) for each in candidate.rewrites}
    for kind in (kind for kind in REWRITES if kind not in given):
        pins = candidate.assignment.pins
        findings = {n: f for n, f in candidate.findings.items() if n in pins and f.fault is not Fault.GIVEN}
        try:
            cures = list(kind.offer(candidate.assignment.model(stats.model), stats, findings))
            (longer := candidate.adding(cures)).assignment.model(stats.model)
        except RewriteNotApplicable as error:
            state = state.noting(note(Event.REWRITE_NOT_APPLICABLE, kind=kind.kind, error=str(error)))
            continue
        if not (cures and check) or _is_exact(trial := _in_fp32(longer, check)):
            candidate = longer
        elif not trial.limit:
            found = trial.verdict.tightest if trial.verdict else trial.failure
            state = state.noting(note(Event.REWRITE_INEXACT, kind=kind.kind, check=found))
    return replace(state, candidate=candidate)


def _in_fp32(candidate: Candidate, oracle: Oracle) -> Trial:
    assignment = replace(candidate.assignment, pins=oracle.problem.model.pinnable, forced_low=frozenset())
    return oracle.trial(assignment, "rewrites in FP32")


def _is_exact(trial: Trial) -> bool:
    return trial.verdict is not None and trial.met and trial.verdict.error <= policy.EXACT_ERROR


def _add_pins_until_passing(state: State, oracles: Oracles, goal: float) -> State | None:
    """Cheap pins are tried first, since the point of a rewrite is to do without the others."""
    oracle = oracles.judge
    if (trial := oracle.trial(state.assignment, "rewrites")).ratio <= goal:
        return state
    oracle.put_worst_first(state.assignment)
    for excluded in (costly_nodes(state.stats.model), frozenset[str]()):
        mended = pin_emulated_suspects(state, oracles, trial, excluded)
        if mended.assignment != state.assignment and oracle.trial(mended.assignment, "rewrites").met:
            return mended
    return state if trial.met else None


def _drop_useless_rewrites(state: State, oracle: Oracle, new: Sequence[Rewrite], goal: float) -> State:
    """A rewrite whose costly pins all came back has bought nothing."""
    freed = costly_nodes(state.stats.model, with_streams=True) - state.assignment.pins
    idle = [each for each in new if not each.is_kept_without_fault and each.replaces.isdisjoint(freed)]
    # The pins that it replaced are back, with reasons that are true of the model as authored.
    cures, restored = state.candidate.cures, frozenset[str]().union(*(each.replaces for each in idle))
    first = min(map(cures.index, idle), default=0)
    kept = (c for at, c in enumerate(cures) if c not in idle and (at < first or c.pins.isdisjoint(restored)))
    plainer = replace(state, candidate=replace(state.candidate, cures=tuple(kept)))
    return plainer if idle and oracle.trial(plainer.assignment, "rewrites").ratio <= goal else state
