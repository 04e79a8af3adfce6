"""Masks: finite constants beyond FP16's range that reach a Softmax, to take some of its inputs out."""

from dataclasses import dataclass

import numpy as np
from onnx import numpy_helper

from precbisect.graph.formats import LARGEST
from precbisect.graph.model import Model, Node
from precbisect.graph.ops import Trait
from precbisect.graph.schemas import Kind
from precbisect.signature import Array

_ARITHMETIC = ("Add", "Div", "Max", "Min", "Mul", "Neg", "Sub")
# A mask is made, combined with one or two others, and added.
_LONGEST_CHAIN = 5


@dataclass(frozen=True)
class Mask:
    # The node that reads the constant, or that fills a tensor with it.
    reader: Node
    # The least magnitude among its values that do not fit.
    size: float
    # From the reader to the Softmaxes, in order.
    nodes: tuple[Node, ...]
    # Whether nothing but those Softmaxes sees its values.
    is_closed: bool
    # Whether the model's inputs decide which places it takes out, so that they can take out a whole row.
    varies: bool

    @property
    def softmaxes(self) -> list[Node]:
        return [node for node in self.nodes if node.op_type == "Softmax"]


def constants_of(model: Model, node: Node) -> list[Array]:
    if node.op_type == "ConstantOfShape" and node.outputs[0] in model.floats and node.attribute("value"):
        return [numpy_helper.to_array(node.attribute("value"))]
    return [model.constants[name] for name in node.inputs if name in model.constants and name in model.floats]


def masks(model: Model) -> list[Mask]:
    # For each node that leads to a Softmax, how much arithmetic lies on the way.
    steps: dict[Node, int] = {}
    for node in reversed(model.nodes.values()):
        if node.op_type == "Softmax":
            steps[node] = 0
        elif node.kind is Kind.MOVE or node.op_type in (*_ARITHMETIC, "ConstantOfShape"):
            later = [steps[reader] for reader in model.readers(node) if reader in steps]
            if later and min(later) < _LONGEST_CHAIN:
                steps[node] = min(later) + (node.op_type in _ARITHMETIC)
    found = []
    for node in model.in_order(node.id for node in steps):
        sizes = [np.abs(v[np.isfinite(v) & (np.abs(v) > LARGEST)]) for v in constants_of(model, node)]
        if least := min((float(each.min()) for each in sizes if each.size), default=0.0):
            found.append(_follow(model, node, least, steps))
    return found


def _follow(model: Model, reader: Node, size: float, steps: dict[Node, int]) -> Mask:
    nodes, is_closed = [reader], True
    for node in nodes:
        if node.op_type != "Softmax":
            others = [r for r in model.readers(node) if not r.has(Trait.MEASURES)]
            is_closed &= all(other in steps for other in others) and model.boundary.isdisjoint(node.outputs)
            nodes += [other for other in others if other in steps and other not in nodes]
    # The scores that it is added to vary in any case. What counts is a condition, a factor or an index.
    made = {name for node in nodes for name in node.outputs}
    gates = (
        name
        for node in nodes
        for name in (node.inputs[:1] if node.op_type == "Where" else node.inputs)
        if node.op_type not in ("Add", "Sub", "Softmax") and name not in made
    )
    varies = any(name in model.varying for name in gates)
    return Mask(reader, size, tuple(model.in_order(node.id for node in nodes)), is_closed, varies)
