"""Masks: large finite values that reach a softmax, in any spelling, to take some of its inputs out."""

from collections.abc import Collection
from dataclasses import dataclass

import numpy as np
from onnx import numpy_helper

from precbisect.common.formats import FP16
from precbisect.common.signature import Array
from precbisect.graph.model import Model, Node
from precbisect.graph.ops import Trait
from precbisect.graph.schemas import Kind

_ARITHMETIC = (
    "Add",
    "Clip",
    "Div",
    "Log",
    "Max",
    "Min",
    "Mul",
    "Neg",
    "ReduceMax",
    "ScatterND",
    "Sub",
    "Sum",
)
# A mask is made, combined with one or two others, and added.
_LONGEST_CHAIN = 5


@dataclass(frozen=True)
class Mask:
    # The node that reads the constant, or that fills a tensor with it.
    reader: Node
    # From the reader to the Softmaxes, in order.
    nodes: tuple[Node, ...]
    # Whether nothing but those Softmaxes sees its values.
    is_closed: bool
    # Whether the model's inputs decide which places it takes out, so that they can take out a whole row.
    varies: bool
    # Those of the nodes where it ends.
    softmaxes: tuple[Node, ...]


def _is_softmax(model: Model, node: Node) -> bool:
    """In a written-out one, the step that would take infinity from infinity."""
    if node.op_type == "Sub" and (peak := model.producer.get(node.inputs[1])):
        return peak.op_type == "ReduceMax" and peak.inputs[0] == node.inputs[0]
    return node.op_type in ("LogSoftmax", "Softmax")


def constants_of(model: Model, node: Node) -> list[Array]:
    if node.op_type == "ConstantOfShape" and node.outputs[0] in model.floats and node.attribute("value"):
        return [numpy_helper.to_array(node.attribute("value"))]
    return [model.constants[name] for name in node.inputs if name in model.constants and name in model.floats]


def toward_softmaxes(model: Model) -> dict[Node, int]:
    """The nodes that can take a mask to a Softmax, in order, with how much arithmetic lies on the way."""
    steps: dict[Node, int] = {}
    for node in reversed(model.nodes.values()):
        if _is_softmax(model, node) and node.id in model.pinnable and node.id in model.live:
            steps[node] = 0
        elif node.kind is Kind.MOVE or node.op_type in (*_ARITHMETIC, "ConstantOfShape"):
            later = [steps[reader] for reader in model.readers(node) if reader in steps]
            if later and min(later) < _LONGEST_CHAIN:
                steps[node] = min(later) + (node.op_type in _ARITHMETIC)
    return dict(reversed(steps.items()))


def is_huge(values: Array) -> bool:
    return bool((np.isfinite(values) & (np.abs(values) > FP16.largest)).any())


def has_huge_constant(model: Model, node: Node) -> bool:
    return any(map(is_huge, constants_of(model, node)))


def masks(model: Model, values: Collection[str] = ()) -> list[Mask]:
    """Those that start from a constant beyond FP16's range, or from one of these values."""
    steps, found = toward_softmaxes(model), []
    for node in steps:
        given = [name for name in node.inputs if name in values]
        if given or has_huge_constant(model, node):
            found.append(_follow(model, node, steps, any(name in model.varying for name in given)))
    return found


def _follow(model: Model, reader: Node, steps: dict[Node, int], varies: bool) -> Mask:
    nodes, seen, is_closed = [reader], {reader}, True
    for node in nodes:
        if not _is_softmax(model, node):
            others = [r for r in model.readers(node) if not r.has(Trait.MEASURES)]
            is_closed &= all(other in steps for other in others) and model.boundary.isdisjoint(node.outputs)
            nodes += [other for other in others if other in steps and other not in seen]
            seen.update(others)
    # The scores that it is added to vary in any case. What counts is a condition, a factor or an index.
    made = {name for node in nodes for name in node.outputs}
    gates = (
        name
        for node in nodes
        for name in (node.inputs[:1] if node.op_type == "Where" else node.inputs)
        if node.op_type not in ("Add", "Sub", "Sum", "LogSoftmax", "Softmax") and name not in made
    )
    varies |= any(name in model.varying for name in gates)
    nodes = model.in_order(node.id for node in nodes)
    return Mask(reader, tuple(nodes), is_closed, varies, tuple(n for n in nodes if _is_softmax(model, n)))
