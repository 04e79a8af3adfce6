"""Writing a quantization into a graph as QuantizeLinear and DequantizeLinear nodes."""

import numpy as np
from onnx import ModelProto, NodeProto, helper, numpy_helper

from precbisect.common.formats import INT8
from precbisect.graph import protos
from precbisect.graph.model import Model
from precbisect.graph.protos import NameSource
from precbisect.precision.quantization import Quantization, weight_of


def insert_qdq(proto: ModelProto, model: Model, quantization: Quantization) -> None:
    """`proto` is a copy of the model's, in which the quantized nodes read FP32.

    Each reader gets a pair of its own, with FP32 scales and a written zero point. TensorRT 8.6 needs that,
    and merges pairs that are alike.
    """
    nodes, body = protos.all_nodes(proto.graph.node), list[NodeProto]()
    node_names = NameSource(node.name for node in nodes)
    names = NameSource([*model.value_names, *(name for node in proto.graph.node for name in node.output)])
    for original in proto.graph.node:
        node = NodeProto()
        node.CopyFrom(original)
        for slot in quantization.inputs.get(node.name, ()):
            scale, axis = quantization.scale_at(model, model.nodes[node.name], slot)
            stem, source = f"{node.name}__{slot}", node.input[slot]
            settings = [names.claim(f"{stem}_scale"), names.claim(f"{stem}_zero")]
            arrays = scale, np.zeros(scale.shape, INT8.dtype)
            proto.graph.initializer.extend(map(numpy_helper.from_array, arrays, settings))
            for op_type, label in (("QuantizeLinear", "quantize"), ("DequantizeLinear", "dequantize")):
                name, result = node_names.claim(f"{stem}_{label}"), names.claim(f"{stem}_{label}d")
                body.append(helper.make_node(op_type, [source, *settings], [result], name, axis=axis or 0))
                source = node.input[slot] = result
        if node.op_type == "Conv" and node.name in quantization.inputs:
            _state_kernel_shape(node, model)
        body.append(node)
    del proto.graph.node[:]
    proto.graph.node.extend(body)


def _state_kernel_shape(conv: NodeProto, model: Model) -> None:
    """ONNX lets it follow from the weights. TensorRT 8's parser needs it once they come from a Q/DQ pair."""
    weight = weight_of(model, model.nodes[conv.name].inputs[1])
    if weight is not None and all(each.name != "kernel_shape" for each in conv.attribute):
        conv.attribute.append(helper.make_attribute("kernel_shape", weight.shape[2:]))
