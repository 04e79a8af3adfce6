"""One sentence for each cause, with the numbers behind it."""

import math
from typing import NamedTuple

from precbisect.graph.formats import LARGEST, SMALLEST, SMALLEST_NORMAL, spacing
from precbisect.graph.model import Model, Node
from precbisect.graph.norms import squares
from precbisect.graph.schemas import Kind
from precbisect.plan import Cause
from precbisect.spelling import number
from precbisect.trace.measures import headroom_at, severity
from precbisect.trace.survey import Survey


class Diagnosis(NamedTuple):
    cause: Cause
    reason: str
    evidence: dict[str, float]


_LIMIT = f"FP16 ends at {number(LARGEST)}"
UNPRUNED = Diagnosis("unexplained", "The search ended before it could try without this pin.", {})
FUSED = Diagnosis(
    "unexplained",
    "The engine needs this pin. Its error also vanishes when a tensor beside this node is marked as an "
    "output, which points to a fused kernel.",
    {},
)
WHOLE_NORM = Diagnosis(
    "unexplained",
    "Part of a split-up norm. The engine missed the target until such norms were pinned whole, and was not "
    "tried without this pin alone.",
    {},
)


def too_large(model: Model, survey: Survey, node: Node) -> Diagnosis:
    op, given, made = node.op_type, survey.peak_of(node.inputs), survey.peak_of(node.outputs)
    evidence = {"max_input": given, "max_output": made, "limit": LARGEST}
    if constant := _large_constant(model, survey, node):
        reason = f"{op} uses a constant of magnitude {number(constant)}, which becomes infinite; {_LIMIT}."
        return Diagnosis("constant_out_of_range", reason, evidence | {"constant": constant})
    depth = survey.work[node.id].depth
    if made <= given:
        fact = f"{op} reads values up to {number(given)}"
    elif squares(model, node):
        fact = f"{op} squares values up to {number(given)} to {number(made)}"
    elif depth > 1:
        terms = "products of values" if len(node.low_inputs) > 1 else "values of"
        fact = f"{op} sums {depth:,} {terms} up to {number(given)} and reaches {number(made)}"
    else:
        fact = f"{op} reaches {number(made)} from inputs up to {number(given)}"
    room = headroom_at(max(given, made))
    near = "" if max(given, made) > LARGEST else f", less than {room}x away, so other inputs may overflow"
    return Diagnosis("overflow", f"{fact}; {_LIMIT}{near}.", evidence)


def _large_constant(model: Model, survey: Survey, node: Node) -> float:
    """The magnitude of an out-of-range constant that reaches the node as it is, or 0."""
    pending, found = list(node.inputs), 0.0
    for name in pending:
        if not survey.is_large(model, name):
            continue
        producer = model.producer.get(name)
        if name in model.constants or (producer and producer.op_type in ("Constant", "ConstantOfShape")):
            found = max(found, survey.peak[name])
        elif producer and producer.kind is Kind.MOVE:
            pending += [source for source in producer.inputs if source not in pending]
    return found


def too_small(model: Model, survey: Survey, node: Node, victim: Node, error: float) -> Diagnosis:
    """`victim` is where the damage shows."""
    constants = [name for name in node.inputs if name in model.constants and survey.peak.get(name, 0) > 0]
    constant = min(constants, key=survey.peak.__getitem__, default="")
    if (smallest := survey.peak.get(constant, math.inf)) < SMALLEST_NORMAL:
        what = "the constant" if model.constants[constant].size == 1 else "weights no larger than"
        fact = f"{node.op_type} uses {what} {number(smallest)}"
    else:
        smallest = min(survey.floor.get(name, math.inf) for name in (*node.inputs, *node.outputs))
        fact = f"{node.op_type} handles values down to {number(smallest)}"
    subject = "its result" if victim is node else f"the result of '{victim.id}'"
    reason = (
        f"{fact}; FP16 loses digits below {number(SMALLEST_NORMAL)} and has nothing below "
        f"{number(SMALLEST)}, so {_outcome(model, victim, subject, error)}."
    )
    return Diagnosis(
        "underflow", reason, {"smallest": smallest, "limit": SMALLEST_NORMAL, "local_error": error}
    )


def too_coarse(model: Model, survey: Survey, node: Node, victim: Node, error: float) -> Diagnosis:
    inputs = [survey.sensitive[victim.id]] if victim.id in survey.sensitive else victim.inputs
    given = max((survey.fitting_peak.get(name, survey.peak.get(name, 0.0)) for name in inputs), default=0.0)
    made = survey.peak_of(victim.outputs)
    if victim.op_type in ("Sub", "Add") and made < given / 2:
        does = f"cancels values up to {number(given)} down to {number(made)}"
    elif victim.op_type == "Cast" and model.floats.isdisjoint(victim.outputs):
        does = f"makes integers of values up to {number(given)}"
    else:
        does = f"depends on fine differences in values up to {number(given)}"
    who = victim.op_type if victim is node else f"{node.op_type} feeds '{victim.id}', which"
    outcome = _outcome(model, victim, "the result", error)
    reason = f"{who} {does}; FP16 steps by {number(spacing(given))} there, so {outcome}."
    evidence = {"max_input": given, "spacing": spacing(given), "local_error": error}
    return Diagnosis("lost_resolution", reason, evidence)


def accumulates(survey: Survey, node: Node, on_engine: float) -> Diagnosis:
    depth, rounding = survey.work[node.id].depth, severity(survey.local[node.id].in_range)
    reason = (
        f"{node.op_type} sums {depth:,} terms and errs by {number(on_engine)} on the engine, where "
        f"rounding its inputs and result explains {number(rounding)}; its kernel accumulates in FP16."
    )
    return Diagnosis(
        "accumulation", reason, {"depth": depth, "engine_error": on_engine, "local_error": rounding}
    )


def unexplained(survey: Survey, node: Node, on_engine: float | None, leap: str | None = None) -> Diagnosis:
    """`leap` is a later node at which the error leaps."""
    local = survey.local[node.id].in_range
    evidence = {key: e for key, e in (("local_error", local), ("engine_error", on_engine)) if e is not None}
    seen = "" if local is None else f" (alone in FP16 it errs by {number(local)}"
    if seen:
        seen += ")" if on_engine is None else f", and by {number(on_engine)} on the engine)"
    later = f"; rounding error is magnified later, at '{leap}'" if leap else ""
    reason = (
        f"No range or resolution fault shows at this {node.op_type}{seen}, "
        f"but the target needs it in FP32{later}."
    )
    return Diagnosis("unexplained", reason, evidence)


def _outcome(model: Model, victim: Node, subject: str, error: float) -> str:
    is_discrete = not model.floats.issuperset(filter(None, victim.outputs))
    if math.isnan(error):
        return f"{subject} becomes NaN"
    if math.isinf(error):
        return f"{subject} changes shape" if is_discrete else f"{subject} becomes infinite"
    share = f"{number(100 * error)}%"
    return f"{share} of {subject} changes" if is_discrete else f"{subject} is off by {share}"


def reachable(specs: tuple[str, ...]) -> str:
    return f" The tightest target that it reaches is {' and '.join(specs)}." if specs else ""
