"""From the INT8 that a plan records, or that a model's Q/DQ nodes gave it, to a quantization."""

from precbisect.errors import PlanError
from precbisect.graph.model import Model
from precbisect.plan.schema import Int8
from precbisect.precision.quantization import Quantization, Scale, channel_axis, weight_of


def quantization_of(record: Int8, model: Model) -> Quantization:
    """`model` has the plan's rewrites. A slip in an edit shows here, before any slow work."""
    if unknown := record.scales.keys() - model.value_names:
        raise _slip(f"has a scale for '{min(unknown)}', which is no tensor of the model")
    for name, slots in record.nodes.items():
        if (node := model.nodes.get(name)) not in model.graph.nodes or node is None:
            raise _slip(f"names '{name}', which is no node of the model's main graph")
        if not slots or len(set(slots)) < len(slots) or not set(slots) <= set(node.low_inputs):
            raise _slip(
                f"gives '{name}' the inputs {list(slots)}, but its float inputs are {list(node.low_inputs)}"
            )
        for slot in slots:
            tensor, axis = node.inputs[slot], channel_axis(model, node, slot)
            scale, weight = record.scales.get(tensor), weight_of(model, tensor)
            if scale is None and weight is None:
                raise _slip(f"has no scale for '{tensor}', which '{name}' reads in INT8")
            if isinstance(scale, tuple) and (
                weight is None or axis is None or weight.shape[axis] != len(scale)
            ):
                raise _slip(
                    f"has {len(scale)} scales for '{tensor}', which is no weight with so many output channels"
                )
    return Quantization(record.nodes, record.scales)


def _slip(fact: str) -> PlanError:
    return PlanError(f"The plan's int8 {fact}. Mend that entry.")


def quantization_in(model: Model) -> Quantization | None:
    """Scales that TensorRT cannot take, such as one for each channel of an activation, are left out."""
    inputs: dict[str, tuple[int, ...]] = {}
    scales: dict[str, Scale] = {}
    for name, slot, scale, axis in model.quantized_inputs:
        node = model.nodes[name]
        inputs[name], tensor = tuple(sorted({*inputs.get(name, ()), slot})), node.inputs[slot]
        if scale.size == 1:
            earlier = scales.get(tensor, 0.0)
            # A tensor has one scale, and the widest clips none of its readers' values.
            scales[tensor] = max(float(scale.item()), 0.0 if isinstance(earlier, tuple) else earlier)
        elif axis == channel_axis(model, node, slot):
            scales[tensor] = tuple(scale.tolist())
    return Quantization(inputs, scales) if inputs else None
