"""Normalizations that an exporter has split into single ops: square, reduce, root, divide."""

from dataclasses import dataclass
from typing import Literal

from precbisect.graph.model import Model, Node
from precbisect.graph.schemas import Kind

_ROOTS = ("Sqrt", "Pow")
# What exporters put between the reduction and the scaling: an epsilon, a count, the root and its inverse.
_STATISTIC_OPS = (*_ROOTS, "Add", "Max", "Clip", "Reciprocal", "Mul", "Div")
_LONGEST_STATISTIC = 6


@dataclass(frozen=True)
class Norm:
    kind: Literal["layer", "rms", "l2"]
    square: Node
    # From the mean, if there is one, to the scaling. The gain and bias after it see only small values.
    nodes: frozenset[str]


def split_norms(model: Model) -> list[Norm]:
    norms = []
    for square in (node for node in model.in_order(model.pinnable) if squares(model, node)):
        earlier = _centring(model, square)
        if later := _up_to_scaling(model, square, earlier):
            ids = model.pinnable.intersection(node.id for node in (*earlier, square, *later))
            is_l2 = later[0].op_type == "ReduceSum"
            norms.append(Norm("l2" if is_l2 else "layer" if earlier else "rms", square, ids))
    return norms


def squares(model: Model, node: Node) -> bool:
    if node.op_type == "Pow":
        exponent = model.constants.get(node.inputs[1])
        return exponent is not None and exponent.size == 1 and exponent.item() == 2
    return node.op_type == "Mul" and node.inputs[0] == node.inputs[1]


def _centring(model: Model, square: Node) -> list[Node]:
    """The mean and the Sub that centre what is squared, if they do."""
    node = model.producer.get(_origin(model, square.inputs[0]))
    if node is None or node.op_type != "Sub":
        return []
    means = [feeder for feeder in model.feeders(node) if feeder.op_type == "ReduceMean"]
    return [*means, node] if means else []


def _up_to_scaling(model: Model, square: Node, earlier: list[Node]) -> list[Node]:
    """The nodes after the square, up to the one that scales the squared values by their size. Or none."""
    chain = [n for n in model.readers_past_movers(square) if n.op_type in ("ReduceMean", "ReduceSum")][:1]
    # Some exporters centre the values twice, and some scale them before they subtract the mean.
    scaled = {_origin(model, node.inputs[0]) for node in (square, *earlier)}
    while 0 < len(chain) <= _LONGEST_STATISTIC:
        readers = [node for node in model.readers_past_movers(chain[-1]) if node.kind is not Kind.MEASURE]
        for node in readers:
            if node.op_type in ("Mul", "Div") and (operand := _operand_from(model, node, scaled)) is not None:
                return [*chain, *operand, node] if any(link.op_type in _ROOTS for link in chain) else []
        if len(readers) != 1 or readers[0].op_type not in _STATISTIC_OPS:
            break
        chain += readers
    return []


def _operand_from(model: Model, node: Node, values: set[str]) -> list[Node] | None:
    """If the node reads one of the values: no nodes, or the Sub that it reads it through."""
    for origin in (_origin(model, name) for name in node.inputs):
        if origin in values:
            return []
        feeder = model.producer.get(origin)
        if feeder and feeder.op_type == "Sub" and _origin(model, feeder.inputs[0]) in values:
            return [feeder]
    return None


def _origin(model: Model, value: str) -> str:
    while (node := model.producer.get(value)) and node.kind is Kind.MOVE and node.inputs:
        value = node.inputs[0]
    return value
