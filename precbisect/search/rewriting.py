"""Trading pins for rewrites, once the pins alone are known to hold."""

import contextlib
from collections.abc import Sequence
from dataclasses import replace

from precbisect.common.notes import Event, note
from precbisect.cures import CURES
from precbisect.cures.base import Rewrite
from precbisect.cures.candidate import Candidate
from precbisect.diagnose.findings import Fault
from precbisect.graph.editing import RewriteNotApplicable
from precbisect.search import bisection, policy
from precbisect.search.asking import Oracles
from precbisect.search.costs import costly_nodes
from precbisect.search.state import State
from precbisect.targets import Verdict
from precbisect.trials.budget import BudgetExceeded
from precbisect.trials.oracle import Oracle, Trial


def prefer_rewrites(state: State, oracles: Oracles) -> State:
    """The state's candidate has passed, and so has the result's."""
    oracle = oracles.asked
    goal = max(policy.MARGIN, oracle.verdict(state.assignment).ratio)
    with contextlib.suppress(BudgetExceeded):
        offered = _offers(state, check=None)
        if offered.assignment != state.assignment and _is_inexact(offered.candidate, oracle):
            offered = _offers(state, check=oracle)
        state = replace(state, notes=offered.notes)
        new = [each for each in offered.candidate.rewrites if each not in state.candidate.rewrites]
        if found := new and _made_to_pass(offered, oracles, goal):
            return _without_idle(found, oracle, new, goal)
        # Rewrites that hurt must not take the precautions with them.
        careful = replace(state, candidate=state.candidate.adding(each for each in new if each.is_wanted))
        if (
            careful.assignment not in (state.assignment, offered.assignment)
            and oracle.trial(careful.assignment, "rewrites").ratio <= goal
        ):
            return careful
    return state


def with_rewrites_for_speed(state: State, emulator: Oracle) -> State:
    """With those that may make the engine faster, if the emulator shows no harm on or near the samples."""
    if _offers(state, check=None, for_speed=True).assignment == state.assignment:
        return state
    offered = _offers(state, emulator, for_speed=True)
    if offered.assignment == state.assignment:
        return offered
    is_harmless = emulator.trial(offered.assignment, "speed").met and not emulator.edge_misses(
        offered.assignment
    )
    before, after = (emulator.measured(each.assignment) for each in (state, offered))
    is_riskier = before and after and after.risk > max(1.0, before.risk / policy.MARGIN)
    return offered if is_harmless and not is_riskier else state


def undo_rewrites_for_speed(state: State, oracles: Oracles, missed: Trial) -> State:
    """A given plan has them from another GPU or other samples. They cure nothing, so they go first."""
    needless = [each for each in state.candidate.rewrites if each.only_for_speed]
    return replace(state, candidate=state.candidate.undoing(needless))


def _offers(state: State, check: Oracle | None, for_speed: bool = False) -> State:
    """With what each kind offers. With an oracle to `check` them on, only if it leaves FP32 as it was."""
    stats, candidate = state.stats, state.candidate
    given = {type(each) for each in candidate.rewrites}
    for kind in (kind for kind in CURES if issubclass(kind, Rewrite) and kind not in given):
        if kind.only_for_speed != for_speed:
            continue
        assignment = candidate.assignment
        # A cure may take over the pins that are left. What only buys speed must avoid every culprit.
        findings = {
            name: f
            for name, f in candidate.findings.items()
            if for_speed or (name in assignment.pins and f.fault is not Fault.GIVEN)
        }
        try:
            cures = list(kind.offer(assignment.model(stats.model), stats, findings))
            (longer := candidate.adding(cures)).assignment.model(stats.model)
        except Exception as error:
            # The pins already hold, so a graph that trips a rewrite must not cost the user that answer.
            reason = str(error) if isinstance(error, RewriteNotApplicable) else repr(error)
            state = state.noting(note(Event.REWRITE_NOT_APPLICABLE, kind=kind.kind, error=reason))
            continue
        if cures and check and _is_inexact(longer, check):
            verdict = _in_fp32(longer, check)
            state = state.noting(note(Event.REWRITE_INEXACT, kind=kind.kind, error=verdict and verdict.error))
        else:
            candidate = longer
    return replace(state, candidate=candidate)


def _in_fp32(candidate: Candidate, oracle: Oracle) -> Verdict | None:
    assignment = replace(candidate.assignment, pins=oracle.problem.model.pinnable, forced_low=frozenset())
    return oracle.trial(assignment, "rewrites in FP32").verdict


def _is_inexact(candidate: Candidate, oracle: Oracle) -> bool:
    verdict = _in_fp32(candidate, oracle)
    return not (verdict and verdict.met and verdict.error <= policy.EXACT_ERROR)


def _made_to_pass(state: State, oracles: Oracles, goal: float) -> State | None:
    """Cheap pins are tried first, since the point of a rewrite is to do without the others."""
    oracle = oracles.asked
    if (trial := oracle.trial(state.assignment, "rewrites")).ratio <= goal:
        return state
    for spared in (costly_nodes(state.stats.model), frozenset[str]()):
        mended = bisection.by_nodes(state, oracles, trial, spared)
        if mended.assignment != state.assignment and oracle.trial(mended.assignment, "rewrites").met:
            return mended
    return state if trial.met else None


def _without_idle(state: State, oracle: Oracle, new: Sequence[Rewrite], goal: float) -> State:
    """A rewrite whose costly pins all came back has bought nothing."""
    freed = costly_nodes(state.stats.model, with_streams=True) - state.assignment.pins
    idle = [each for each in new if not each.is_wanted and each.replaces.isdisjoint(freed)]
    # The pins that it replaced are back, with reasons that are true of the model as authored.
    cures, restored = state.candidate.cures, frozenset[str]().union(*(each.replaces for each in idle))
    first = min(map(cures.index, idle), default=0)
    kept = (c for at, c in enumerate(cures) if c not in idle and (at < first or c.pins.isdisjoint(restored)))
    plainer = replace(state, candidate=replace(state.candidate, cures=tuple(kept)))
    return plainer if idle and oracle.trial(plainer.assignment, "rewrites").ratio <= goal else state
