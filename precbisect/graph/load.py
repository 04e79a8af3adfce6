"""Loading a model, and refusing those that cannot be searched."""

import logging
from collections.abc import Collection
from typing import Any

import onnx_ir as ir
from onnx import TensorProto

from precbisect.errors import ModelError
from precbisect.graph import protos
from precbisect.graph.hashing import full_hash, graph_hash
from precbisect.graph.model import Model
from precbisect.graph.naming import normalize, plugin_functions
from precbisect.graph.ops import Trait
from precbisect.graph.reading import read_model
from precbisect.graph.schemas import drop_stale_shapes
from precbisect.plan import ModelIdentity

_QUANTIZERS = ("QuantizeLinear", "DequantizeLinear", "DynamicQuantizeLinear")
_HALF_TYPES = (TensorProto.FLOAT16, TensorProto.BFLOAT16)
# The ONNX checker refuses plugins and unsorted nodes, so it cannot vet a model first. A malformed one
# trips onnx and onnx-ir with any of these.
_MALFORMED = (ValueError, TypeError, LookupError, RuntimeError, ir.passes.InvariantError)

# onnx-ir would print a warning about each flaw that is reported as an error here.
logging.getLogger("onnx_ir").addHandler(logging.NullHandler())


def load_model(source: Any, plugin_ops: Collection[str] = ()) -> Model:
    name, skeleton, weights, files = read_model(source)
    try:
        identity = ModelIdentity(
            name=name,
            sha256=full_hash(skeleton, weights),
            graph_sha256=graph_hash(skeleton),
            plugin_ops=plugin_functions(skeleton, plugin_ops),
        )
        proto = normalize(skeleton, identity.plugin_ops)
        drop_stale_shapes(proto)
        model = Model(identity, proto, weights, files)
    except _MALFORMED as error:
        cause = str(error.__cause__ or error).strip().partition("\n")[0].rstrip(".")
        raise ModelError(f"'{name}' is not a valid ONNX graph: {cause}. Export it again.") from error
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
        computes = not node.has(Trait.PLUMBING) and not node.proto.domain
        if computes and not halves.isdisjoint(node.outputs):
            raise ModelError(
                f"'{name}' already computes in 16 bits ('{node.id}', {node.op_type}), so there is no FP32 "
                "reference to compare with. Export the model in FP32."
            )
