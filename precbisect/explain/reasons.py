"""One sentence for each finding, with the numbers behind it."""

import math

from precbisect.common.formats import FP16
from precbisect.common.spelling import counted, number, percent
from precbisect.diagnose.findings import Fault, Finding, Link
from precbisect.diagnose.measures import headroom_at
from precbisect.graph.model import Model, Node
from precbisect.graph.patterns.norm import squares
from precbisect.graph.schemas import Kind
from precbisect.targets.distance import MASK_MAGNITUDE

_LIMIT = f"FP16 ends at {number(FP16.largest)}"
_NOTABLE_FALL = 0.9
# These faults have no numbers to give.
FIXED_REASONS = {
    Fault.UNTRIED: "The search ended before it could try this node in FP16.",
    Fault.FUSION: "The engine needs this node in FP32. Its error also vanishes when a tensor beside it is "
    "marked as an output, which points to a fused kernel.",
    Fault.SPLIT_NORM: "Part of a split-up norm. The engine missed the target until such norms were kept "
    "whole in FP32, and was not tried with only this node in FP16.",
    Fault.MASK: "Its mask becomes infinite in FP16, so an input that masks a whole row would give NaN.",
    Fault.GUARD: "A small constant here keeps a division or logarithm finite. FP16 loses that, so an input "
    "that is zero there would give NaN or infinity.",
    Fault.EXPONENTIAL: "An exponential here would overflow FP16 if its input doubled.",
    Fault.PHASE: "It makes an angle of a position or a time. FP16 skips integers above 2,048, and "
    "blurs the angle long before that.",
    Fault.SATURATED: "The scores come near 1, where FP16 steps by 4.9e-4, so the best of them could tie.",
    Fault.BIAS: "The last bias is far larger than what it is added to, so FP16 would round away the part "
    "that varies.",
    Fault.CARRIED: "It carries state from call to call, so its rounding would add up over a long run.",
    Fault.MARGIN: "The samples pass with this node in FP16, but narrowly. FP32 costs next to nothing "
    "here, and leaves room for other inputs.",
}
_CARRIERS = {
    Link.FEEDS: "Computes values that '{}' needs unrounded.",
    Link.FOLLOWS: "Would round away what '{}' keeps in FP32.",
    Link.SAME_KERNEL: "TensorRT runs it in one kernel with '{}', and a kernel has one precision.",
    Link.MOVES: "Only moves values, and takes its precision from the nodes round '{}'.",
}


def reason(model: Model, finding: Finding) -> str:
    if first := finding.seen_at:
        return f"Has the place of '{first.node}' in another block. There: {reason(model, first)}"
    if finding.link in _CARRIERS:
        return _CARRIERS[finding.link].format(finding.source)
    if finding.link is Link.READS:
        # A mask that is added on the way does not stem from the source.
        given = finding.numbers["max_input"]
        what = "the large values" if given >= MASK_MAGNITUDE else f"values up to {number(given)}"
        return f"Reads {what} that stem from '{finding.source}'."
    if finding.fault in FIXED_REASONS:
        return FIXED_REASONS[finding.fault]
    if finding.link is Link.SAME_FAULT:
        return f"Stays in FP32 in one piece with '{finding.source}'."
    return _SOURCES[finding.fault](model, model.nodes[finding.node], finding)


def _constant(model: Model, node: Node, finding: Finding) -> str:
    size = number(finding.numbers["constant"])
    return f"{node.op_type} uses a constant of magnitude {size}, which becomes infinite; {_LIMIT}."


def _overflow(model: Model, node: Node, finding: Finding) -> str:
    given, made = finding.numbers["max_input"], finding.numbers["max_output"]
    if made <= given:
        fact = f"reads values up to {number(given)}"
    elif squares(model, node):
        fact = f"squares values up to {number(given)}, giving {number(made)}"
    elif depth := finding.numbers.get("depth"):
        terms = "products of values" if len(node.low_inputs) > 1 else "values of"
        fact = f"sums {number(depth)} {terms} up to {number(given)} and reaches {number(made)}"
    else:
        fact = f"reaches {number(made)} from inputs up to {number(given)}"
    near = f", less than {headroom_at(max(given, made))}x away, so other inputs may overflow"
    return f"{node.op_type} {fact}; {_LIMIT}{near if finding.link is Link.NEAR_LIMIT else ''}."


def _underflow(model: Model, node: Node, finding: Finding) -> str:
    size = finding.numbers.get("constant_size")
    fact = (
        "handles values down to"
        if not size
        else "uses the constant"
        if size == 1
        else "uses weights no larger than"
    )
    subject = "its result" if finding.victim == node.id else f"the result of '{finding.victim}'"
    return (
        f"{node.op_type} {fact} {number(finding.numbers['smallest'])}; FP16 loses digits below "
        f"{number(FP16.smallest_normal)} and has nothing below {number(FP16.smallest)}, so "
        f"{_damage(model, finding, subject)}."
    )


def _resolution(model: Model, node: Node, finding: Finding) -> str:
    victim, numbers = model.nodes.get(finding.victim or "", node), finding.numbers
    step = number(numbers["spacing"])
    if "min_output" in numbers:
        low, high = numbers["min_output"], numbers["max_output"]
        return (
            f"{node.op_type} gives values a large common offset: most lie within {number(high - low)} of "
            f"{number(high)}, and FP16 steps by {step} there."
        )
    given = f"values up to {number(numbers['max_input'])}"
    if finding.origin:
        maker = model.producer.get(finding.origin)
        what, key = ("indices", "max_index") if "max_index" in numbers else ("values", "max_origin")
        given = (
            f"values that stem from {what} up to {number(numbers[key])} at "
            f"'{maker.id if maker else finding.origin}'"
        )
    if "max_output" in numbers:
        does = f"cancels {given} down to {number(numbers['max_output'])}"
    elif victim.op_type == "Cast" and model.floats.isdisjoint(victim.outputs):
        does = f"makes integers of {given}"
    else:
        does = f"depends on fine differences in {given}"
    who = victim.op_type if victim is node else f"{node.op_type} feeds '{victim.id}', which"
    return f"{who} {does}; FP16 steps by {step} there, so {_damage(model, finding, 'the result')}."


def _accumulation(model: Model, node: Node, finding: Finding) -> str:
    if "allowance_used" in finding.numbers:
        use = finding.numbers["allowance_used"]
        harm = f"use {percent(use)} of the allowed error" if math.isfinite(use) else "break the outputs"
        return (
            f"{node.op_type} sums {number(finding.numbers['depth'])} terms. A kernel that sums them in FP16 "
            f"would {harm} (emulated)."
        )
    if "engine_error_after" in finding.numbers:
        terms, before, after = finding.numbers.values()
        # The miss may have been of another check, or on an edge sample.
        falls = f"engine's error falls from {number(before)} to {number(after)}"
        effect = falls if after < _NOTABLE_FALL * before else "engine meets the target"
        return (
            f"{node.op_type} sums {number(terms)} terms, and the outputs are sensitive to an FP16 "
            f"accumulator there (emulated). With such sums in FP32, the {effect}."
        )
    depth, on_engine, rounding = (
        number(finding.numbers[key]) for key in ("depth", "engine_error", "local_error")
    )
    return (
        f"{node.op_type} sums {depth} terms and errs by {on_engine} on the engine, where rounding its inputs "
        f"and result explains {rounding}; its kernel accumulates in FP16."
    )


def _unexplained(model: Model, node: Node, finding: Finding) -> str:
    if node.kind is Kind.MOVE:
        return f"{node.op_type} only moves values; FP32 keeps them from being rounded on the way."
    local, on_engine = finding.numbers.get("local_error"), finding.numbers.get("engine_error")
    engine = "" if on_engine is None else f", and by {number(on_engine)} on the engine"
    seen = "" if local is None else f" (alone in FP16 it errs by {number(local)}{engine})"
    later = f"; rounding error is magnified later, at '{finding.victim}'" if finding.victim else ""
    return (
        f"No range or resolution fault shows at the {node.op_type} '{node.id}'{seen}, but the target needs "
        "it in "
        f"FP32{later}."
    )


def _spread(model: Model, node: Node, finding: Finding) -> str:
    group = counted(int(finding.numbers["group_size"]), "node")
    return (
        "No single node is at fault: the model magnifies ordinary rounding. With only one group of "
        f"{group} in FP16, the outputs already err by {number(finding.numbers['group_error'])}."
    )


def _unreached(model: Model, node: Node, finding: Finding) -> str:
    return f"No sample ran this body of '{finding.victim}', so nothing shows that it would be right in FP16."


def _faint_epsilon(model: Model, node: Node, finding: Finding) -> str:
    return f"Rescaled, this norm's epsilon is {number(finding.numbers['smallest'])}, which FP16 cannot hold."


def _builder(model: Model, node: Node, finding: Finding) -> str:
    return f"Even the FP32 engine is wrong where the builder fuses across '{node.id}'."


def _forced(model: Model, node: Node, finding: Finding) -> str:
    return "Forced to FP32 by the user."


def _damage(model: Model, finding: Finding, subject: str) -> str:
    error, victim = (
        finding.numbers["local_error"],
        model.nodes.get(finding.victim or "", model.nodes[finding.node]),
    )
    is_discrete = not model.floats.issuperset(filter(None, victim.outputs))
    if math.isnan(error):
        return f"{subject} becomes NaN"
    if math.isinf(error):
        return f"{subject} changes shape" if is_discrete else f"{subject} becomes infinite"
    share = f"{number(100 * error)}%"
    return f"{share} of {subject} changes" if is_discrete else f"{subject} is off by {share}"


_SOURCES = {
    Fault.CONSTANT: _constant,
    Fault.OVERFLOW: _overflow,
    Fault.UNDERFLOW: _underflow,
    Fault.RESOLUTION: _resolution,
    Fault.ACCUMULATION: _accumulation,
    Fault.SPREAD: _spread,
    Fault.UNEXPLAINED: _unexplained,
    Fault.UNREACHED: _unreached,
    Fault.FAINT_EPSILON: _faint_epsilon,
    Fault.BUILDER: _builder,
    Fault.GIVEN: _forced,
}
