"""From the INT8 that a plan records, or that a model's Q/DQ nodes gave it, to a quantization."""

from collections.abc import Iterator

import numpy as np

from precbisect.errors import PlanError
from precbisect.graph.model import Model, QuantizedInput
from precbisect.plan.schema import SCALE_RANGE, Int8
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
    """None if only weights were quantized, since nothing then computes in INT8.

    A tensor whose scales cannot be kept has none here, and so gets a new one.
    """
    inputs: dict[str, tuple[int, ...]] = {}
    for name, slot, _, _ in _given_inputs(model):
        inputs[name] = tuple(sorted({*inputs.get(name, ()), slot}))
    given, scales = _given_scales(model), dict[str, Scale]()
    for tensor, found in given.items():
        if len(numbers := [each for each in found if isinstance(each, float)]) == len(found):
            # A tensor has one scale, and the widest clips none of its readers' values.
            scales[tensor] = max(numbers)
        elif len(found) == 1 and (only := next(iter(found))):
            scales[tensor] = only
    return None if model.varying.isdisjoint(given) else Quantization(inputs, scales)


def scales_not_kept(model: Model) -> list[str]:
    """The tensors that the model gives several scales, or scales along an axis that TensorRT cannot take."""
    return [tensor for tensor, found in _given_scales(model).items() if len(found) > 1 or None in found]


def _given_scales(model: Model) -> dict[str, set[Scale | None]]:
    """Those of each tensor's readers. None stands for scales along an axis that TensorRT cannot take."""
    found: dict[str, set[Scale | None]] = {}
    for name, slot, scale, axis in _given_inputs(model):
        node, values = model.nodes[name], np.clip(scale.astype(np.float64), *SCALE_RANGE).ravel().tolist()
        by_channel = tuple(values) if axis == channel_axis(model, node, slot) else None
        found.setdefault(node.inputs[slot], set()).add(by_channel if values[1:] else values[0])
    return found


def _given_inputs(model: Model) -> Iterator[QuantizedInput]:
    """A weight's scales pass through a Transpose to the product, as they do in TensorRT."""
    pending = list(model.quantized_inputs)
    for each in pending:
        node = model.nodes[each.node]
        if (weight := weight_of(model, node.inputs[each.slot])) is None:
            yield each
            continue
        axis = each.axis % max(weight.ndim, 1)
        if node.op_type != "Transpose":
            yield each._replace(axis=axis)
            continue
        axis = list(node.attribute("perm", range(weight.ndim)[::-1])).index(axis)
        for reader in (reader for reader in model.readers(node) if reader is model.graph.nodes[reader.top]):
            slots = (slot for slot in reader.low_inputs if reader.inputs[slot] == node.outputs[0])
            pending += [QuantizedInput(reader.id, slot, each.scale, axis) for slot in slots]
