"""What a builder makes one kernel of: a product, its bias or batch norm, and a Conv's activation.

A kernel has one precision. Where constraints split it, TensorRT 8.6 may ignore them or fail to build.
"""

from collections.abc import Collection, Iterator

from precbisect.graph.model import Model, Node
from precbisect.graph.ops import Trait
from precbisect.graph.schemas import Kind

_ACTIVATIONS = ("Clip", "Elu", "HardSigmoid", "LeakyRelu", "Relu", "Sigmoid", "Softplus", "Tanh")


def kernels(model: Model) -> Iterator[list[Node]]:
    """Each begins with its product."""
    for product in (node for node in model.nodes.values() if node.has(Trait.PRODUCT)):
        is_conv, nodes = product.op_type.startswith("Conv"), [product]
        affine = ("Add", "Sub", "Mul", "Div", "BatchNormalization") if is_conv else ("Add",)
        while (node := _next_step(model, nodes[-1])) and node.op_type in affine:
            nodes.append(node)
        if node and is_conv and node.op_type in _ACTIVATIONS:
            nodes.append(node)
        if nodes[1:] and model.pinnable.issuperset(node.id for node in nodes):
            yield nodes


def _next_step(model: Model, node: Node) -> Node | None:
    """The only reader of the node's result, if that reads nothing else but constants."""
    readers = [reader for reader in model.readers(node) if reader.kind is not Kind.MEASURE]
    if len(readers) != 1 or node.outputs[0] in model.boundary:
        return None
    return readers[0] if model.varying.intersection(readers[0].inputs) == {node.outputs[0]} else None


def unpinned_in_same_kernel(
    model: Model, pins: Collection[str], *, every_split: bool = False
) -> dict[str, str]:
    """The nodes that these pins must take with them, each with such a pin.

    Without `every_split`, only for the split that is known to fail: a pinned Conv before a step in FP16.
    """
    rest: dict[str, str] = {}
    for nodes in kernels(model):
        pinned = [node for node in nodes if node.id in pins]
        if pinned and (every_split or (nodes[0] in pinned and nodes[0].op_type.startswith("Conv"))):
            rest |= {node.id: pinned[0].id for node in nodes if node not in pinned}
    return rest
