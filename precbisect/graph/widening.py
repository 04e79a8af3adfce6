"""The FP32 model that an FP16 or mixed one stands for.

Its nodes keep their ids. The Casts between 16 and 32 bits go, and the model's own 16-bit inputs and outputs
get one each.
"""

from onnx import GraphProto, ModelProto, TensorProto, helper

from precbisect.errors import ModelError
from precbisect.graph import protos
from precbisect.graph.model import Model
from precbisect.graph.ops import Trait
from precbisect.graph.retyping import (
    cast_inputs_and_outputs,
    convert_constants,
    convert_types,
    redirect_readers,
)
from precbisect.graph.schemas import FLOAT, drop_stale_shapes, element_type

_NARROW: dict[int, str] = {TensorProto.FLOAT16: "FP16", TensorProto.BFLOAT16: "BF16"}
# Both entries stay true of every file that is made from the widened model.
_SOURCE_KEY = "precbisect.widened_from_sha256"
_ROUNDED_KEY = "precbisect.weights_rounded_to"


def was_widened(model: Model) -> bool:
    """Whether the graph that is searched differs in its types and Casts from the file that was given."""
    return _metadata(model.proto).get(_SOURCE_KEY) == model.identity.sha256


def weights_rounded_to(model: Model) -> tuple[str, ...]:
    """Which of "FP16" and "BF16" some weights were stored in. The reference shares that loss."""
    noted = _metadata(model.proto).get(_ROUNDED_KEY, "").split()
    return tuple(name for name in _NARROW.values() if name in noted)


def computes_in_16_bits(model: Model) -> bool:
    return any(
        element_type(model.types, name) in _NARROW
        for node in model.nodes.values()
        if not node.has(Trait.PLUMBING) and not node.proto.domain
        for name in node.outputs
    )


def widen(model: Model) -> Model:
    _refuse_what_needs_16_bits(model)
    proto = protos.copy_of(model.proto)
    weights, stored_as = convert_constants(proto, model.weights, _NARROW)
    convert_types(proto, _NARROW)
    _drop_casts(model, proto.graph)
    cast_inputs_and_outputs(model, proto.graph, _NARROW)
    drop_stale_shapes(proto)
    # The verdict in a mixed ONNX of our own was about the types that have just gone.
    entries = {key: value for key, value in _metadata(proto).items() if not key.startswith("precbisect.")}
    entries[_SOURCE_KEY] = model.identity.sha256
    if formats := {_NARROW[dtype] for dtype in stored_as} | set(weights_rounded_to(model)):
        entries[_ROUNDED_KEY] = " ".join(sorted(formats))
    helper.set_model_props(proto, entries)
    return Model(model.identity, proto, weights, model.files)


def _metadata(proto: ModelProto) -> dict[str, str]:
    return {entry.key: entry.value for entry in proto.metadata_props}


def _refuse_what_needs_16_bits(model: Model) -> None:
    name = model.identity.name
    for value in (*(v for v in model.graph.inputs if v not in model.constants), *model.graph.outputs):
        if element_type(model.types, value) == TensorProto.BFLOAT16:
            raise ModelError(
                f"'{value}' of '{name}' is BF16, which cannot be passed to or from the reference. "
                "Export the model with FP32 or FP16 inputs and outputs."
            )
    for node in model.nodes.values():
        types = (element_type(model.types, value) for value in (*node.inputs, *node.outputs))
        if node.op_type == "BitCast" and not _NARROW.keys().isdisjoint(types):
            raise ModelError(
                f"'{name}' depends on the bits of a 16-bit float ('{node.id}', BitCast), so it cannot be "
                "widened for the reference. Export the model in FP32."
            )


def _drop_casts(model: Model, main: GraphProto) -> None:
    """A Cast that now does nothing would hide patterns, and TensorRT would hold its result to FP32."""
    sources: dict[str, str] = {}
    for node in model.nodes.values():
        if node.op_type in ("Cast", "CastLike") and not node.proto.domain:
            types = {element_type(model.types, value) for value in (node.inputs[0], *node.outputs)}
            if types <= {FLOAT, *_NARROW} and types != {FLOAT}:
                sources[node.outputs[0]] = sources.get(node.inputs[0], node.inputs[0])
    for graph in protos.all_graphs(main):
        for at, proto in reversed(list(enumerate(graph.node))):
            if proto.output and proto.output[0] in sources:
                if proto.output[0] in model.boundary:
                    # An output keeps its name, and so needs a node to give it.
                    proto.op_type = "Identity"
                    del proto.attribute[:], proto.input[1:]
                else:
                    del graph.node[at]
        for at, info in reversed(list(enumerate(graph.value_info))):
            if info.name in sources:
                del graph.value_info[at]
    redirect_readers(main, sources)
