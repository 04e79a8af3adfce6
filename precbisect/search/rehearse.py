"""The first stage: find pins where trials are cheap."""

import contextlib
from dataclasses import replace

from precbisect.graph.precision import decide
from precbisect.search.context import Context
from precbisect.search.costs import pin_costs
from precbisect.search.mend import mend
from precbisect.search.ranking import rank, suspicion
from precbisect.trace.measures import NOTABLE_ERROR, severity
from precbisect.trace.ranges import find_hazards
from precbisect.trace.sentences import reachable
from precbisect.trace.survey import look_closer, revisit
from precbisect.trace.table import jumps, telling_errors
from precbisect.trials.judge import Judge
from precbisect.trials.ledger import Spent
from precbisect.trials.tasks import Candidate

# The samples that failed a trial come first, so a few cover the faults that differ between samples.
_CLOSER_LOOKS = 8


def rehearse(context: Context, judge: Judge) -> Candidate:
    """Return the best candidate, which may still miss the target."""
    model, survey = context.model, context.survey
    start = replace(context.start, pins=context.start.pins | context.earlier_pins)
    hazards = find_hazards(model, survey)
    best = start
    with contextlib.suppress(Spent):
        if judge.judge(start, "given pins").met:
            return start
        guarded = context.guarded
        if judge.ledger.has_room:
            # The proof is still to come, so even an untried guess is worth handing on.
            best = guarded
        if judge.judge(guarded, "range pins").met:
            return guarded
        best = guarded
        accumulated: dict[str, float | None] = {}
        if survey.peak:
            typing = decide(model, guarded.pins, guarded.forced_low)
            table = revisit(context.interpreter, survey, context.samples[judge.active[0]], typing)
            accumulated = telling_errors(model, hazards, table)
            context.leaps |= jumps(model, accumulated, NOTABLE_ERROR)
        eligible = model.pinnable - guarded.pins - guarded.forced_low
        suspects = rank(model, suspicion(survey, hazards, context.leaps, accumulated), eligible)
        best = mend(judge, guarded, suspects, pin_costs(model, survey))
        if best == guarded:
            explain_failure(context, judge, replace(guarded, pins=guarded.pins.union(suspects.ranked)))
        elif survey.peak:
            quiet = {
                n for n in best.pins - guarded.pins if severity(survey.local[n].in_range) <= NOTABLE_ERROR
            }
            samples = [context.samples[index] for index in judge.active[:_CLOSER_LOOKS]]
            look_closer(context.interpreter, survey, samples, quiet)
    return best


def explain_failure(context: Context, judge: Judge, everything: Candidate) -> None:
    if judge.ledger.stop_reason:
        return
    if (verdict := judge.judge(everything, "everything pinned").verdict) and not verdict.met:
        subject = "Pinning all but the nodes forced to FP16" if everything.forced_low else "Even FP32"
        context.obstacle = (
            f"{subject} misses the target, so no pins can meet it.{reachable(verdict.reachable)}"
        )
