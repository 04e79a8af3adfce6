"""The nodes that make a discrete choice from computed scores, where the last digit can decide."""

from collections.abc import Collection, Iterable, Iterator

from onnx import TensorProto

from precbisect.graph.model import Model, Node
from precbisect.graph.ops import Trait

# With the input that holds the scores.
RANKING = {"ArgMax": 0, "ArgMin": 0, "Hardmax": 0, "TopK": 0, "NonMaxSuppression": 1}
ROUNDING = ("Cast", "Ceil", "Floor", "Round")
_THRESHOLDS = ("Greater", "GreaterOrEqual", "Less", "LessOrEqual", "Sign")
# Their results decide which rows come out, and in what order.
_ORDERING = ("Compress", "NonMaxSuppression", "NonZero", "TopK", "Unique")
_INTEGERS = {getattr(TensorProto, f"{sign}INT{bits}") for sign in ("", "U") for bits in (8, 16, 32, 64)}


def values_after(model: Model, nodes: Iterable[Node]) -> set[str]:
    """Their results, and all whose values depend on those."""
    found = {name for node in nodes for name in node.outputs}
    for node in model.nodes.values():
        ends = (name for body in node.subgraphs.values() for name in body.outputs)
        if not node.has(Trait.MEASURES) and not found.isdisjoint((*node.inputs, *node.captured, *ends)):
            found.update(node.outputs)
    return found - {""}


def outputs_after(model: Model, nodes: Iterable[Node]) -> frozenset[str]:
    return frozenset(values_after(model, nodes).intersection(model.graph.outputs))


def reordered_outputs(model: Model) -> frozenset[str]:
    """Those whose rows may change places."""
    return outputs_after(model, (node for node in model.nodes.values() if node.op_type in _ORDERING))


def last_roundings(model: Model, among: Collection[Node]) -> dict[Node, str]:
    """Those of the nodes that round the very values of an output, with that output."""
    found = {}
    for output in model.graph.outputs:
        node = model.producer.get(output)
        while node and (node.has(Trait.SELECTS) or node.op_type in (*ROUNDING, "Clip")):
            if node in among:
                found[node] = output
            node = model.producer.get(node.inputs[0])
    return found


def choices(model: Model) -> Iterator[Node]:
    """Scores count as computed once they have been through a long sum. Other choices can be made exactly."""
    summing = (n for n in model.nodes.values() if n.has(Trait.HEAVY | Trait.SUMS))
    scores = values_after(model, summing) & model.varying & model.floats
    for node in model.in_order(model.live):
        # As in keeping the values that equal their neighbourhood's maximum.
        picks_peaks = node.op_type == "Equal" and scores.issuperset(node.inputs)
        is_choice = (
            picks_peaks or node.op_type in (*RANKING, *ROUNDING, *_THRESHOLDS)
        ) and not node.proto.domain
        if is_choice and (node.op_type != "Cast" or node.attribute("to") in _INTEGERS):
            read = [node.inputs[RANKING[node.op_type]]] if node.op_type in RANKING else node.inputs
            if not scores.isdisjoint(read):
                yield node
