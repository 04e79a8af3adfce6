"""Repeated blocks. A *part* is the nodes that have the same place in every block."""

from collections.abc import Hashable, Iterable

from precbisect.graph.model import Model, Node


def parts_of(model: Model, names: Iterable[str]) -> list[frozenset[str]]:
    """Group nodes by their own and their neighbours' ops, in the order of each part's first node."""
    alike: dict[Hashable, set[str]] = {}
    for node in model.in_order(names):
        alike.setdefault(_place(model, node), set()).add(node.id)
    return list(map(frozenset, alike.values()))


def is_stream(model: Model, node: Node) -> bool:
    """Whether it adds one computed tensor to another, as each block does to a residual stream."""
    return node.op_type in ("Add", "Sub", "Sum") and all(name in model.varying for name in node.inputs)


def _place(model: Model, node: Node) -> Hashable:
    before = tuple(feeder.op_type for feeder in model.feeders(node))
    return node.op_type, before, frozenset(reader.op_type for reader in model.readers(node))
