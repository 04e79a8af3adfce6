"""Walking ONNX protos, and keeping large tensors apart from them.

A *skeleton* is a ModelProto whose large tensors point into a table of arrays. It is cheap to copy and
rewrite, and never meets protobuf's limit of 2 GB.
"""

import math
from collections.abc import Callable, Iterable, Iterator

from onnx import AttributeProto, GraphProto, ModelProto, NodeProto, TensorProto, helper, numpy_helper

from precbisect.common.signature import Array

Weights = dict[str, Array]

# Smaller tensors stay in the skeleton, where shape inference can read them.
INLINE_BYTES = 1024
_DATA_FIELDS = ("raw_data", "float_data", "int32_data", "int64_data", "double_data", "uint64_data")


class LazyWeights(Weights):
    """A table with further arrays that are made whenever they are read, so that none stays in memory."""

    def __init__(self, weights: Weights) -> None:
        super().__init__(weights)
        self.makers: dict[str, Callable[[], Array]] = {}

    def __missing__(self, key: str) -> Array:
        return self.makers[key]()


def subgraphs(node: NodeProto) -> Iterator[tuple[str, GraphProto]]:
    for attribute in node.attribute:
        if attribute.type == AttributeProto.GRAPH:
            yield attribute.name, attribute.g


def all_nodes(nodes: Iterable[NodeProto]) -> Iterator[NodeProto]:
    for node in nodes:
        yield node
        for _, graph in subgraphs(node):
            yield from all_nodes(graph.node)


def nodes_with_functions(model: ModelProto) -> Iterator[NodeProto]:
    yield from all_nodes(model.graph.node)
    for function in model.functions:
        yield from all_nodes(function.node)


def all_graphs(graph: GraphProto) -> list[GraphProto]:
    return [graph, *(inner for node in all_nodes(graph.node) for _, inner in subgraphs(node))]


def all_tensors(model: ModelProto) -> Iterator[TensorProto]:
    yield from model.graph.initializer
    for node in nodes_with_functions(model):
        for attribute in node.attribute:
            if attribute.type == AttributeProto.TENSOR:
                yield attribute.t
            elif attribute.type == AttributeProto.GRAPH:
                yield from attribute.g.initializer


def is_detached(tensor: TensorProto) -> bool:
    return tensor.data_location == TensorProto.EXTERNAL


def key_of(tensor: TensorProto) -> str:
    return tensor.external_data[0].value


def bytes_of(tensor: TensorProto) -> int:
    return math.prod(tensor.dims) * helper.tensor_dtype_to_np_dtype(tensor.data_type).itemsize


def array_of(tensor: TensorProto, weights: Weights) -> Array:
    return weights[key_of(tensor)] if is_detached(tensor) else numpy_helper.to_array(tensor)


def _empty(tensor: TensorProto) -> None:
    for field in (*_DATA_FIELDS, "external_data", "data_location"):
        tensor.ClearField(field)


def point_at(tensor: TensorProto, **where: str | int) -> None:
    _empty(tensor)
    tensor.data_location = TensorProto.EXTERNAL
    for key, value in where.items():
        tensor.external_data.add(key=key, value=str(value))


def embed(tensor: TensorProto, array: Array) -> None:
    _empty(tensor)
    tensor.raw_data = array.tobytes()


def store(tensor: TensorProto, array: Array, weights: Weights, change: str = "") -> None:
    """Make `array` the tensor's data: in the table if it is large, in the skeleton if not.

    `change` names how it follows from the tensor's present data. Within one model, a key then always stands
    for the same values.
    """
    if array.nbytes <= INLINE_BYTES or (change and not is_detached(tensor)):
        embed(tensor, array)
    else:
        key = f"{key_of(tensor)}:{change}" if change else str(len(weights))
        weights[key] = array
        point_at(tensor, location=key)


def copy_of(model: ModelProto) -> ModelProto:
    copy = ModelProto()
    copy.CopyFrom(model)
    return copy


class NameSource:
    """Hands out names that are not yet taken."""

    def __init__(self, taken: Iterable[str] = ()) -> None:
        self._taken = set(taken)
        self._suffix: dict[str, int] = {}

    def claim(self, wanted: str) -> str:
        name = wanted
        while name in self._taken:
            self._suffix[wanted] = self._suffix.get(wanted, 1) + 1
            name = f"{wanted}_{self._suffix[wanted]}"
        self._taken.add(name)
        return name
