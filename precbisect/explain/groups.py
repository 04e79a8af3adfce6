"""Naming the pattern that a culprit belongs to, and grouping repeats."""

from collections.abc import Mapping, Sequence

from precbisect.diagnose.findings import Fault
from precbisect.diagnose.measures import severity
from precbisect.explain.culprits import Instance
from precbisect.explain.remedies import remedy
from precbisect.graph.model import Model
from precbisect.graph.patterns.attention import attentions
from precbisect.graph.patterns.mask import masks
from precbisect.graph.patterns.norm import split_norms
from precbisect.graph.schemas import Kind
from precbisect.plan.schema import Culprit
from precbisect.results.records import CulpritGroup

# In each name, "#" stands where the plural has its s.
_BY_FAULT = {
    Fault.SPLIT_NORM: "split-up norm# pinned whole",
    Fault.FUSION: "node# at a fusion fault",
    Fault.UNTRIED: "node# not tried in FP16",
    Fault.UNREACHED: "unreached branch#",
    Fault.MASK: "mask# that could give NaN",
    Fault.GUARD: "vanishing epsilon#",
    Fault.EXPONENTIAL: "steep exponential#",
    Fault.PHASE: "phase#",
    Fault.SATURATED: "saturating score#",
    Fault.BIAS: "large last bias#",
    Fault.CARRIED: "state update#",
    Fault.MARGIN: "node# pinned for margin",
}
_BY_CAUSE = {"forced": "forced node#", "unexplained": "unexplained node#"}
_BY_OP = {"Sin": "phase#", "Cos": "phase#", "GridSample": "sampling grid#"}
_NORMS = {"layer": "split-up LayerNorm#", "rms": "RMSNorm#", "l2": "L2 norm#"}


def group_instances(model: Model, instances: Sequence[Instance]) -> tuple[CulpritGroup, ...]:
    places = {norm.square.id: _NORMS[norm.kind] for norm in split_norms(model)}
    mask_movers = {node.id for mask in masks(model) for node in mask.nodes if node.kind is Kind.MOVE}
    for attention in attentions(model):
        places[attention.scores.id] = f"attention score {attention.scores.op_type}#"
        places[attention.softmax.id] = "attention Softmax#"
        mask_movers -= {node.id for node in attention.path}
    alike: dict[tuple[str, str, bool], list[tuple[Culprit, ...]]] = {}
    remedies: dict[tuple[str, str, bool], str] = {}
    for instance in instances:
        source, *others = instance.culprits
        name = _BY_FAULT.get(instance.fault) or _pattern(model, source, places)
        if source.cause != "constant_out_of_range":
            # A mask is in FP32 beside pinned scores, but has no part in their fault.
            others = [other for other in others if other.name not in mask_movers]
        kind = name, source.cause, source.role == "precaution"
        alike.setdefault(kind, []).append((source, *others))
        remedies[kind] = remedy(instance.fault, name.replace("#", ""), source.cause)
    return tuple(
        CulpritGroup(
            title=_title(members, kind[0]),
            cause=members[0][0].cause,
            reason=max((member[0] for member in members), key=_gravity).reason,
            instances=tuple(members),
            remedy=remedies[kind],
        )
        for kind, members in alike.items()
    )


def _title(members: list[tuple[Culprit, ...]], name: str) -> str:
    # Unexplained nodes that touch form one instance, but none of them stands for the others.
    count = len(members)
    if members[0][0].cause == "unexplained":
        count = sum(culprit.role == "source" for member in members for culprit in member) or count
    is_near = all(member[0].role == "headroom" for member in members) and name not in _BY_FAULT.values()
    ending = "" if count == 1 else "es" if any(end in name for end in ("x#", "ch#", "s#")) else "s"
    return f"{count} {name.replace('#', ending)}{' near the limit' * is_near}"


def _gravity(source: Culprit) -> tuple[float, float]:
    numbers = source.evidence
    return severity(numbers.get("engine_error", numbers.get("local_error"))), numbers.get("max_output", 0.0)


def _pattern(model: Model, source: Culprit, places: Mapping[str, str]) -> str:
    node = model.nodes[source.name]
    sizes = [model.constants[name].size for name in node.inputs if name in model.constants]
    if name := _BY_CAUSE.get(source.cause) or places.get(node.id):
        return name
    if source.cause == "constant_out_of_range":
        return "out-of-range constant#"
    if "min_output" in source.evidence:
        return "common offset#"
    if "max_index" in source.evidence:
        return "index calculation#"
    if source.cause == "underflow" and node.op_type in ("Add", "Max", "Clip") and 1 in sizes:
        return "vanishing epsilon#"
    if source.cause == "overflow" and node.op_type == "Add" and not sizes:
        return "residual Add#"
    return _BY_OP.get(node.op_type, f"{node.op_type} node#")
