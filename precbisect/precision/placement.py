"""Where Q/DQ nodes go, so that TensorRT can make INT8 kernels of what lies between them.

A pair in the wrong place splits a kernel, and makes the engine slower than FP16. So they go on the inputs of
products, never on their results, and on the few other inputs that a kernel around a product needs in INT8.
"""

import math
from collections.abc import Collection, Iterator, Mapping

from precbisect.common.signature import Shape
from precbisect.graph.model import Model, Node
from precbisect.graph.schemas import Kind
from precbisect.precision.quantization import channel_axis, weight_of

Inputs = dict[str, tuple[int, ...]]
# What a builder fuses into the kernel before it, or runs on INT8 values as they are.
FUSES = (
    *("Add", "Sub", "Mul", "Div", "BatchNormalization", "MaxPool"),
    *("Clip", "Elu", "Erf", "Gelu", "HardSigmoid", "HardSwish", "LeakyRelu", "Relu", "Sigmoid", "Tanh"),
)
_AVERAGES = ("AveragePool", "GlobalAveragePool", "ReduceMean")
# A product that is narrower on any side is no faster in INT8.
_NARROWEST = 16
# A depthwise Conv has a fast INT8 kernel only for multiples of so many channels, and a window this wide.
_DEPTHWISE_CHANNELS, _DEPTHWISE_WINDOW = 8, 3


def place(
    model: Model, shapes: Mapping[str, Shape], excluded: Collection[str], growth: float = 1
) -> list[Inputs]:
    """Groups of nodes that are in INT8 together: the products that read one tensor, and their neighbours.

    In the engine, a matrix product has `growth` times the rows that it has in `shapes`.
    """
    groups: dict[str, Inputs] = {}
    owners: dict[str, Inputs] = {}
    eligible = (model.live & model.pinnable).difference(excluded)
    nodes = [node for node in model.graph.nodes if node.id in eligible]
    for node in (node for node in nodes if _gains_from_int8(model, node, shapes, growth)):
        owners[node.id] = groups.setdefault(node.inputs[0], {})
        owners[node.id][node.id] = (0, 1)
    for node in nodes:
        for product, slots in _needed_by_kernel(model, node, owners, groups.keys(), shapes):
            owners[product][node.id] = slots
    return list(groups.values())


def _gains_from_int8(model: Model, node: Node, shapes: Mapping[str, Shape], growth: float) -> bool:
    if not node.inputs[1:] or (axis := channel_axis(model, node, 1)) is None or node.proto.domain:
        return False
    weight, given = weight_of(model, node.inputs[1]), shapes.get(node.inputs[0], ())
    if weight is None or node.inputs[0] not in model.varying or weight.shape[axis] == 0:
        return False
    group: int = node.attribute("group", 1)
    if node.op_type in ("MatMul", "Gemm"):
        rows = growth * math.prod(given) // max(weight.size // weight.shape[axis], 1)
        return weight.ndim == 2 and min(*weight.shape, rows) >= _NARROWEST
    if node.op_type == "ConvTranspose":
        return group == 1 and min(weight.shape[:2]) >= _NARROWEST
    if group > 1 and weight.shape[1] == 1:
        return group % _DEPTHWISE_CHANNELS == 0 and max(weight.shape[2:]) >= _DEPTHWISE_WINDOW
    # A Conv on one pixel of each image, as in squeeze and excite, is a matrix times a few vectors.
    return weight.shape[0] >= _NARROWEST and math.prod(given[2:]) > 1


def _needed_by_kernel(
    model: Model, node: Node, products: Collection[str], read: Collection[str], shapes: Mapping[str, Shape]
) -> Iterator[tuple[str, tuple[int, ...]]]:
    """The INT8 Conv, if any, for whose sake this node has inputs in INT8, and those inputs."""
    if node.op_type in _AVERAGES and (source := _conv_before(model, node.inputs[0], products)):
        # A ReduceMean is a pool if it leaves one value for each channel.
        given, result = (shapes.get(name, ()) for name in (node.inputs[0], node.outputs[0]))
        if node.op_type != "ReduceMean" or (result[:2] == given[:2] and math.prod(result[2:]) == 1):
            yield source, (0,)
    if node.op_type not in ("Add", "Mul") or not model.varying.issuperset(node.inputs):
        return
    sources = [_conv_before(model, name, products) for name in node.inputs]
    if node.op_type == "Add" and shapes.get(node.inputs[0]) == shapes.get(node.inputs[1]):
        # A residual Add joins the kernel of one input. The other is the skip, if possible INT8 already.
        own = [at for at in (0, 1) if sources[at] and node.inputs[at] not in read]
        if own and node.inputs[0] != node.inputs[1]:
            yield sources[own[0]], (1 - own[0],)
    elif node.op_type == "Mul" and any(sources):
        # Squeeze and excite: a feature map times one gate for each channel, between two Convs.
        is_gate = sorted(math.prod(shapes.get(name, ())[2:]) == 1 for name in node.inputs) == [False, True]
        if is_gate and (reader := next((r for r in model.readers(node) if r.id in products), None)):
            yield reader.id, (0, 1)


def _conv_before(model: Model, value: str, products: Collection[str]) -> str:
    """The INT8 Conv whose kernel makes this value, or an empty name."""
    while (node := model.producer.get(value)) and node.op_type in FUSES:
        value = next((name for name in node.inputs if name in model.varying), "")
    return node.id if node and node.id in products and node.op_type.startswith("Conv") else ""


def in_int8_kernels(model: Model, quantized: Collection[str], pins: Collection[str]) -> frozenset[str]:
    """The quantized nodes, and those that a builder fuses with them. A Cast among these would part them."""
    found, values = set(quantized), set[str]()
    for node in model.graph.nodes:
        given = model.varying.intersection(node.inputs) & model.floats
        is_joined = node.op_type in FUSES or node.op_type == "Concat"
        if is_joined and given and given <= values and node.id not in pins and node.kind is not Kind.FIXED:
            found.add(node.id)
        values.update(node.outputs if node.id in found else ())
    return frozenset(found)
