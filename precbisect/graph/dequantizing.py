"""The float model inside one that has Q/DQ nodes, and where those nodes were."""

import numpy as np
from onnx import ModelProto

from precbisect.common.signature import Array
from precbisect.errors import ModelError
from precbisect.graph import protos
from precbisect.graph.editing import Editor
from precbisect.graph.model import Model, Node, QuantizedInput

_QUANTIZE, _DEQUANTIZE = "QuantizeLinear", "DequantizeLinear"
_HOW_TO_EXPORT = (
    "Export it with Q/DQ nodes that are signed 8-bit and symmetric. For ONNX Runtime's quantize_static, that "
    "is quant_format=QuantFormat.QDQ, activation_type=QuantType.QInt8, weight_type=QuantType.QInt8 and "
    "extra_options={'ActivationSymmetric': True}. Or give the FP32 model, with --precision int8."
)


def is_quantized(proto: ModelProto, name: str) -> bool:
    """Whether it has Q/DQ nodes. Other forms of quantization are refused."""
    found = False
    for node in protos.all_nodes(proto.graph.node):
        is_qdq = node.op_type in (_QUANTIZE, _DEQUANTIZE)
        is_integer_op = node.op_type.startswith(("QLinear", "QGemm", "DynamicQuantize")) or (
            node.op_type.startswith(("MatMulInteger", "ConvInteger", "MatMulNBits"))
        )
        if is_integer_op or (not is_qdq and node.op_type.endswith((_QUANTIZE, _DEQUANTIZE))):
            raise ModelError(
                f"'{name}' is quantized with a {node.op_type} ('{node.name}'), which cannot be built in "
                f"INT8. {_HOW_TO_EXPORT}"
            )
        found |= is_qdq
    return found


def dequantize(model: Model) -> Model:
    """Weights that were stored as integers become the floats that they stand for."""
    editor, found = Editor(model), []
    for node in (node for node in model.nodes.values() if node.op_type == _QUANTIZE):
        _require_readable(model, node)
        readers = model.readers(node)
        if node.outputs[0] in model.boundary or any(reader.op_type != _DEQUANTIZE for reader in readers):
            raise _refusal(model, node, "is not followed at once by a DequantizeLinear")
    for node in (node for node in model.nodes.values() if node.op_type == _DEQUANTIZE):
        scale, axis = _require_readable(model, node), node.attribute("axis", 1)
        stored, quantize = model.constant(node.inputs[0]), model.producer.get(node.inputs[0])
        if stored is not None:
            axis %= max(stored.ndim, 1)
            spread = (
                scale.reshape(-1, *[1] * (stored.ndim - axis - 1)) if scale.size > 1 else scale.reshape(())
            )
            source = editor.stored(f"{node.outputs[0]}__float", stored.astype(np.float32) * spread)
        elif quantize and quantize.op_type == _QUANTIZE:
            source = _source_of(model, quantize)
            if not np.array_equal(model.constant(quantize.inputs[1]), scale):  # type: ignore[arg-type]
                raise _refusal(model, node, "has another scale than its QuantizeLinear")
        else:
            raise _refusal(model, node, "reads integers that neither a constant nor a QuantizeLinear gives")
        readers = [r for r in model.readers(node) if r.op_type != _QUANTIZE and r is model.graph.nodes[r.top]]
        places = [(r, at) for r in readers for at, name in enumerate(r.inputs) if name == node.outputs[0]]
        for reader, slot in places:
            editor.set_input(reader, slot, source)
        # It stays only if it makes an output, or is read in a subgraph.
        editor.replace(node, "Identity", [source], ())
        # A bias is stored in 32 bits, which lose nothing.
        if stored is None or stored.dtype == np.int8:
            found += [QuantizedInput(r.id, slot, scale, axis) for r, slot in (*places, (node, 0))]
    plain = editor.finish()
    kept = (
        each for each in found if each.node in plain.nodes and each.slot in plain.nodes[each.node].low_inputs
    )
    return Model(plain.identity, plain.proto, plain.weights, plain.files, quantized_inputs=tuple(kept))


def _source_of(model: Model, quantize: Node) -> str:
    """Pairs may follow one another."""
    before = model.producer.get(quantize.inputs[0])
    earlier = model.producer.get(before.inputs[0]) if before and before.op_type == _DEQUANTIZE else None
    return _source_of(model, earlier) if earlier and earlier.op_type == _QUANTIZE else quantize.inputs[0]


def _require_readable(model: Model, node: Node) -> Array:
    """Returns its scale."""
    scale = model.constant(node.inputs[1])
    zero = model.constant(node.inputs[2]) if any(node.inputs[2:]) else np.zeros(())
    kind = model.type_name(node.outputs[0] if node.op_type == _QUANTIZE else node.inputs[0])
    if node not in model.graph.nodes:
        raise _refusal(model, node, "lies inside a subgraph")
    if kind != "INT8" and not (kind == "INT32" and model.constant(node.inputs[0]) is not None):
        raise _refusal(model, node, f"works in {kind}, where TensorRT needs INT8")
    if scale is None or zero is None or node.attribute("block_size") or not (scale > 0).all():
        raise _refusal(model, node, "has no constant scale above zero for the tensor or for each channel")
    if zero.any():
        raise _refusal(model, node, "has a zero point other than 0, which TensorRT does not take")
    return scale


def _refusal(model: Model, node: Node, fact: str) -> ModelError:
    return ModelError(f"In '{model.identity.name}', the {node.op_type} '{node.id}' {fact}. {_HOW_TO_EXPORT}")
