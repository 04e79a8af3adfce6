"""Where an engine converts tensors between INT8 and floats. Each conversion is a kernel of its own.

An INT8 Conv writes INT8 only if all that reads its result is in INT8. Otherwise it writes FP32, which is then
converted for each kind of reader. So INT8 pays in unbroken runs of layers, and seldom in single ones.
"""

import math
from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

from precbisect.common.signature import Shape
from precbisect.graph.model import Model
from precbisect.graph.schemas import Kind
from precbisect.precision.placement import FUSES, Inputs

# The time to convert a value either way, in the units of `latency_between`. TensorRT 8.6 on an H200 gave 30
# for ResNet-50 and 20 for MobileNetV3. Only the order of moves depends on it.
_CONVERSION = 25


class Handover(NamedTuple):
    """A tensor between groups, which are given by their places. None stands for a layer in no group."""

    size: int
    maker: int | None
    readers: frozenset[int | None]

    def cost(self, in_int8: Collection[int]) -> float:
        reading = [reader in in_int8 for reader in self.readers]
        if self.maker in in_int8 and all(reading):
            return 0
        return _CONVERSION * self.size * ((self.maker in in_int8) + any(reading))


def handovers(model: Model, groups: Sequence[Inputs], shapes: Mapping[str, Shape]) -> list[Handover]:
    """Those around convolutions. A matrix product converts within its own kernel."""
    places = {name: at for at, group in enumerate(groups) for name in group}
    readers: dict[str, set[int | None]] = {name: {None} for name in model.graph.outputs}
    found = []
    for node in (node for node in reversed(model.graph.nodes) if node.kind is not Kind.MEASURE):
        after = {reader for name in node.outputs for reader in readers.get(name, ())}
        place = places.get(node.id)
        slots = () if place is None else groups[place][node.id]
        passes_on = node.op_type in FUSES or node.kind is Kind.MOVE
        inputs = {slot: name for slot, name in enumerate(node.inputs) if name in model.varying}
        for slot, name in inputs.items():
            readers.setdefault(name, set()).update(
                {place} if slot in slots else after if passes_on else {None}
            )
        is_whole = bool(slots) and inputs.keys() <= set(slots)
        if node.op_type.startswith("Conv") or (is_whole and node.op_type not in ("MatMul", "Gemm")):
            found.append(Handover(math.prod(shapes.get(node.outputs[0], ())), place, frozenset(after)))
    reached = {reader for each in found for reader in each.readers}
    for at, group in enumerate(groups):
        if at not in reached and (first := model.nodes[next(iter(group))]).op_type.startswith("Conv"):
            found.append(Handover(math.prod(shapes.get(first.inputs[0], ())), None, frozenset({at})))
    return found
