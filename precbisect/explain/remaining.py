"""What is still wrong under a plan, as opposed to what was wrong in plain FP16."""

import math
from collections.abc import Iterator, Sequence

from precbisect.common.notes import Event
from precbisect.common.spelling import number
from precbisect.diagnose.measures import NOTABLE_ERROR, severity
from precbisect.diagnose.table import jumps
from precbisect.explain.notes import sentence
from precbisect.results.records import Layer, Trace
from precbisect.search.outcome import Outcome

LOCATED = (Event.FP32_DIVERGES, Event.ONE_MARK_MENDS, Event.MARKS_MEND)
# A jump counts if it reaches half of the outputs' error. One to this size counts however wrong they are.
_GROSS_ERROR = 0.05


def harmless_infinities(layers: Sequence[Layer], passes: bool) -> Iterator[str]:
    """The layers that are infinite under the plan, to no effect on what later layers make of them.

    A division also makes an infinity finite, but wrongly. So unless the emulated plan `passes`, only a
    Softmax counts.
    """
    harms: dict[str, bool] = {}
    for layer in reversed(layers):
        error = layer.error_after or 0.0
        # A layer that nothing reads makes an output.
        is_harmless = math.isinf(error) and not harms.get(layer.name, True)
        if is_harmless:
            yield layer.name
        absorbs = math.isfinite(error) and (passes or layer.op_type == "Softmax")
        for name in layer.producers:
            harms[name] = harms.get(name, False) or not (is_harmless or absorbs)


def _errors_under_plan(outcome: Outcome, layers: Sequence[Layer]) -> dict[str, float | None]:
    """Empty unless the emulator shows the miss on the samples, and has traced this very plan."""
    state, emulated = outcome.state, (outcome.strict or outcome.engine).verdicts.get("mixed")
    if outcome.met or emulated is None or emulated.met or emulated.misses_on_edges_alone:
        return {}
    if state.assignment == state.candidate.plain_fp16:
        return {layer.name: layer.error for layer in layers}
    errors: dict[str, float | None] = {}
    for layer in layers if state.traced_assignment == state.assignment else ():
        given = max((severity(errors.get(name)) for name in layer.producers), default=0.0)
        errors[layer.name] = given if layer.harmless_infinity else layer.error_after
    return errors


def first_jump(outcome: Outcome, layers: Sequence[Layer]) -> str | None:
    floor = min(max(severity(outcome.engine.verdicts["mixed"].error) / 2, NOTABLE_ERROR), _GROSS_ERROR)
    return next(iter(jumps(outcome.problem.model, _errors_under_plan(outcome, layers), floor)), None)


def remaining_fault(outcome: Outcome, trace: Trace | None) -> str:
    """Where a miss begins, as far as that was measured. An engine's own errors come before the emulator's."""
    if outcome.met:
        return ""
    if found := [each for each in outcome.notes if each.event in LOCATED]:
        return sentence(found[-1])
    on_engine = outcome.state.evidence.on_engine
    worst = max(on_engine, key=lambda name: severity(on_engine[name]), default=None)
    if worst and severity(on_engine[worst]) > NOTABLE_ERROR:
        return f"On the engine, '{worst}' adds the most error of its own: {number(on_engine[worst])}."
    if not (trace and (errors := _errors_under_plan(outcome, trace.layers))):
        return ""
    if trace.plan_jump is None:
        return "The error builds up over many layers, with no jump at any one (emulated)."
    layer = next(each for each in trace.layers if each.name == trace.plan_jump)
    given = max((severity(errors.get(name)) for name in layer.producers), default=0.0)
    return (
        f"With the plan, the error jumps from {number(given)} to {number(errors[layer.name])} at "
        f"'{layer.name}' ({layer.op_type}, emulated)."
        + " That node is in FP32 already, and magnifies the rounding of earlier ones."
        * layer.pinned
    )
