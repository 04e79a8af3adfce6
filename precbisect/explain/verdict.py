"""The verdict in a sentence or two."""

from collections.abc import Mapping, Sequence

from precbisect.explain.notes import limit_reached, remarks
from precbisect.explain.phrases import where
from precbisect.explain.reasons import FIXED_REASONS
from precbisect.graph.model import Model
from precbisect.plan import Environment, Plan, digest_of
from precbisect.results import CulpritGroup, Figures
from precbisect.search.stages import Outcome
from precbisect.spelling import counted, number
from precbisect.targets import Verdict
from precbisect.trace.findings import Fault
from precbisect.trace.measures import severity

# What FP16 rounding adds up to in a deep, healthy network.
_ORDINARY_ERROR = 0.02
_MOST_BLAMED = 3


def stop_reason(outcome: Outcome) -> str:
    met = outcome.engine.verdicts["mixed"].met
    if outcome.state.obstacles and not met:
        return " ".join(remarks(outcome.state.obstacles))
    if outcome.stopped_by:
        return limit_reached(outcome.stopped_by)
    return "target met" if met else "no pins met the target"


def headline(outcome: Outcome, groups: Sequence[CulpritGroup], figures: Mapping[str, Figures]) -> str:
    before, after, place = figures.get("fp16"), figures["mixed"], where(outcome.engine.environment)
    if not outcome.engine.verdicts["mixed"].met:
        why = "No set of pins that was tried meets it."
        if outcome.state.obstacles or outcome.stopped_by:
            why = stop_reason(outcome)
            why = why if outcome.state.obstacles else f"The search stopped early: {why}."
        return f"{verified(outcome.engine.verdicts['mixed'], outcome.engine.environment)} {why}"
    if not groups:
        if after.error <= _ORDINARY_ERROR:
            fact = f"the error of {number(after.error)} is ordinary FP16 rounding and meets the target"
        else:
            fact = f"plain FP16 meets the target, although its relative L2 error is {number(after.error)}"
        return f"No node needs FP32: {fact} ({place})."
    pins, origin = sum(len(instance) for group in groups for instance in group.instances), ""
    if before and severity(before.error) > after.error:
        origin = f" from {number(before.error)}" + " (emulated)" * (before.emulated and not after.emulated)
    return (
        f"Target met: {counted(pins, 'node')} in FP32 {'takes' if pins == 1 else 'take'} the error{origin} "
        f"to {number(after.error)} ({place}).{_blame(groups)}"
    )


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
