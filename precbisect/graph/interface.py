"""A model's inputs and outputs, as the samples and the target need to know them."""

from onnx import ValueInfoProto, helper

from precbisect.common.signature import TensorSpec
from precbisect.errors import ModelError
from precbisect.graph.model import Model
from precbisect.graph.ops import Trait


def input_specs(model: Model) -> tuple[TensorSpec, ...]:
    """The inputs that a sample must give. An initializer that is listed as an input is a constant."""
    required = [info for info in model.proto.graph.input if info.name not in model.constants]
    for info in required:
        if not info.type.HasField("tensor_type"):
            raise ModelError(
                f"The input '{info.name}' of '{model.identity.name}' is not a tensor, and TensorRT takes "
                "only tensors. Export the model with one input for each tensor."
            )
    return tuple(_spec(model, info, _index_limit(model, info.name)) for info in required)


def dynamic_inputs(model: Model) -> tuple[str, ...]:
    specs = input_specs(model)
    return tuple(s.name for s in specs if s.shape is None or not all(isinstance(d, int) for d in s.shape))


def output_specs(model: Model) -> tuple[TensorSpec, ...]:
    return tuple(_spec(model, info, None) for info in model.proto.graph.output)


def _spec(model: Model, info: ValueInfoProto, index_limit: int | None) -> TensorSpec:
    declared = model.types.get(info.name, info.type)
    is_sequence = declared.HasField("sequence_type")
    tensor = (declared.sequence_type.elem_type if is_sequence else declared).tensor_type
    if not tensor.elem_type:
        raise ModelError(
            f"'{info.name}' of '{model.identity.name}' is not a tensor of a known type. "
            "Declare its type, or remove it from the graph's inputs and outputs."
        )
    shape = None
    if tensor.HasField("shape") and not is_sequence:
        # Some exporters write -1 for a dynamic dimension.
        shape = tuple(
            dim.dim_value if dim.HasField("dim_value") and dim.dim_value >= 0 else dim.dim_param or None
            for dim in tensor.shape.dim
        )
    dtype = helper.tensor_dtype_to_np_dtype(tensor.elem_type)
    return TensorSpec(info.name, dtype, shape, index_limit, is_sequence)


def _index_limit(model: Model, name: str) -> int | None:
    limits = []
    copies = [name]
    for value in copies:
        for node in model.consumers.get(value, ()):
            if node.op_type == "Gather" and node.inputs[1] == value:
                table = model.types.get(node.inputs[0])
                dims, axis = table.tensor_type.shape.dim if table else (), node.attribute("axis", 0)
                if -len(dims) <= axis < len(dims) and dims[axis].dim_value > 0:
                    limits.append(dims[axis].dim_value)
            elif node.has(Trait.SELECTS) and node.inputs[0] == value:
                copies.extend(node.outputs)
    return min(limits, default=None)
