"""Cutting some of the main graph's nodes out as a model of their own."""

from collections.abc import Collection
from dataclasses import dataclass

import onnx_graphsurgeon as gs
from onnx import ValueInfoProto, helper, numpy_helper

from precbisect.common.signature import Array, Tensors
from precbisect.graph import protos
from precbisect.graph.model import Model, Node

_LONGEST_SHAPE = 8


@dataclass(frozen=True)
class Outline:
    """The nodes of a cut, and the values that cross its edge."""

    nodes: frozenset[str]
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]


def separable_nodes(model: Model) -> list[Node]:
    """The nodes whose results can be fed in instead. Every other node goes wherever its readers go.

    A sequence cannot be an input, and a builder treats what it can fold into a weight unlike an input.
    """
    folded = {"", *model.constants}
    nodes = []
    for node in model.graph.nodes:
        if folded.issuperset((*node.inputs, *node.captured)) and not node.is_random:
            folded.update(node.outputs)
        elif all(model.types[name].HasField("tensor_type") for name in node.outputs if name in model.types):
            nodes.append(node)
    return nodes


def outline(model: Model, kept: Collection[str]) -> Outline:
    """Only what the rest of the model reads becomes an output, so fusions inside the cut stay possible."""
    others = (node for node in model.graph.nodes if node.id not in kept)
    read = {*model.graph.outputs, *(name for node in others for name in (*node.inputs, *node.captured))}
    made = [(name, node.id in kept) for node in separable_nodes(model) for name in node.outputs if name]
    outputs = tuple(name for name, inside in made if inside and name in read)
    fed = [name for name in model.graph.inputs if name not in model.constants]
    fed += [name for name, inside in made if not inside]

    graph = gs.import_onnx(model.proto)
    tensors = graph.tensors()
    for name in fed:
        tensors[name].inputs.clear()
    graph.inputs, graph.outputs = [tensors[name] for name in fed], [tensors[name] for name in outputs]
    graph.cleanup(recurse_subgraphs=False, recurse_functions=False, remove_unused_graph_inputs=True)
    return Outline(frozenset(node.name for node in graph.nodes), tuple(t.name for t in graph.inputs), outputs)


def cut(model: Model, part: Outline, values: Tensors) -> tuple[Model, dict[str, Array]]:
    """The part as a model with the shapes of `values`, and the sample that it takes.

    The nodes are copied from the skeleton, because graphsurgeon's own export drops their metadata and copies
    outer weights into branches.
    """

    def info(name: str) -> ValueInfoProto:
        value = values[name]
        return helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(value.dtype), value.shape)

    def is_shape(name: str) -> bool:
        value = values[name]
        is_short = value.dtype.kind == "i" and value.ndim <= 1 and value.size <= _LONGEST_SHAPE
        return is_short and name in model.producer

    source = model.proto.graph
    nodes = [node for node in source.node if node.name in part.nodes]
    steps = (model.nodes[node.name] for node in nodes if node.name in model.nodes)
    read = {name for node in steps for name in (*node.inputs, *node.captured)}
    # As an input, a computed shape would make a static model dynamic.
    frozen = [numpy_helper.from_array(values[name], name) for name in part.inputs if is_shape(name)]
    sample = {name: values[name] for name in part.inputs if not is_shape(name)}
    inner = {name for node in nodes for name in node.output} - set(part.outputs)
    graph = helper.make_graph(
        nodes,
        source.name or "reduced",
        [info(name) for name in sample],
        [info(name) for name in part.outputs],
        [*(tensor for tensor in source.initializer if tensor.name in read), *frozen],
        # Inference cannot find the types of a plugin's outputs again.
        value_info=[declared for declared in source.value_info if declared.name in inner],
    )
    proto = protos.copy_of(model.proto)
    proto.graph.CopyFrom(graph)
    # Before version 4, every initializer had to be an input too.
    proto.ir_version = max(proto.ir_version, 4)
    return Model(model.identity, proto, model.weights), sample
