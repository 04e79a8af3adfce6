"""Attention that is written out: a product of queries and keys, a scale and a mask, Softmax, a product."""

from dataclasses import dataclass

from precbisect.graph.model import Model, Node
from precbisect.graph.ops import Trait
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


def may_hide_leftovers(model: Model, attention: Attention) -> bool:
    """Whether inputs decide which keys count, and the others are whatever the caller left there.

    No sample says what those hold, as in a cache's unused slots. Keys that the model projects, normalizes or
    gives a bias are alike in every place.
    """
    along = {name for node in attention.path for name in node.outputs}
    masking = (node for node in attention.path if node.op_type in ("Add", "Sub", "Where"))
    others = {name for node in masking for name in node.inputs} - along
    if not (place := keys_of(attention.scores)) or model.varying.isdisjoint(others):
        return False
    values = [attention.scores.inputs[place[0]]]
    for value in values:
        if (node := model.producer.get(value)) is None or node.subgraphs:
            return True
        adds_bias = node.op_type in ("Add", "Sub") and not model.varying.issuperset(node.inputs)
        if not (adds_bias or node.has(Trait.PRODUCT | Trait.NORMALIZES)):
            values += sorted(model.varying.intersection(node.inputs).intersection(model.floats) - {*values})
    return False


def keys_of(product: Node) -> tuple[int, int] | None:
    """The input that holds the keys, and its axis that becomes the last of the scores."""
    if product.op_type == "MatMul":
        return 1, -1
    operands, _, result = product.attribute("equation").decode().replace(" ", "").partition("->")
    terms = [term.rpartition(".")[2] for term in operands.split(",")]
    holders = [slot for slot, term in enumerate(terms) if result[-1:].isalpha() and result[-1] in term]
    if len(holders) != 1 or operands.count(result[-1]) != 1:
        return None
    return holders[0], terms[holders[0]].index(result[-1]) - len(terms[holders[0]])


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
