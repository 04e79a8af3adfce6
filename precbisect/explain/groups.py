"""Naming the pattern that a culprit belongs to, and grouping repeats."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from precbisect.diagnose.measures import severity
from precbisect.explain.culprits import Instance
from precbisect.explain.patterns import NAMES_ITS_CAUSE, PATTERN_OF_FAULT, PER_OP_TYPE, Pattern, counted_name
from precbisect.explain.phrases import sources
from precbisect.explain.remedies import remedy
from precbisect.graph.model import Model
from precbisect.graph.patterns.attention import attentions
from precbisect.graph.patterns.mask import masks
from precbisect.graph.patterns.norm import split_norms
from precbisect.graph.schemas import Kind
from precbisect.plan.schema import Cause, Culprit
from precbisect.results.records import CulpritGroup

_BY_CAUSE = {
    "forced": Pattern.FORCED,
    "magnified_rounding": Pattern.SPREAD,
    "unexplained": Pattern.UNEXPLAINED,
}
_BY_OP = {"Sin": Pattern.PHASE, "Cos": Pattern.PHASE, "GridSample": Pattern.SAMPLING_GRID}
_NORMS = {"layer": Pattern.SPLIT_LAYER_NORM, "rms": Pattern.RMS_NORM, "l2": Pattern.L2_NORM}


class _GroupKey(NamedTuple):
    pattern: Pattern
    # Empty unless the pattern is grouped by op type.
    op_type: str
    cause: Cause
    is_precaution: bool


def group_instances(model: Model, instances: Sequence[Instance]) -> tuple[CulpritGroup, ...]:
    places = {norm.square.id: _NORMS[norm.kind] for norm in split_norms(model)}
    mask_movers = {node.id for mask in masks(model) for node in mask.nodes if node.kind is Kind.MOVE}
    for attention in attentions(model):
        places[attention.scores.id] = Pattern.ATTENTION_SCORES
        places[attention.softmax.id] = Pattern.ATTENTION_SOFTMAX
        mask_movers -= {node.id for node in attention.path}
    alike: dict[_GroupKey, list[tuple[Culprit, ...]]] = {}
    for instance in instances:
        source, *others = instance.culprits
        pattern = PATTERN_OF_FAULT.get(instance.fault) or _pattern(model, source, places)
        if source.cause != "constant_out_of_range":
            # A mask is in FP32 beside pinned scores, but has no part in their fault.
            others = [other for other in others if other.name not in mask_movers]
        op_type = source.op_type if pattern in PER_OP_TYPE else ""
        key = _GroupKey(pattern, op_type, source.cause, source.role == "precaution")
        alike.setdefault(key, []).append((source, *others))
    return tuple(
        CulpritGroup(
            title=_title(key, members),
            cause=key.cause,
            reason=max((member[0] for member in members), key=_damage).reason,
            instances=tuple(members),
            remedy=remedy(key.pattern, key.cause),
            title_names_cause=key.pattern in NAMES_ITS_CAUSE,
        )
        for key, members in alike.items()
    )


def _title(key: _GroupKey, members: list[tuple[Culprit, ...]]) -> str:
    count = len(sources(key.cause, members))
    is_near = all(m[0].role == "headroom" for m in members) and key.pattern not in PATTERN_OF_FAULT.values()
    return counted_name(key.pattern, count, key.op_type) + " near FP16's limit" * is_near


def _damage(source: Culprit) -> tuple[float, float]:
    numbers = source.evidence
    error = numbers.get("engine_error", numbers.get("local_error", numbers.get("group_error")))
    return severity(error), numbers.get("max_output", 0.0)


def _pattern(model: Model, source: Culprit, places: Mapping[str, Pattern]) -> Pattern:
    node = model.nodes[source.name]
    sizes = [model.constants[name].size for name in node.inputs if name in model.constants]
    if pattern := _BY_CAUSE.get(source.cause) or places.get(node.id):
        return pattern
    if source.cause == "constant_out_of_range":
        return Pattern.CONSTANT
    if "min_output" in source.evidence:
        return Pattern.COMMON_OFFSET
    if "max_index" in source.evidence:
        return Pattern.INDEX_CALCULATION
    if source.cause == "underflow" and node.op_type in ("Add", "Max", "Clip") and 1 in sizes:
        return Pattern.EPSILON
    if source.cause == "overflow" and node.op_type == "Add" and not sizes:
        return Pattern.RESIDUAL_ADD
    return _BY_OP.get(node.op_type, Pattern.OTHER)
