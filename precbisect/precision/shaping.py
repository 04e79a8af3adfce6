"""The arithmetic that decides sizes, and tables of indices.

TensorRT works sizes out on the host, in integers or FP32, and FP16 would round any length over 2,048.
Saved plans depend on what is found here, so a change to it needs a new `TYPING_RULES`.
"""

import math
from collections.abc import Iterator

from onnx import TensorProto

from precbisect.graph.model import Model, Node
from precbisect.graph.ops import Trait
from precbisect.graph.schemas import Kind

# The inputs whose values decide an output's shape.
_SIZE_INPUTS = {
    op_type: slots
    for op_types, slots in (
        ("BlackmanWindow ConstantOfShape HammingWindow HannWindow", (0,)),
        ("AffineGrid CenterCropPad DFT Expand OneHot Reshape Split SplitToSequence", (1,)),
        ("Squeeze Tile TopK Unsqueeze Upsample", (1,)),
        ("MaxUnpool", (2,)),
        ("MelWeightMatrix", (0, 1)),
        ("Col2Im", (1, 2)),
        ("Pad STFT", (1, 3)),
        ("Range", (0, 1, 2)),
        ("Resize", (1, 2, 3)),
        ("Slice", (1, 2, 3, 4)),
    )
    for op_type in op_types.split()
}
# The most that a shape tensor holds in TensorRT, and the most axes that floats could be scaling.
_MOST_INTEGERS, _MOST_FLOATS = 64, 8


def shape_arithmetic(model: Model) -> frozenset[str]:
    """The nodes whose results feed a shape. The search stops at a Shape node, and where it meets the data."""
    return frozenset(model.producer[value].id for value in _sizes(model) if value in model.producer)


def index_arithmetic(model: Model) -> frozenset[str]:
    """The nodes that work out whole numbers from constants and sizes alone, such as position buckets.

    Their results often lie exactly on a step, so in FP16 it would matter where each runtime rounds.
    """
    steps = static_roundings(model)
    found = set(steps)
    for node in steps:
        for value in model.floats.intersection(node.inputs) if node.kind is not Kind.MEASURE else ():
            if (producer := model.producer.get(value)) and producer not in found:
                found.add(producer)
                steps.append(producer)
    return model.pinnable.intersection(node.id for node in found)


def static_roundings(model: Model) -> list[Node]:
    """The nodes that make whole numbers of floats which follow from constants and sizes alone."""
    return [n for n in model.nodes.values() if _rounds_off(model, n) and n.inputs[0] not in model.varying]


def _rounds_off(model: Model, node: Node) -> bool:
    if node.op_type == "Cast":
        is_whole = node.outputs[0] not in model.floats and node.attribute("to", 0) != TensorProto.BOOL
        return is_whole and node.inputs[0] in model.floats
    return node.op_type in ("Ceil", "Floor", "Round")


def shape_inputs(model: Model) -> tuple[str, ...]:
    """The model's inputs whose values, not shapes, TensorRT wants a range for."""
    sizes = _sizes(model) - model.floats - model.constants.keys()
    return tuple(name for name in model.graph.inputs if name in sizes)


def _sizes(model: Model) -> set[str]:
    origins = dict(_origins(model))
    data = _data(model, origins)
    frontier = [value for node in model.nodes.values() for value in _size_inputs(node)]
    sizes: set[str] = set()
    for value in frontier:
        if value and value not in sizes and value not in data:
            sizes.add(value)
            frontier += origins.get(value, ())
    return sizes


def _size_inputs(node: Node) -> list[str]:
    if node.proto.domain:
        return []
    # A loop's count is the length of whatever it gathers.
    gathers = node.op_type == "Loop" and len(node.outputs) > len(node.inputs) - 2
    slots = (0,) if gathers else _SIZE_INPUTS.get(node.op_type, ())
    return [node.inputs[slot] for slot in slots if slot < len(node.inputs)]


def _origins(model: Model) -> Iterator[tuple[str, tuple[str, ...]]]:
    """Each value that a node makes, with those whose contents it is made of, in execution order."""
    for node in model.nodes.values():
        if node.op_type == "If" and node.subgraphs:
            branches = zip(*(branch.outputs for branch in node.subgraphs.values()), strict=False)
            yield from zip(node.outputs, branches, strict=False)
        elif node.op_type == "Loop" and node.subgraphs:
            body = node.subgraphs["body"]
            carried = zip(node.inputs[2:], body.outputs[1:], strict=False)
            yield from zip(body.inputs[2:], carried, strict=False)
            yield from zip(node.outputs, zip(body.outputs[1:]), strict=False)
        else:
            inputs = () if node.kind is Kind.MEASURE else node.inputs
            yield from ((value, inputs) for value in node.outputs if value)


def _data(model: Model, origins: dict[str, tuple[str, ...]]) -> set[str]:
    """The values that carry the network's own work, though a count or an index may be drawn from them."""
    bodies = [body for node in model.nodes.values() for body in node.subgraphs.values()]
    given = [*model.constants, *(name for graph in (model.graph, *bodies) for name in graph.inputs)]
    data = {value for value in given if not _is_short(model, value)}
    for value, sources in origins.items():
        node = model.producer.get(value)
        if (node and node.has(Trait.HEAVY)) or not (data.isdisjoint(sources) or _is_short(model, value)):
            data.add(value)
    return data


def _is_short(model: Model, value: str) -> bool:
    most = _MOST_FLOATS if value in model.floats else _MOST_INTEGERS
    if value in model.constants:
        return model.constants[value].size <= most
    if value not in model.types or not (tensor := model.types[value].tensor_type).HasField("shape"):
        return False
    sizes = [dim.dim_value if dim.HasField("dim_value") else -1 for dim in tensor.shape.dim]
    return min(sizes, default=0) >= 0 and math.prod(sizes) <= most
