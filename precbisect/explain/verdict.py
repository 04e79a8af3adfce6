"""The verdict in a sentence or two."""

from collections.abc import Iterator

from precbisect.common.notes import Event
from precbisect.common.spelling import number, percent
from precbisect.explain.notes import limit_reached, remarks, sentence
from precbisect.explain.phrases import where
from precbisect.explain.warnings import ALL_FP32, is_fragile, thin_margin
from precbisect.graph.model import Model
from precbisect.plan.schema import Environment, Plan, digest_of
from precbisect.search.oracles import stayed_in_fp32
from precbisect.search.outcome import Outcome
from precbisect.targets import Verdict

_CAVEATS = {
    Event.NOT_PARSED: "TensorRT cannot parse this model",
    Event.DRAWS_DIFFER: "its random ops cannot be compared on an engine",
    Event.ZERO_REFERENCE: "the samples leave an output at zero, and so do not test it",
    Event.EMPTY_REFERENCE: "the samples give an output no values, and so do not test it",
    Event.NEVER_RAN: "part of the model never ran",
}


def stop_reason(outcome: Outcome) -> str:
    state = outcome.state
    if state.unproved:
        return sentence(state.unproved)
    if state.obstacles and not outcome.met:
        return " ".join(remarks(state.obstacles))
    if outcome.stopped_by:
        return limit_reached(outcome.stopped_by)
    return "target met" if outcome.met else "no pins met the target"


def stopped_early(outcome: Outcome) -> str:
    return f"The search stopped early: {limit_reached(outcome.stopped_by)}." if outcome.stopped_by else ""


def headline(outcome: Outcome, plan: Plan, is_fp32: bool, int8_share: float) -> str:
    """What was measured and where, and whatever speaks against shipping."""
    verdict, environment = outcome.engine.verdicts["mixed"], outcome.engine.environment
    error = f"its relative error against FP32 is {number(verdict.error)} ({where(environment)})"
    if outcome.state.unproved:
        parts = [
            plan.stop_reason,
            f"So far the plan {'meets' if verdict.met else 'misses'} the target: {error}.",
        ]
    elif not verdict.met:
        why = stopped_early(outcome) or "No other choice of FP32 nodes that was tried meets it."
        parts = [
            f"The plan misses the target: {error}.",
            f"It fails on {verdict.tightest}."
            * (verdict.misses_on_edges_alone or not verdict.tightest_is_error),
            plan.stop_reason if outcome.state.obstacles else why,
        ]
    elif is_fp32:
        parts = [f"Only an all-FP32 plan has met the target: {error}.", ALL_FP32, stopped_early(outcome)]
    else:
        subject = "The plan" if plan.fp32_nodes or plan.rewrites or plan.int8 else "Plain FP16"
        share = f" with {percent(int8_share)} of the work in INT8" if plan.int8 else ""
        doubts = [*caveats(outcome)]
        doubts += ["the samples were synthetic"] * is_synthetic(outcome)
        doubts += ["no TensorRT engine has run it"] * (environment.route == "emulated")
        parts = [
            f"{subject} meets the target{share}: {error}.",
            f"But {', and '.join(doubts)}." * bool(doubts),
            _speed_of_int8(outcome) if plan.int8 else "",
            thin_margin(outcome),
        ]
    return " ".join(filter(None, parts))


def _speed_of_int8(outcome: Outcome) -> str:
    state = outcome.state
    int8, fp16 = (
        state.latencies.get(each.assignment) for each in (state.candidate, state.candidate.without_int8)
    )
    return f"The engine is {fp16 / int8:.2f}x as fast as the best FP16 one." if int8 and fp16 else ""


def is_synthetic(outcome: Outcome) -> bool:
    return bool(outcome.problem.sample_set and outcome.problem.sample_set.synthetic)


def builder_kept_fp32(outcome: Outcome) -> bool:
    real, strict = outcome.engine.verdicts["mixed"], outcome.strict
    return strict is not None and stayed_in_fp32(real, strict.verdicts["mixed"])


def caveats(outcome: Outcome) -> Iterator[str]:
    """Why a pass may not mean what it seems to. Each has a warning that says more."""
    if builder_kept_fp32(outcome):
        yield "the builder kept the whole engine in FP32, so it has none of FP16's speed"
    elif is_fragile(outcome):
        yield "the plan may fit only these samples"
    if outcome.engine.verdicts["mixed"].unchecked:
        yield "the target leaves part of the outputs unchecked"
    events = {each.event for each in outcome.notes}
    yield from (caveat for event, caveat in _CAVEATS.items() if event in events)


def verified(verdict: Verdict, environment: Environment) -> str:
    return (
        f"Target {'met' if verdict.met else 'not met'}: the error is {number(verdict.error)} "
        f"({where(environment)})."
    )


def mixed_verdict(model: Model, plan: Plan, pin_form: bool = False) -> str:
    """What the plan's fresh proofs show. An engine built from layer constraints says nothing about Casts."""
    digest = digest_of(plan)
    findings = [
        f"{'meets' if proof.target_met else 'misses'} the target"
        f"{'' if proof.target == plan.target else ' ' + ', '.join(proof.target)} ({where(proof)})"
        for proof in plan.proofs
        if proof.route != "constraints" and not proof.stale and proof.pins_sha256 == digest
        if proof.pin_form == pin_form
    ]
    if not findings or plan.model.sha256 != model.identity.sha256:
        return "This model has not been run."
    return f"This model {'; it '.join(dict.fromkeys(findings))}."
