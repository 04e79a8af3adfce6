"""Removing what a model declares about its values that is not true."""

from collections.abc import Iterator

from onnx import ModelProto, TypeProto, defs

from precbisect.common.signature import is_anonymous
from precbisect.graph import protos
from precbisect.graph.model import Model
from precbisect.graph.schemas import infer_types


def tensor_type(declared: TypeProto) -> TypeProto.Tensor:
    """The type of the tensor itself, or of those in a sequence or an optional."""
    while (kind := declared.WhichOneof("value")) in ("sequence_type", "optional_type"):
        declared = getattr(declared, kind).elem_type
    return declared.tensor_type


def declared_tensors(model: ModelProto) -> Iterator[TypeProto.Tensor]:
    for graph in protos.all_graphs(model.graph):
        yield from (tensor_type(info.type) for info in (*graph.input, *graph.output, *graph.value_info))
    for function in model.functions:
        yield from (tensor_type(info.type) for info in function.value_info)


def untie_unknown_axes(model: ModelProto) -> None:
    """TensorRT and ONNX Runtime hold all the axes of one name to one size, even if that name is "?"."""
    for tensor in declared_tensors(model):
        for dim in tensor.shape.dim:
            if dim.HasField("dim_param") and is_anonymous(dim.dim_param):
                dim.ClearField("dim_param")


def drop_stale_types(model: ModelProto) -> None:
    """Types come from the ops. Only for an op with no schema is the annotation all there is."""
    graphs = protos.all_graphs(model.graph)
    if not any(graph.value_info for graph in graphs):
        return
    foreign = (node for graph in graphs for node in graph.node if not defs.has(node.op_type, node.domain))
    trusted = {name for node in foreign for name in node.output}
    bare = protos.copy_of(model)
    for graph in protos.all_graphs(bare.graph):
        for at in reversed(range(len(graph.value_info))):
            if graph.value_info[at].name not in trusted:
                del graph.value_info[at]
    types = infer_types(bare)
    for info in (info for graph in graphs for info in graph.value_info if info.name in types):
        declared, inferred = tensor_type(info.type), tensor_type(types[info.name])
        if declared.elem_type and inferred.elem_type:
            declared.elem_type = inferred.elem_type


def without_declared_shapes(model: Model) -> Model:
    """The same nodes, with only the shapes that follow from the inputs and the ops.

    Runtimes hold a model to its inputs' shapes alone. The others may be those of the run that was exported.
    """
    bare = protos.copy_of(model.proto)
    for graph in protos.all_graphs(bare.graph):
        for info in (*graph.input, *graph.output, *graph.value_info):
            if info.name not in model.constants and tensor_type(info.type).HasField("shape"):
                tensor_type(info.type).ClearField("shape")
    for info, declared in zip(bare.graph.input, model.proto.graph.input, strict=True):
        info.CopyFrom(declared)
        # With a name, an axis that the caller chooses can be told from one that inference has lost track of.
        for axis, dim in enumerate(info.type.tensor_type.shape.dim):
            if dim.dim_value <= 0 and not dim.dim_param:
                dim.dim_param = f"{info.name}[{axis}]"
    return Model(model.identity, bare, model.weights, model.files)


def is_chosen_by_caller(model: Model, value: str, axis: int) -> bool:
    """Whether this axis, counted from the end, is known to be a dynamic axis of an input."""
    dims = model.types[value].tensor_type.shape.dim
    free = {dim.dim_param for info in model.proto.graph.input for dim in info.type.tensor_type.shape.dim}
    return -axis <= len(dims) and dims[axis].dim_param in free - {""}
