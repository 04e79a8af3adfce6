"""Loading a model, and refusing those that cannot be searched."""

import hashlib
import json
from collections.abc import Collection
from typing import Any

import numpy as np
import onnx_ir as ir
from onnx import AttributeProto, ModelProto, TensorProto

from precbisect.errors import ModelError
from precbisect.graph import protos
from precbisect.graph.model import PLUMBING, Model
from precbisect.graph.naming import normalize, plugin_functions
from precbisect.graph.protos import Weights
from precbisect.graph.reading import read_model
from precbisect.plan import ModelIdentity

_QUANTIZERS = ("QuantizeLinear", "DequantizeLinear", "DynamicQuantizeLinear")
_HALF_TYPES = (TensorProto.FLOAT16, TensorProto.BFLOAT16)


def load_model(source: Any, plugin_ops: Collection[str] = ()) -> Model:
    name, skeleton, weights = read_model(source)
    graph_hash = _hash_graph(skeleton)
    identity = ModelIdentity(
        name=name,
        sha256=_hash_weights(graph_hash, skeleton, weights),
        graph_sha256=graph_hash,
        plugin_ops=plugin_functions(skeleton, plugin_ops),
    )
    try:
        proto = normalize(skeleton, identity.plugin_ops)
    except (ValueError, ir.serde.SerdeError, ir.passes.PassError, ir.passes.InvariantError) as error:
        cause = error.__cause__ or error
        raise ModelError(f"'{name}' is not a valid ONNX graph: {cause}. Export it again.") from error
    model = Model(identity, proto, weights)
    _refuse_unsearchable(model)
    return model


def _refuse_unsearchable(model: Model) -> None:
    name = model.identity.name
    if any(graph.sparse_initializer for graph in protos.all_graphs(model.proto.graph)):
        raise ModelError(f"'{name}' has sparse initializers, which TensorRT does not read. Make them dense.")
    if model.graph.captured:
        raise ModelError(
            f"'{name}' uses the value '{model.graph.captured[0]}', which nothing produces. Export it again."
        )
    halves = {
        value for value, declared in model.types.items() if declared.tensor_type.elem_type in _HALF_TYPES
    }
    for node in model.nodes.values():
        if node.op_type.endswith(_QUANTIZERS):
            raise ModelError(
                f"'{name}' is quantized ('{node.id}' is a {node.op_type}), so its Q/DQ nodes already fix its "
                "precisions. Search the FP32 export, then quantize the mixed ONNX."
            )
        computes = node.op_type not in PLUMBING and not node.proto.domain
        if computes and not halves.isdisjoint(node.outputs):
            raise ModelError(
                f"'{name}' already computes in 16 bits ('{node.id}', {node.op_type}), so there is no FP32 "
                "reference to compare with. Export the model in FP32."
            )


# Saved plans hold both hashes, so what goes into them must never change.
def _hash_graph(model: ModelProto) -> str:
    def setting(attribute: AttributeProto) -> list[Any]:
        scalars = [attribute.name, attribute.i, attribute.f, attribute.s.hex()]
        return [*scalars, list(attribute.ints), list(attribute.floats), [s.hex() for s in attribute.strings]]

    nodes = [
        [n.domain, n.op_type, n.name, list(n.input), list(n.output), sorted(map(setting, n.attribute))]
        for n in protos.nodes_with_functions(model)
    ]
    tensors = [[tensor.data_type, list(tensor.dims)] for tensor in protos.all_tensors(model)]
    ends = [[info.name for info in infos] for infos in (model.graph.input, model.graph.output)]
    opsets = sorted((entry.domain, entry.version) for entry in model.opset_import)
    return hashlib.sha256(json.dumps([nodes, tensors, ends, opsets]).encode()).hexdigest()


def _hash_weights(graph_hash: str, model: ModelProto, weights: Weights) -> str:
    digest = hashlib.sha256(graph_hash.encode())
    for tensor in protos.all_tensors(model):
        if protos.is_detached(tensor):
            digest.update(protos.array_of(tensor, weights).reshape(-1).view(np.uint8).data)
        else:
            digest.update(tensor.raw_data + b"\0".join(tensor.string_data))
    return digest.hexdigest()
