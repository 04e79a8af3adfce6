"""The verdict in a sentence or two."""

from collections.abc import Iterator, Mapping, Sequence

from precbisect.explain.notes import limit_reached, remarks, sentence
from precbisect.explain.phrases import where
from precbisect.explain.reasons import FIXED_REASONS
from precbisect.explain.warnings import is_fragile
from precbisect.graph.model import Model
from precbisect.notes import Event
from precbisect.plan import Environment, Plan, digest_of
from precbisect.results import CulpritGroup, Figures
from precbisect.search.asking import stayed_in_fp32
from precbisect.search.outcome import Outcome
from precbisect.spelling import counted, number
from precbisect.targets import Verdict
from precbisect.trace.findings import Fault
from precbisect.trace.measures import severity

_MOST_BLAMED = 3
_CAVEATS = {
    Event.NOT_PARSED: "But TensorRT cannot parse this model.",
    Event.DRAWS_DIFFER: "But its random ops cannot be compared on an engine.",
    Event.ZERO_REFERENCE: "But the samples leave an output at zero, and so do not test it.",
    Event.EMPTY_REFERENCE: "But the samples give an output no values, and so do not test it.",
    Event.OUTPUT_OVERFLOWS: "But an output does not fit its declared type.",
    Event.NEVER_RAN: "But part of the model never ran.",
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


def headline(
    outcome: Outcome,
    plan: Plan,
    groups: Sequence[CulpritGroup],
    figures: Mapping[str, Figures],
    is_fp32: bool,
) -> str:
    verdict, place = outcome.engine.verdicts["mixed"], where(outcome.engine.environment)
    if outcome.state.unproved:
        emulated = f"Emulated, the plan {'meets' if verdict.met else 'misses'} the target"
        return f"Not proved. {plan.stop_reason} {emulated} with an error of {number(verdict.error)}."
    if not verdict.met:
        why = "No set of pins that was tried meets it."
        if outcome.state.obstacles or outcome.stopped_by:
            why = (
                plan.stop_reason
                if outcome.state.obstacles
                else f"The search stopped early: {plan.stop_reason}."
            )
        return f"{verified(verdict, outcome.engine.environment)} {why}"
    caveats = "".join(f" {caveat}" for caveat in _caveats(outcome, is_fp32))
    if not (groups or plan.rewrites):
        return (
            f"No node needs FP32: plain FP16 meets the target with an error of {number(verdict.error)} "
            f"({place}).{caveats}"
        )
    pins = sum(culprit.cure == "pin" for culprit in plan.fp32_nodes)
    means = [f"{counted(pins, 'node')} in FP32"] * bool(pins) + [
        counted(len(plan.rewrites), "rewrite")
    ] * bool(plan.rewrites)
    change = _change(outcome, figures, "takes" if pins + len(plan.rewrites) == 1 else "take")
    return f"Target met: {' and '.join(means)} {change} ({place}).{caveats}{_blame(groups)}"


def _change(outcome: Outcome, figures: Mapping[str, Figures], take: str) -> str:
    """It claims no gain that was not measured in one place."""
    before, after, plain = figures.get("fp16"), figures["mixed"], outcome.engine.verdicts.get("fp16")
    plain = plain or (outcome.strict.verdicts.get("fp16") if outcome.strict else None)
    if before is None or plain is None or plain.met:
        return f"{take.replace('take', 'leave')} an error of {number(after.error)}"
    emulated = " (emulated)" * (before.emulated and not after.emulated)
    if severity(before.error) > 2 * after.error:
        return f"{take} the error from {number(before.error)}{emulated} to {number(after.error)}"
    return f"{take.replace('take', 'mend')} {before.tightest}{emulated}, at an error of {number(after.error)}"


def _caveats(outcome: Outcome, is_fp32: bool) -> Iterator[str]:
    real, events = outcome.engine.verdicts["mixed"], {each.event for each in outcome.notes}
    if is_fp32 or (outcome.strict and stayed_in_fp32(real, outcome.strict.verdicts["mixed"])):
        yield "But the engine is all FP32, with none of FP16's speed."
    elif is_fragile(outcome):
        yield "But the plan is fragile, and may miss on other inputs."
    if real.unchecked:
        yield "But part of an output is wrong in a way that this target does not check."
    yield from (caveat for event, caveat in _CAVEATS.items() if event in events)


def _blame(groups: Sequence[CulpritGroup]) -> str:
    tried = [g for g in groups if g.cause != "forced" and g.reason != FIXED_REASONS[Fault.UNTRIED]]
    titles = [group.title for group in tried if group.instances[0][0].role == "source"]
    more = " and more" if len(titles) > _MOST_BLAMED else ""
    return f" To blame: {', '.join(titles[:_MOST_BLAMED])}{more}." if titles else ""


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
