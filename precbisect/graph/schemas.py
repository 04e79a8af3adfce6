"""What the ONNX schemas say about a node's types, and the few exceptions to them."""

import contextlib
from collections import defaultdict
from collections.abc import Mapping, Sequence
from enum import Enum, auto
from functools import cache
from typing import NamedTuple

import onnx
from onnx import ModelProto, NodeProto, TensorProto, TypeProto, defs

from precbisect.common.formats import FP16, Format
from precbisect.graph import ops, protos
from precbisect.graph.ops import Trait

FLOAT = TensorProto.FLOAT
STANDARD_DOMAINS = ("", "ai.onnx")
_FP16_TENSOR = FP16.schema_type
_INFERENCE_ERRORS = (onnx.shape_inference.InferenceError, onnx.checker.ValidationError)


class Kind(Enum):
    COMPUTE = auto()  # runs in the low format unless it is pinned
    MOVE = auto()  # copies values, so it takes whichever type loses nothing
    READ = auto()  # takes either type as it comes, and depends on the values
    MEASURE = auto()  # takes either type as it comes, and depends on the shape alone
    FIXED = auto()  # keeps the types that its author gave it


class Slots(NamedTuple):
    """Which of a node's inputs and outputs change type when it runs in the low format.

    They are found for FP16, which the schemas allow most widely. `allows` tells whether another format fits.
    """

    kind: Kind
    inputs: tuple[int, ...] = ()
    outputs: tuple[int, ...] = ()


class _Signature(NamedTuple):
    # The type variable, or the literal type, of each input and output. None if it is free.
    inputs: tuple[str | None, ...]
    outputs: tuple[str | None, ...]
    allowed: Mapping[str, Sequence[str]]


@cache
def _signature(op_type: str, domain: str, version: int, inputs: int, outputs: int) -> _Signature | None:
    try:
        schema = defs.get_schema(op_type, version, domain)
    except defs.SchemaError:
        return None

    def variables(formals: Sequence[defs.OpSchema.FormalParameter], count: int) -> tuple[str | None, ...]:
        chosen = [formals[min(index, len(formals) - 1)] if formals else None for index in range(count)]
        return tuple(formal.type_str if formal and formal.is_homogeneous else None for formal in chosen)

    allowed = {rule.type_param_str: rule.allowed_type_strs for rule in schema.type_constraints}
    return _Signature(variables(schema.inputs, inputs), variables(schema.outputs, outputs), allowed)


def _signature_of(node: NodeProto, opsets: Mapping[str, int]) -> _Signature | None:
    version = opsets.get(node.domain, 1)
    return _signature(node.op_type, node.domain, version, len(node.input), len(node.output))


def opsets_of(model: ModelProto) -> dict[str, int]:
    return {entry.domain: entry.version for entry in model.opset_import}


def element_type(types: Mapping[str, TypeProto], value: str) -> int:
    """UNDEFINED, which is 0, if the value is no tensor of a known type."""
    return types[value].tensor_type.elem_type if value in types else TensorProto.UNDEFINED


def drop_stale_shapes(model: ModelProto) -> None:
    """Editing a graph often leaves inner shapes that contradict it, and the checker fails on those."""
    infos = [info for graph in protos.all_graphs(model.graph) for info in graph.value_info]
    try:
        if infos:
            onnx.shape_inference.infer_shapes(model, strict_mode=True)
    except _INFERENCE_ERRORS:
        for info in infos:
            if info.type.HasField("tensor_type"):
                info.type.tensor_type.ClearField("shape")


def infer_types(model: ModelProto) -> dict[str, TypeProto]:
    """The type of every value for which one can be known."""
    opsets = opsets_of(model)
    with contextlib.suppress(*_INFERENCE_ERRORS):
        model = onnx.shape_inference.infer_shapes(model)
    types: dict[str, TypeProto] = {}
    for graph in protos.all_graphs(model.graph):
        for info in (*graph.value_info, *graph.input, *graph.output):
            if info.type.tensor_type.elem_type or info.type.WhichOneof("value") not in (None, "tensor_type"):
                types[info.name] = info.type
        for tensor in graph.initializer:
            types[tensor.name] = onnx.helper.make_tensor_type_proto(tensor.data_type, tensor.dims)

    # Inference stops at a plugin or a bad shape, but values that share a type variable share a type.
    peers: defaultdict[str, list[list[str]]] = defaultdict(list)
    for node in protos.all_nodes(model.graph.node):
        if (declared := _declared_type(node)) and node.output[0] not in types:
            types[node.output[0]] = onnx.helper.make_tensor_type_proto(declared, None)
        if signature := _signature_of(node, opsets):
            bound: defaultdict[str, list[str]] = defaultdict(list)
            variables = (*signature.inputs, *signature.outputs)
            for name, variable in zip((*node.input, *node.output), variables, strict=True):
                if name and variable:
                    bound[variable].append(name)
                    peers[name].append(bound[variable])
    known = [name for name, proto in types.items() if proto.HasField("tensor_type")]
    for name in known:
        for group in peers[name]:
            for peer in (peer for peer in group if peer not in types):
                types[peer] = onnx.helper.make_tensor_type_proto(types[name].tensor_type.elem_type, None)
                known.append(peer)
            group.clear()
    return types


def _declared_type(node: NodeProto) -> int | None:
    for attribute in node.attribute:
        if (node.op_type, attribute.name) == ("Cast", "to"):
            return attribute.i
        if (node.op_type, attribute.name) == ("Constant", "value"):
            return attribute.t.data_type
    return None


def slots_of(node: NodeProto, opsets: Mapping[str, int], types: Mapping[str, TypeProto]) -> Slots:
    signature = _signature_of(node, opsets)
    if signature is None or node.domain or ops.has(node.op_type, Trait.KEEPS_TYPES):
        return Slots(Kind.FIXED)
    if ops.has(node.op_type, Trait.MEASURES):
        return Slots(Kind.MEASURE)
    if any(name in types and not types[name].HasField("tensor_type") for name in (*node.input, *node.output)):
        return Slots(Kind.FIXED)

    def lowerable(names: Sequence[str], variables: Sequence[str | None]) -> dict[int, str]:
        return {
            index: variable
            for index, (name, variable) in enumerate(zip(names, variables, strict=True))
            if element_type(types, name) == FLOAT
            and variable
            and _FP16_TENSOR in signature.allowed.get(variable, ())
            and variable not in ops.PARAMETER_TYPES.get(node.op_type, ())
        }

    inputs, outputs = lowerable(node.input, signature.inputs), lowerable(node.output, signature.outputs)
    if ops.has(node.op_type, Trait.MOVES):
        if not outputs:
            return Slots(Kind.READ if node.op_type == "Cast" else Kind.FIXED)
        return Slots(Kind.MOVE, tuple(inputs), tuple(outputs))
    # An output whose type comes from an attribute, as a random generator's does, stays as it is.
    if not inputs or not set(outputs.values()) <= set(inputs.values()):
        return Slots(Kind.FIXED)
    return Slots(Kind.COMPUTE, tuple(inputs), tuple(outputs))


def allows(node: NodeProto, opsets: Mapping[str, int], slots: Slots, low_format: Format) -> bool:
    """Whether the node's schema lets these slots have this format."""
    if (signature := _signature_of(node, opsets)) is None:
        return False
    variables = {signature.inputs[at] for at in slots.inputs} | {
        signature.outputs[at] for at in slots.outputs
    }
    return all(low_format.schema_type in signature.allowed[variable] for variable in variables if variable)
