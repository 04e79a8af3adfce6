"""Attention that is written out: a product of queries and keys, a scale and a mask, Softmax, a product."""

import math
from collections.abc import Mapping
from dataclasses import dataclass

from precbisect.graph.model import Model, Node
from precbisect.graph.ops import Trait
from precbisect.graph.schemas import Kind

_PRODUCTS = ("MatMul", "Einsum")
_SCORE_OPS = ("Add", "Div", "Max", "Mul", "Sub")
# Between a cache and the scores, these scale the keys, turn them or repeat their heads.
_KEEP_KEYS = ("Div", "Expand", "Identity", "Mul", "Reshape", "Squeeze", "Transpose", "Unsqueeze")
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
    return _comes_from_outside(model, attention.scores.inputs[place[0]])


def path_from_cache(model: Model, product: Node) -> list[Node]:
    """From the Concat that makes the keys to the product, if nothing else reads what lies between."""
    path, place = [product], keys_of(product)
    value = product.inputs[place[0]] if place else ""
    while node := model.producer.get(value):
        if node.op_type == "Concat":
            return [node, *path]
        readers = [reader for reader in model.consumers[value] if reader.kind is not Kind.MEASURE]
        if node.op_type not in _KEEP_KEYS or readers != path[:1] or value in model.boundary:
            break
        path.insert(0, node)
        value = node.inputs[0]
    return []


def appends_own_keys(model: Model, attention: Attention, shapes: Mapping[str, tuple[int, ...]]) -> bool:
    """Whether the keys are a cache with new ones after it, so that the last is one that the model made."""
    path, place = path_from_cache(model, attention.scores), keys_of(attention.scores)
    if not (path and place) or path[1].inputs.count(path[0].outputs[0]) > 1:
        return False

    def is_scalar(value: str) -> bool:
        return (
            math.prod(model.constants[value].shape if value in model.constants else shapes.get(value, (0,)))
            == 1
        )

    axis = place[1]
    for node in path[-2:0:-1]:
        before, after = shapes.get(node.inputs[0], ()), shapes.get(node.outputs[0], ())
        is_scaled = node.op_type in ("Mul", "Div")
        if node.op_type == "Transpose" and after:
            axis = node.attribute("perm", range(len(after))[::-1])[axis] - len(after)
        elif before[axis:] != after[axis:] or (is_scaled and not is_scalar(node.inputs[1])):
            return False
    is_along = path[0].attribute("axis") in (axis, axis + len(shapes.get(path[0].outputs[0], ())))
    return is_along and not _comes_from_outside(model, path[0].inputs[-1])


def _comes_from_outside(model: Model, keys: str) -> bool:
    values = [keys]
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
