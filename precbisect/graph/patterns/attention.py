"""Attention that is written out: a product of queries and keys, a scale and a mask, Softmax, a product."""

from dataclasses import dataclass

from precbisect.graph.model import Model, Node
from precbisect.graph.schemas import Kind

_PRODUCTS = ("MatMul", "Einsum")
_SCORE_OPS = ("Add", "Div", "Max", "Mul", "Sub")
# A scale, a bias and two masks.
_LONGEST_CHAIN = 4


@dataclass(frozen=True)
class Attention:
    # From the product that makes the scores to the Softmax, with the nodes that only move them.
    path: tuple[Node, ...]

    @property
    def scores(self) -> Node:
        return self.path[0]

    @property
    def softmax(self) -> Node:
        return self.path[-1]


def attentions(model: Model) -> list[Attention]:
    softmaxes = (node for node in model.nodes.values() if node.op_type == "Softmax")
    weighing = (s for s in softmaxes if any(r.op_type in _PRODUCTS for r in model.readers_past_movers(s)))
    return [Attention(path) for softmax in weighing if (path := _path_from_scores(model, softmax))]


def _path_from_scores(model: Model, softmax: Node) -> tuple[Node, ...]:
    paths: list[tuple[Node, ...]] = [(softmax,)]
    seen = {softmax}
    for path in paths:
        for feeder in (feeder for feeder in model.feeders(path[0]) if feeder not in seen):
            seen.add(feeder)
            if feeder.op_type in _PRODUCTS:
                return (feeder, *path)
            has_room = sum(node.kind is Kind.COMPUTE for node in path) <= _LONGEST_CHAIN
            if feeder.kind is Kind.MOVE or (feeder.op_type in _SCORE_OPS and has_room):
                paths.append((feeder, *path))
    return ()
