"""Which inputs of which nodes are quantized, and with what scales."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from precbisect.common.formats import INT8
from precbisect.common.signature import Array
from precbisect.graph.model import Model, Node
from precbisect.plan.schema import SCALE_RANGE

# From this opset on, QuantizeLinear takes a scale for each channel.
QDQ_OPSET = 13
# One number, or for a weight one for each output channel.
Scale = float | tuple[float, ...]


@dataclass(frozen=True)
class Quantization:
    # For each node in INT8, the places among its inputs that get a QuantizeLinear and a DequantizeLinear.
    inputs: Mapping[str, tuple[int, ...]]
    # By tensor. A weight that has none is scaled to the largest magnitude of each output channel.
    scales: Mapping[str, Scale]

    def __hash__(self) -> int:
        return self._hash

    @cached_property
    def _hash(self) -> int:
        # Of numbers alone, since those of names differ between processes and this is pickled.
        return hash((len(self.inputs), frozenset(self.scales.values())))

    def among(self, nodes: Collection[str]) -> "Quantization | None":
        """With only these nodes in INT8. None if that leaves none."""
        inputs = {name: slots for name, slots in self.inputs.items() if name in nodes}
        return replace(self, inputs=inputs) if inputs else None

    def settings(self, node: Node) -> tuple[tuple[int, Scale | None], ...]:
        """All that decides how this node's inputs are rounded."""
        return tuple((slot, self.scales.get(node.inputs[slot])) for slot in self.inputs.get(node.id, ()))

    def scale_at(self, model: Model, node: Node, slot: int) -> tuple[Array, int | None]:
        """The input's scale in FP32, and the axis that it lies along if it has one for each channel."""
        weight, axis = weight_of(model, node.inputs[slot]), channel_axis(model, node, slot)
        if (given := self.scales.get(node.inputs[slot])) is not None:
            return np.asarray(given, np.float32), axis if isinstance(given, tuple) else None
        assert weight is not None, "every activation has a scale"
        others = tuple(at for at in range(weight.ndim) if at != axis)
        return scale_for(np.abs(weight).max(others, initial=0)), axis


def weight_of(model: Model, value: str) -> Array | None:
    """A constant, even behind the Transposes that an export with no constant folding leaves."""
    return model.cached(_weight_of, value)


def _weight_of(model: Model, value: str) -> Array | None:
    node = model.producer.get(model.origin(value))
    if node and node.op_type == "Transpose" and (stored := weight_of(model, node.inputs[0])) is not None:
        return stored.transpose(node.attribute("perm"))
    return model.constant(value)


def scale_for(limit: Array | float) -> Array:
    """TensorRT takes only scales above zero. Any does for values that are all zero."""
    scale = np.asarray(limit, np.float32) / np.float32(INT8.largest)
    return np.where(scale > SCALE_RANGE[0], np.minimum(scale, np.float32(SCALE_RANGE[1])), np.float32(1))


def channel_axis(model: Model, node: Node, slot: int) -> int | None:
    """If this input is a product's weight, the axis of its output channels."""
    if slot != 1 or (weight := weight_of(model, node.inputs[slot])) is None or weight.ndim < 2:
        return None
    gemm = 0 if node.attribute("transB") else 1
    return {"Conv": 0, "ConvTranspose": 1, "Gemm": gemm, "MatMul": weight.ndim - 1}.get(node.op_type)


def quantized(values: Array, scale: Array, axis: int | None) -> Array:
    """What a QuantizeLinear and a DequantizeLinear make of the values."""
    spread = scale if axis is None else scale.reshape(-1, *[1] * (values.ndim - axis - 1))
    return INT8.round_scaled(values, spread)
