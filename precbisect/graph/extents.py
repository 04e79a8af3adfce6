"""What tells an input that is too small for a model from one in which it finds nothing."""

from onnx import ModelProto, TensorProto, helper

from precbisect.common.signature import Shape
from precbisect.graph.model import Model, Node
from precbisect.graph.protos import NameSource

_SIZED_BY_VALUES = ("Compress", "Loop", "NonMaxSuppression", "NonZero", "Unique")


def sized_by_values(model: Model) -> set[str]:
    """The tensors that may be empty because of what the inputs hold."""
    found: set[str] = set()
    for node in model.nodes.values():
        read = (*node.inputs, *(name for inner in node.subgraphs.values() for name in inner.outputs))
        if node.op_type in _SIZED_BY_VALUES or not found.isdisjoint(read):
            found.update(filter(None, node.outputs))
    return found


def expose_pooled_shapes(model: Model, proto: ModelProto) -> dict[str, Node]:
    """Add the shape of what each pooling node of the main graph reads as an output. Return those outputs."""
    names = NameSource(model.value_names)
    pools = {}
    for node in model.graph.nodes:
        if node.op_type.endswith("Pool") and not node.proto.domain and node.attribute("kernel_shape"):
            name = names.claim(f"{node.inputs[0]}__shape")
            proto.graph.node.append(helper.make_node("Shape", node.inputs[:1], [name]))
            proto.graph.output.append(helper.make_tensor_value_info(name, TensorProto.INT64, None))
            pools[name] = node
    return pools


def window_fits(pool: Node, shape: Shape) -> bool:
    """ONNX gives no result for a window that is larger than its input, but ONNX Runtime may make one up."""
    if pool.attribute("auto_pad", b"").startswith(b"SAME"):
        return True
    kernel = pool.attribute("kernel_shape")
    pads, dilations = pool.attribute("pads") or [0] * 2 * len(kernel), pool.attribute("dilations")
    return all(
        size + sum(pads[axis :: len(kernel)]) > (kernel[axis] - 1) * (dilations[axis] if dilations else 1)
        for axis, size in enumerate(shape[2:])
    )
