"""The verdict in a sentence or two."""

from collections.abc import Iterator, Mapping, Sequence
from itertools import islice

from precbisect.common.notes import Event
from precbisect.common.spelling import counted, number, percent
from precbisect.diagnose.findings import Fault
from precbisect.diagnose.measures import severity
from precbisect.explain.notes import limit_reached, remarks, sentence
from precbisect.explain.phrases import is_about_error, where
from precbisect.explain.warnings import is_fragile
from precbisect.graph.model import Model
from precbisect.plan.schema import Environment, Plan, digest_of
from precbisect.results.records import CulpritGroup, Figures
from precbisect.search.oracles import stayed_in_fp32
from precbisect.search.outcome import Outcome
from precbisect.targets import Verdict

_MOST_BLAMED = 3
_CAVEATS = {
    Event.NOT_PARSED: "But TensorRT cannot parse this model.",
    Event.DRAWS_DIFFER: "But its random ops cannot be compared on an engine.",
    Event.ZERO_REFERENCE: "But the samples leave an output at zero, and so do not test it.",
    Event.EMPTY_REFERENCE: "But the samples give an output no values, and so do not test it.",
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
    in_fp32: int,
    is_fp32: bool,
    int8_share: float,
) -> str:
    """`in_fp32` counts the arithmetic nodes, as every other figure does."""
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
        failed = "" if is_about_error(figures["mixed"]) else f" It fails on {verdict.tightest}."
        located = (each.facts["node"] for each in outcome.notes if each.event is Event.FP32_DIVERGES)
        blame = "".join(f" It first goes wrong at '{node}'." for node in islice(located, 1))
        return f"{verified(verdict, outcome.engine.environment)}{failed} {why}{blame}"
    reservations = "".join(f" {caveat}" for caveat in caveats(outcome, is_fp32))
    if plan.int8:
        return (
            f"Target met with {percent(int8_share)} of the work in INT8, at an error of "
            f"{number(verdict.error)} ({place}).{_speed_of_int8(outcome)}{reservations}"
        )
    if not (groups or plan.rewrites):
        return (
            f"No node needs FP32: plain FP16 meets the target with an error of {number(verdict.error)} "
            f"({place}).{reservations}"
        )
    plain = figures.get("fp16")
    is_sound = plain is not None and plain.met and not any(each.replaces for each in plan.rewrites)
    if is_sound and groups and all(group.is_precaution for group in groups):
        return (
            f"The samples show no fault: an error of {number(verdict.error)} is normal for FP16, and meets "
            f"the target ({place}). As a precaution for other inputs, the plan has "
            f"{counted(in_fp32, 'node')} in FP32.{reservations}"
        )
    nodes, rewrites = in_fp32 if outcome.state.assignment.pins else 0, len(plan.rewrites)
    means = [f"{counted(nodes, 'node')} in FP32"] if nodes else []
    means += [counted(rewrites, "rewrite")] if rewrites else []
    change = _change(figures, ending="s" * (nodes + rewrites == 1))
    subject = " and ".join(means) or "pins on nodes that only move values"
    return f"Target met: {subject} {change} ({place}).{reservations}{_main_culprits(outcome, groups)}"


def _speed_of_int8(outcome: Outcome) -> str:
    state = outcome.state
    int8, fp16 = (
        state.latencies.get(each.assignment) for each in (state.candidate, state.candidate.without_int8)
    )
    if int8 and fp16:
        return f" The engine is {fp16 / int8:.2f}x as fast as the best FP16 one."
    return " Whether that is faster than FP16 was not measured."


def _change(figures: Mapping[str, Figures], ending: str) -> str:
    """It claims no gain that was not measured, and names the check that plain FP16 fails."""
    before, after = figures.get("fp16"), figures["mixed"]
    if before is None or before.met:
        return f"leave{ending} an error of {number(after.error)}"
    is_apart = before.emulated and not after.emulated
    if is_about_error(before) and severity(before.error) > (2 if is_apart else 1) * after.error:
        start = number(before.error) + " (emulated)" * is_apart
        return f"take{ending} the error from {start} to {number(after.error)}"
    failure = before.tightest + ", emulated" * is_apart
    return f"mend{ending} what plain FP16 fails ({failure}), at an error of {number(after.error)}"


def caveats(outcome: Outcome, is_fp32: bool) -> Iterator[str]:
    real, events = outcome.engine.verdicts["mixed"], {each.event for each in outcome.notes}
    if is_fp32 or (outcome.strict and stayed_in_fp32(real, outcome.strict.verdicts["mixed"])):
        made = "plan" if outcome.engine.environment.route == "emulated" else "engine"
        yield f"But the {made} is all FP32, with none of FP16's speed."
    elif is_fragile(outcome):
        yield "But the plan is fragile, and may miss on other inputs."
    if real.unchecked:
        yield "But part of an output is wrong in a way that this target does not check."
    yield from (caveat for event, caveat in _CAVEATS.items() if event in events)


def _main_culprits(outcome: Outcome, groups: Sequence[CulpritGroup]) -> str:
    sources = [(group.title, group.instances[0][0]) for group in groups if group.cause != "forced"]
    titles = [title for title, source in sources if source.role == "source" and source.fault != "not_tried"]
    if any(each.finding.fault is Fault.BUILDER for each in outcome.state.candidate.rewrites):
        titles.insert(0, "a fused kernel")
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
