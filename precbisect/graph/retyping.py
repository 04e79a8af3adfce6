"""The steps that turn a model's tensors of other float types into FP32 ones. They work in place.

Plans name the Casts that the inputs and outputs get, so the way in which those are named must never change.
"""

from collections.abc import Container, Mapping

import numpy as np
from onnx import AttributeProto, GraphProto, ModelProto, NodeProto, defs, helper

from precbisect.common.signature import Array
from precbisect.graph import protos
from precbisect.graph.annotations import declared_tensors, tensor_type
from precbisect.graph.model import Model
from precbisect.graph.protos import NameSource, Weights
from precbisect.graph.schemas import FLOAT, element_type

# The integer attributes by which standard ops name a type.
_TYPE_ATTRIBUTES = ("to", "dtype", "output_datatype", "stash_type", "softmax_precision")


def _standard_attributes(proto: ModelProto) -> list[AttributeProto]:
    """What a plugin's attributes mean is unknown, so they stay as they are."""
    nodes = protos.nodes_with_functions(proto)
    return [
        attribute for node in nodes if defs.has(node.op_type, node.domain) for attribute in node.attribute
    ]


def convert_constants(proto: ModelProto, stored: Weights, dtypes: Container[int]) -> tuple[Weights, set[int]]:
    """Returns the new weights, and those of the types that some constant had."""
    attributes = _standard_attributes(proto)
    graphs = [proto.graph, *(attribute.g for attribute in attributes if attribute.HasField("g"))]
    tensors = [tensor for graph in graphs for tensor in graph.initializer]
    tensors += [attribute.t for attribute in attributes if attribute.HasField("t")]
    weights, found = dict(stored), set()
    for tensor in (tensor for tensor in tensors if tensor.data_type in dtypes):
        found.add(tensor.data_type)
        values = _as_fp32(protos.array_of(tensor, stored))
        if protos.is_detached(tensor):
            weights.pop(protos.key_of(tensor), None)
        tensor.data_type = FLOAT
        protos.store(tensor, values, weights, "fp32")
    return weights, found


def _as_fp32(values: Array) -> Array:
    """Like TensorRT's parser, it keeps finite what is too large."""
    if values.dtype == np.float64:
        limit = np.finfo(np.float32).max
        values = np.where(np.isinf(values), values, values.clip(-limit, limit))
    return values.astype(np.float32)


def convert_types(proto: ModelProto, dtypes: Container[int]) -> None:
    declared = list(declared_tensors(proto))
    for attribute in _standard_attributes(proto):
        if attribute.name in _TYPE_ATTRIBUTES and attribute.i in dtypes:
            attribute.i = FLOAT
        elif attribute.HasField("tp"):
            declared.append(tensor_type(attribute.tp))
    for tensor in declared:
        if tensor.elem_type in dtypes:
            tensor.elem_type = FLOAT


def cast_inputs_and_outputs(model: Model, main: GraphProto, dtypes: Container[int]) -> None:
    """Give the inputs and outputs their own types back."""
    values = NameSource(model.value_names)
    ids = NameSource(node.name for node in protos.all_nodes(model.proto.graph.node))
    fed = [name for name in model.graph.inputs if name not in model.constants]
    given = [name for name in model.graph.outputs if name not in model.graph.inputs]
    types = {name: element_type(model.types, name) for name in (*fed, *given)}
    wide = {name: values.claim(f"{name}__wide") for name in types if types[name] in dtypes}

    def cast(name: str, source: str, result: str, to: int) -> NodeProto:
        return helper.make_node("Cast", [source], [result], ids.claim(f"{name}__edge"), to=to)

    redirect_readers(main, wide)
    for node in main.node:
        node.output[:] = [wide.get(name, name) for name in node.output]
    for tensor in main.initializer:
        tensor.name = wide.get(tensor.name, tensor.name)
    for info in (info for info in (*main.input, *main.output) if info.name in wide):
        info.type.tensor_type.elem_type = types[info.name]
    for at, name in enumerate(name for name in wide if name in fed):
        main.node.insert(at, cast(name, name, wide[name], FLOAT))
    main.node.extend(cast(name, wide[name], name, types[name]) for name in wide if name not in fed)


def redirect_readers(main: GraphProto, names: Mapping[str, str]) -> None:
    for node in protos.all_nodes(main.node):
        node.input[:] = [names.get(name, name) for name in node.input]
