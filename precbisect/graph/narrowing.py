"""The FP32 model that TensorRT's parser makes of one that computes in FP64.

TensorRT has no FP64, and is as free to run such a node in FP16 as any other. So the node must be traced and
pinned like any other. All nodes keep their ids, and FP64 inputs and outputs get a Cast each.
"""

from onnx import TensorProto, defs

from precbisect.graph import protos
from precbisect.graph.model import Model
from precbisect.graph.ops import Trait
from precbisect.graph.retyping import cast_inputs_and_outputs, convert_constants, convert_types
from precbisect.graph.schemas import element_type

# Plans with older typing rules were proved with their FP64 nodes as authored.
NARROWS_FROM_RULES = 3
_WIDE = (TensorProto.DOUBLE,)


def can_be_narrowed(model: Model) -> bool:
    """Whether it computes in FP64, and no plugin or BitCast depends on that very type."""
    nodes = [
        node
        for node in model.nodes.values()
        if any(element_type(model.types, name) in _WIDE for name in (*node.inputs, *node.outputs))
    ]
    if any(node.op_type == "BitCast" or not defs.has(node.op_type, node.proto.domain) for node in nodes):
        return False
    return any(not node.has(Trait.PLUMBING) for node in nodes)


def narrow_to_fp32(model: Model) -> Model:
    proto = protos.copy_of(model.proto)
    weights, _ = convert_constants(proto, model.weights, _WIDE)
    convert_types(proto, _WIDE)
    cast_inputs_and_outputs(model, proto.graph, _WIDE)
    return Model(model.identity, proto, weights, model.files, with_fp64=model)
