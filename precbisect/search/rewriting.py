"""Trading pins for rewrites, once the pins alone are known to hold."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from precbisect.common.notes import Event, Note, note
from precbisect.cures import REWRITES
from precbisect.cures.base import Rewrite
from precbisect.cures.candidate import Candidate
from precbisect.diagnose.costs import costly_nodes
from precbisect.diagnose.findings import Fault
from precbisect.graph.editing import RewriteNotApplicable
from precbisect.search import policy
from precbisect.search.attempt import Attempt
from precbisect.search.state import Update
from precbisect.search.suspects import pin_emulated_suspects
from precbisect.trials.oracle import Oracle, Trial

# In FP32, a rewrite may move the outputs by less than one rounding to FP16 would. Where scores have a large
# common part, the reference's own rounding comes near that.
_EXACT_ERROR = 5e-4


def prefer_rewrites(at: Attempt) -> Iterator[Update]:
    """The candidate has passed, and so has the one that this leaves."""
    if not (at.oracles.rewrites and at.state.stats.peak):
        return
    goal = max(
        policy.SPREAD_MARGIN if at.state.curve else policy.MARGIN, at.judge.verdict(at.assignment).ratio
    )
    offered, notes = _offers(at, checks_each=False)
    at.oracles.on_likely(at.state, offered)
    if offered.assignment != at.assignment and not _is_exact(_in_fp32(offered, at.judge)):
        offered, notes = _offers(at, checks_each=True)
    yield from notes
    if not (new := [each for each in offered.rewrites if each not in at.state.candidate.rewrites]):
        return
    if (updates := _pins_to_pass(at, offered, goal)) is not None:
        yield from updates
        yield _without_useless(at, at.state.after([offered, *updates]).candidate, new, goal)
    # Rewrites that hurt must not take the precautions with them.
    elif precautions := [each for each in new if each.is_kept_without_fault]:
        yield from precautions if at.trial_with(precautions, "rewrites").ratio <= goal else ()


def _offers(at: Attempt, checks_each: bool) -> tuple[Candidate, list[Note]]:
    """With what each kind offers. With `checks_each`, only if that leaves the FP32 outputs as they were."""
    stats, candidate, notes = at.state.stats, at.state.candidate, []
    given = {type(each) for each in candidate.rewrites}
    for kind in (kind for kind in REWRITES if kind not in given):
        pins = candidate.assignment.pins
        findings = {n: f for n, f in candidate.findings.items() if n in pins and f.fault is not Fault.GIVEN}
        try:
            cures = list(kind.offer(candidate.assignment.model(stats.model), stats, findings))
            (longer := candidate.adding(cures)).assignment.model(stats.model)
        except RewriteNotApplicable as error:
            notes.append(note(Event.REWRITE_NOT_APPLICABLE, kind=kind.kind, error=str(error)))
            continue
        if not (cures and checks_each) or _is_exact(trial := _in_fp32(longer, at.judge)):
            candidate = longer
        elif not trial.limit:
            found = trial.verdict.tightest if trial.verdict else trial.failure
            notes.append(note(Event.REWRITE_INEXACT, kind=kind.kind, check=found))
    return candidate, notes


def _in_fp32(candidate: Candidate, oracle: Oracle) -> Trial:
    assignment = replace(candidate.assignment, pins=oracle.problem.model.pinnable, forced_low=frozenset())
    return oracle.trial(assignment, "rewrites in FP32")


def _is_exact(trial: Trial) -> bool:
    return trial.verdict is not None and trial.met and trial.verdict.error <= _EXACT_ERROR


def _pins_to_pass(at: Attempt, offered: Candidate, goal: float) -> list[Update] | None:
    """Cheap pins are tried first, since the point of a rewrite is to do without the others."""
    rewritten = Attempt(at.state.after([offered]), at.oracles, at.judge.trial(offered.assignment, "rewrites"))
    if rewritten.trial.ratio > goal:
        at.judge.put_worst_first(offered.assignment)
        for excluded in (costly_nodes(at.state.stats.model), frozenset[str]()):
            mended = rewritten.state.after(updates := list(pin_emulated_suspects(rewritten, excluded)))
            if mended.assignment != offered.assignment and at.judge.trial(mended.assignment, "rewrites").met:
                return updates
    return [] if rewritten.trial.met else None


def _without_useless(at: Attempt, candidate: Candidate, new: Sequence[Rewrite], goal: float) -> Candidate:
    """A rewrite whose costly pins all came back has bought nothing."""
    freed = costly_nodes(at.state.stats.model, with_streams=True) - candidate.assignment.pins
    idle = [each for each in new if not each.is_kept_without_fault and each.replaces.isdisjoint(freed)]
    # The pins that it replaced are back, with reasons that are true of the model as authored.
    cures, restored = candidate.cures, frozenset[str]().union(*(each.replaces for each in idle))
    first = min(map(cures.index, idle), default=0)
    kept = (c for i, c in enumerate(cures) if c not in idle and (i < first or c.pins.isdisjoint(restored)))
    plainer = replace(candidate, cures=tuple(kept))
    return plainer if idle and at.judge.trial(plainer.assignment, "rewrites").ratio <= goal else candidate
