"""The FP32 model that an FP16 or mixed one stands for.

Its nodes keep their ids. The Casts between 16 and 32 bits go, and the model's own 16-bit inputs and outputs
get one each. Plans name those new Casts, so the way in which they are named must never change.
"""

from collections.abc import Mapping

import numpy as np
from onnx import AttributeProto, GraphProto, ModelProto, NodeProto, TensorProto, defs, helper

from precbisect.errors import ModelError
from precbisect.graph import protos
from precbisect.graph.annotations import declared_tensors, tensor_type
from precbisect.graph.model import Model
from precbisect.graph.ops import Trait
from precbisect.graph.protos import NameSource, Weights
from precbisect.graph.schemas import FLOAT, drop_stale_shapes, element_type

_NARROW: dict[int, str] = {TensorProto.FLOAT16: "FP16", TensorProto.BFLOAT16: "BF16"}
# The integer attributes by which standard ops name a type.
_TYPE_ATTRIBUTES = ("to", "dtype", "output_datatype", "stash_type", "softmax_precision")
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
    weights, formats = _widen_constants(proto, model.weights)
    _widen_types(proto)
    _drop_casts(model, proto.graph)
    _cast_at_the_edge(model, proto.graph)
    drop_stale_shapes(proto)
    # The verdict in a mixed ONNX of our own was about the types that have just gone.
    entries = {key: value for key, value in _metadata(proto).items() if not key.startswith("precbisect.")}
    entries[_SOURCE_KEY] = model.identity.sha256
    if formats := formats | set(weights_rounded_to(model)):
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


def _standard_attributes(proto: ModelProto) -> list[AttributeProto]:
    """What a plugin's attributes mean is unknown, so they stay as they are."""
    nodes = protos.nodes_with_functions(proto)
    return [
        attribute for node in nodes if defs.has(node.op_type, node.domain) for attribute in node.attribute
    ]


def _widen_constants(proto: ModelProto, narrow: Weights) -> tuple[Weights, set[str]]:
    attributes = _standard_attributes(proto)
    graphs = [proto.graph, *(attribute.g for attribute in attributes if attribute.HasField("g"))]
    tensors = [tensor for graph in graphs for tensor in graph.initializer]
    tensors += [attribute.t for attribute in attributes if attribute.HasField("t")]
    weights, formats = dict(narrow), set()
    for tensor in (tensor for tensor in tensors if tensor.data_type in _NARROW):
        formats.add(_NARROW[tensor.data_type])
        values = protos.array_of(tensor, narrow).astype(np.float32)
        if protos.is_detached(tensor):
            weights.pop(protos.key_of(tensor), None)
        tensor.data_type = FLOAT
        protos.store(tensor, values, weights, "fp32")
    return weights, formats


def _widen_types(proto: ModelProto) -> None:
    declared = list(declared_tensors(proto))
    for attribute in _standard_attributes(proto):
        if attribute.name in _TYPE_ATTRIBUTES and attribute.i in _NARROW:
            attribute.i = FLOAT
        elif attribute.HasField("tp"):
            declared.append(tensor_type(attribute.tp))
    for tensor in declared:
        if tensor.elem_type in _NARROW:
            tensor.elem_type = FLOAT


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
    _redirect_readers(main, sources)


def _cast_at_the_edge(model: Model, main: GraphProto) -> None:
    values = NameSource({*model.types, *model.constants, *model.producer})
    ids = NameSource(node.name for node in protos.all_nodes(model.proto.graph.node))
    fed = [name for name in model.graph.inputs if name not in model.constants]
    given = [name for name in model.graph.outputs if name not in model.graph.inputs]
    types = {name: element_type(model.types, name) for name in (*fed, *given)}
    wide = {name: values.claim(f"{name}__wide") for name in types if types[name] in _NARROW}

    def cast(name: str, source: str, result: str, to: int) -> NodeProto:
        return helper.make_node("Cast", [source], [result], ids.claim(f"{name}__edge"), to=to)

    _redirect_readers(main, wide)
    for node in main.node:
        node.output[:] = [wide.get(name, name) for name in node.output]
    for tensor in main.initializer:
        tensor.name = wide.get(tensor.name, tensor.name)
    for info in (info for info in (*main.input, *main.output) if info.name in wide):
        info.type.tensor_type.elem_type = types[info.name]
    for at, name in enumerate(name for name in wide if name in fed):
        main.node.insert(at, cast(name, name, wide[name], FLOAT))
    main.node.extend(cast(name, wide[name], name, types[name]) for name in wide if name not in fed)


def _redirect_readers(main: GraphProto, names: Mapping[str, str]) -> None:
    for node in protos.all_nodes(main.node):
        node.input[:] = [names.get(name, name) for name in node.input]
