"""Naming the pattern that a culprit belongs to, and grouping repeats."""

from collections.abc import Sequence

from precbisect.findings import CulpritGroup
from precbisect.graph.model import Model, Node
from precbisect.graph.norms import centring, squares
from precbisect.plan import Culprit
from precbisect.trace.causes import Instance
from precbisect.trace.measures import severity
from precbisect.trace.sentences import FUSED, UNPRUNED, WHOLE_NORM

# A source's op, and what it is called in the singular and the plural.
_NAMES = {
    "Softmax": ("attention Softmax", "attention Softmaxes"),
    "Sin": ("phase", "phases"),
    "Cos": ("phase", "phases"),
    "GridSample": ("sampling grid", "sampling grids"),
}


def group_instances(model: Model, instances: Sequence[Instance]) -> tuple[CulpritGroup, ...]:
    alike: dict[tuple[tuple[str, str], str], list[Instance]] = {}
    for instance in instances:
        alike.setdefault((_pattern(model, instance), instance[0].cause), []).append(instance)
    return tuple(
        CulpritGroup(
            title=_title(members, singular, plural),
            cause=members[0][0].cause,
            reason=max((member[0] for member in members), key=_gravity).reason,
            instances=tuple(members),
        )
        for ((singular, plural), _), members in alike.items()
    )


def _title(members: list[Instance], singular: str, plural: str) -> str:
    # Unexplained nodes that touch form one instance, but none of them stands for the others.
    count = len(members)
    if members[0][0].cause == "unexplained":
        count = sum(culprit.role == "source" for member in members for culprit in member) or count
    near = " near the limit" if all(member[0].role == "headroom" for member in members) else ""
    return f"{count} {plural if count > 1 else singular}{near}"


def _gravity(source: Culprit) -> tuple[float, float]:
    numbers = source.evidence
    return severity(numbers.get("engine_error", numbers.get("local_error"))), numbers.get("max_output", 0.0)


def _pattern(model: Model, instance: Instance) -> tuple[str, str]:
    source, node = instance[0], model.nodes[instance[0].name]
    readers = {reader.op_type for reader in model.readers(node)}
    if source.cause == "forced":
        name = "forced node"
    elif source.reason == WHOLE_NORM.reason:
        return "split-up norm pinned whole", "split-up norms pinned whole"
    elif source.reason == FUSED.reason:
        return "node at a fusion fault", "nodes at a fusion fault"
    elif source.reason == UNPRUNED.reason:
        return "node not tried in FP16", "nodes not tried in FP16"
    elif source.cause == "unexplained":
        name = "unexplained node"
    elif squares(model, node) and "ReduceMean" in readers:
        name = "split-up LayerNorm" if centring(model, node) else "RMSNorm"
    elif squares(model, node) and "ReduceSum" in readers:
        name = "L2 norm"
    elif source.cause == "constant_out_of_range":
        name = "out-of-range constant"
    elif source.cause == "underflow" and node.op_type in ("Add", "Max", "Clip") and _has_scalar(model, node):
        name = "vanishing epsilon"
    elif source.cause == "overflow" and node.op_type in ("MatMul", "Einsum") and _feeds_softmax(model, node):
        name = f"attention score {node.op_type}"
    elif (
        source.cause == "overflow"
        and node.op_type == "Add"
        and model.constants.keys().isdisjoint(node.inputs)
    ):
        name = "residual Add"
    elif node.op_type in _NAMES and (node.op_type != "Softmax" or "MatMul" in _past_movers(model, node)):
        return _NAMES[node.op_type]
    else:
        name = f"{node.op_type} node"
    return name, f"{name}s"


def _has_scalar(model: Model, node: Node) -> bool:
    return any(name in model.constants and model.constants[name].size == 1 for name in node.inputs)


def _feeds_softmax(model: Model, node: Node) -> bool:
    """Whether the node makes attention scores: at most a scale and a mask lie before a Softmax."""
    readers = model.readers_past_movers(node)
    for _ in range(2):
        between = [reader for reader in readers if reader.op_type in ("Mul", "Div", "Add")]
        readers += [later for reader in between for later in model.readers_past_movers(reader)]
    return any(r.op_type == "Softmax" and "MatMul" in _past_movers(model, r) for r in readers)


def _past_movers(model: Model, node: Node) -> set[str]:
    return {reader.op_type for reader in model.readers_past_movers(node)}
