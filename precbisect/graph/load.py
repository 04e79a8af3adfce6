"""Loading a model, and refusing those that cannot be searched."""

import logging
from collections.abc import Collection
from typing import Any

import onnx_ir as ir
from onnx import ModelProto

from precbisect.errors import ModelError
from precbisect.graph import protos
from precbisect.graph.annotations import drop_stale_types, untie_unknown_axes
from precbisect.graph.dequantizing import dequantize, is_quantized
from precbisect.graph.hashing import full_hash, graph_hash
from precbisect.graph.model import Model
from precbisect.graph.naming import normalize, plugin_functions
from precbisect.graph.narrowing import NARROWS_FROM_RULES, can_be_narrowed, narrow_to_fp32
from precbisect.graph.reading import read_model
from precbisect.graph.schemas import drop_stale_shapes
from precbisect.graph.widening import computes_in_16_bits, widen
from precbisect.plan.schema import TYPING_RULES, ModelIdentity

# The ONNX checker refuses plugins and unsorted nodes, so it cannot vet a model first. A malformed one
# trips onnx and onnx-ir with any of these.
_MALFORMED = (ValueError, TypeError, LookupError, RuntimeError, ir.passes.InvariantError)

# onnx-ir would print a warning about each flaw that is reported as an error here.
logging.getLogger("onnx_ir").addHandler(logging.NullHandler())


def load_model(source: Any, plugin_ops: Collection[str] = (), rules: int = TYPING_RULES) -> Model:
    name, skeleton, weights, files = read_model(source)
    try:
        identity = ModelIdentity(
            name=name,
            sha256=full_hash(skeleton, weights),
            graph_sha256=graph_hash(skeleton),
            plugin_ops=plugin_functions(skeleton, plugin_ops),
        )
        proto = normalize(skeleton, identity.plugin_ops)
        _refuse_unsearchable(proto, name)
        has_qdq = is_quantized(proto, name)
        untie_unknown_axes(proto)
        drop_stale_types(proto)
        drop_stale_shapes(proto)
        model = Model(identity, proto, weights, files)
        if computes_in_16_bits(model):
            model = widen(model)
        if rules >= NARROWS_FROM_RULES and can_be_narrowed(model):
            model = narrow_to_fp32(model)
        if has_qdq:
            model = dequantize(model)
    except _MALFORMED as error:
        cause = str(error.__cause__ or error).strip().partition("\n")[0].rstrip(".")
        raise ModelError(f"'{name}' is not a valid ONNX graph: {cause}. Export it again.") from error
    if model.graph.captured:
        raise ModelError(
            f"'{name}' uses the value '{model.graph.captured[0]}', which nothing produces. Export it again."
        )
    return model


def _refuse_unsearchable(proto: ModelProto, name: str) -> None:
    if any(graph.sparse_initializer for graph in protos.all_graphs(proto.graph)):
        raise ModelError(f"'{name}' has sparse initializers, which TensorRT does not read. Make them dense.")
