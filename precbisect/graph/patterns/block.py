"""Repeated blocks. A *part* is the nodes that have the same place in every block."""

import statistics
from collections.abc import Hashable, Iterable

from precbisect.graph.model import Model, Node
from precbisect.graph.ops import Trait

# With fewer blocks, one of them is no small share of the model.
_FEWEST_BLOCKS = 4


def parts_of(model: Model, names: Iterable[str]) -> list[frozenset[str]]:
    """Group nodes by their own and their neighbours' ops and weights. Earlier parts come first."""
    alike: dict[Hashable, set[str]] = {}
    for node in model.in_order(names):
        alike.setdefault(_place(model, node), set()).add(node.id)
    return list(map(frozenset, alike.values()))


def in_every_block(model: Model, names: Iterable[str]) -> frozenset[str]:
    """These nodes, and all that have the place of one of them."""
    wanted = set(names)
    return frozenset[str]().union(*(part for part in parts_of(model, model.live) if part & wanted))


def outer_blocks(model: Model) -> list[frozenset[str]]:
    """The shortest start of the main graph, and the shortest end, that have one node of every repeated part.

    Each reaches on to the next product, so that no repeated node is at its edge. One that would be
    half of the model is left out.
    """
    nodes = [node for node in model.graph.nodes if node.id in model.live]
    computing = {
        n.id: at for at, n in enumerate(nodes) if n.id in model.pinnable and n.outputs[0] in model.varying
    }
    parts = [part for part in parts_of(model, computing) if len(part) >= _FEWEST_BLOCKS]
    if not parts:
        return []
    # A part that some blocks lack would only make the cuts longer.
    blocks = statistics.mode(map(len, parts))
    parts = [part for part in parts if len(part) >= blocks]
    products = [at for at, node in enumerate(nodes) if node.has(Trait.PRODUCT)]
    first = max(min(map(computing.__getitem__, part)) for part in parts)
    last = min(max(map(computing.__getitem__, part)) for part in parts)
    start = nodes[: next((at for at in products if at > first), len(nodes)) + 1]
    end = nodes[next((at for at in reversed(products) if at < last), 0) :]
    return [frozenset(node.id for node in cut) for cut in (start, end) if 2 * len(cut) < len(nodes)]


def is_stream(model: Model, node: Node) -> bool:
    """Whether it adds one computed tensor to another, as each block does to a residual stream."""
    return node.op_type in ("Add", "Sub", "Sum") and all(name in model.varying for name in node.inputs)


def _place(model: Model, node: Node) -> Hashable:
    def kind(node: Node) -> Hashable:
        weights = (model.constant(name) for name in node.inputs if node.has(Trait.PRODUCT))
        return node.op_type, tuple(values.shape for values in weights if values is not None)

    before = tuple(
        kind(feeder) for feeder in model.feeders(node) if model.constant(feeder.outputs[0]) is None
    )
    return kind(node), before, frozenset(reader.op_type for reader in model.readers(node))
