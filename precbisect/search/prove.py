"""The second stage: build the candidate, and go on searching against the engine if it misses."""

import contextlib
from dataclasses import replace

from precbisect.errors import BuildError
from precbisect.graph.schemas import Kind
from precbisect.search.context import Context
from precbisect.search.costs import pin_costs
from precbisect.search.hollow import HollowPasses
from precbisect.search.inspect import inspect_engine
from precbisect.search.mend import mend
from precbisect.search.ranking import rank, suspicion
from precbisect.search.rehearse import explain_failure
from precbisect.search.whole_norms import pin_norms_whole
from precbisect.search.wrong_fp32 import diagnose_fp32
from precbisect.trace.measures import severity
from precbisect.trace.ranges import find_hazards
from precbisect.trials.judge import Judge, Outcome
from precbisect.trials.ledger import Spent
from precbisect.trials.tasks import Candidate

# Marking a tensor hides a fusion fault from the trace, so the nodes beside it go first.
_FUSION_SUSPECT = 10.0


def prove(context: Context, judge: Judge, emulator: Judge, candidate: Candidate) -> Candidate:
    """Return a candidate whose engine was measured. It may still miss the target."""
    outcome = judge.judge(candidate, "proof", whole=True, always=True)
    best, watch = candidate, HollowPasses(emulator)
    with contextlib.suppress(Spent):
        if outcome.failure:
            # A crash may not come again, and this is the one build that cannot be done without.
            outcome = judge.judge(candidate, "proof", whole=True)
        if not outcome.met and not context.obstacle:
            best = _search_on_engine(context, judge, outcome, watch)
    context.fell_back = False
    if best == candidate and not outcome.met:
        best = _any_that_passed(context, judge, candidate)
        context.fell_back = best != candidate
    context.notes += watch.notes(candidate, best)
    if outcome.failure and best == candidate:
        raise BuildError(f"No engine could be built for '{context.model.identity.name}'. {outcome.failure}")
    return best


def _any_that_passed(context: Context, judge: Judge, missed: Candidate) -> Candidate:
    """A limit or failed builds may end a search whose only passes are the FP32 engine's, or hollow ones."""
    needed = (missed.pins & context.model.pinnable) | context.start.pins
    passed = (c for c in judge.passed() if c.pins >= needed and replace(c, pins=missed.pins) == missed)
    return min(passed, key=lambda candidate: (len(candidate.pins), sorted(candidate.pins)), default=missed)


def _search_on_engine(context: Context, judge: Judge, missed: Outcome, watch: HollowPasses) -> Candidate:
    model, survey, candidate = context.model, context.survey, missed.candidate
    is_tensorrt = judge.job.environment.backend == "tensorrt"
    if is_tensorrt and (whole := pin_norms_whole(context, judge, candidate, watch)):
        return whole
    fp32 = judge.judge(context.fp32, "FP32", whole=True)
    if fp32.verdict and not fp32.met:
        with contextlib.suppress(Spent):
            diagnose_fp32(context, judge, fp32.verdict)
        return _without_futile_pins(context, judge, candidate)
    if fp32.failure and missed.failure:
        return candidate

    hazards = find_hazards(model, survey)
    scores = suspicion(survey, hazards, context.leaps, {})
    if missed.verdict:
        inspection = inspect_engine(context, judge, candidate, watch)
        for name, errors in inspection.errors.local.items():
            context.engine_errors[name] = errors.in_range
            scores[name] = max(scores.get(name, 0.0), severity(errors.in_range))
        for value in inspection.mending_marks:
            for node in (model.producer[value], *model.consumers.get(value, ())):
                scores[node.id] = max(scores.get(node.id, 0.0), _FUSION_SUSPECT)
                context.beside_marks |= {node.id}
    # With per-layer constraints, the builder may also lower a plugin or an op that ONNX keeps in FP32.
    unbound = {
        node.id
        for node in model.nodes.values()
        if node.kind is Kind.FIXED and not node.subgraphs and not model.floats.isdisjoint(node.outputs)
        if judge.job.environment.route == "constraints"
    }
    suspects = rank(model, scores, (model.pinnable | unbound) - candidate.pins - candidate.forced_low)
    best = mend(judge, candidate, suspects, pin_costs(model, survey), watch)
    if best == candidate and missed.verdict:
        explain_failure(context, judge, replace(candidate, pins=candidate.pins.union(suspects.ranked)))
    return best


def _without_futile_pins(context: Context, judge: Judge, candidate: Candidate) -> Candidate:
    """The emulator pins most of a model only to chase a very tight target, which FP32 misses too."""
    guarded = context.guarded
    if 2 * len(candidate.pins - guarded.pins) <= len(context.model.pinnable - guarded.pins):
        return candidate
    return candidate if judge.judge(guarded, "proof", whole=True, always=True).failure else guarded
