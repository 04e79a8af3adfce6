"""The one decision of which format each node and tensor has under a set of pins.

The emulator, the typed graph and TensorRT's layer constraints all read it, so they cannot drift apart.
Saved plans depend on these rules: a change to them needs a new `TYPING_RULES` and must keep the old ones.
"""

from collections.abc import Collection
from dataclasses import dataclass, replace
from typing import NamedTuple

from precbisect.common.formats import FP16, FP32, Format
from precbisect.graph.importers import importer_of
from precbisect.graph.model import Model, Node
from precbisect.graph.schemas import Kind
from precbisect.plan.schema import TYPING_RULES
from precbisect.precision.placement import in_int8_kernels
from precbisect.precision.quantization import Quantization
from precbisect.precision.shaping import index_arithmetic, shape_arithmetic


@dataclass(frozen=True)
class Typing:
    # Those in `low_format`. The other nodes and values keep the types that their author gave them.
    low_nodes: frozenset[str]
    low_values: frozenset[str]
    # The pins, and the movers that carry FP32 values to and from them.
    pinned: frozenset[str]
    forced_low: frozenset[str]
    # In FP32 with no pin, because some runtime cannot have them low. A builder that could is held to it.
    without_fp16: frozenset[str] = frozenset()
    low_format: Format = FP16
    # The nodes in INT8. They, and what is fused with them, are typed FP32 between their Q/DQ nodes.
    quantization: Quantization | None = None
    in_int8_kernels: frozenset[str] = frozenset()

    @property
    def is_mixed(self) -> bool:
        """Whether the builder is to be allowed more than FP32."""
        return bool(self.low_nodes or self.quantization)

    def node_format(self, node_id: str) -> Format:
        return self.low_format if node_id in self.low_nodes else FP32

    def value_format(self, value: str) -> Format:
        """The format in which a float value is made. A reader may want it in another."""
        return self.low_format if value in self.low_values else FP32


class _Exempt(NamedTuple):
    """The nodes that stay in FP32 with no pin, by the reason. The first two came with rules 2."""

    # They work out sizes or indices. They get no layer constraints: with those, TensorRT 8.6 works constants
    # out in FP16.
    shaping: frozenset[str]
    # Some runtime cannot load or build them in the low format.
    unbuildable: frozenset[str]
    # Their schemas lack the format, so they cannot even be forced low.
    invalid: frozenset[str]


def as_authored(model: Model, rules: int = TYPING_RULES, low_format: Format = FP16) -> frozenset[str]:
    """The nodes that keep their types unless they are forced low, so that a pin on them changes nothing."""
    return frozenset().union(*model.cached(_exempt, rules, low_format))


def _exempt(model: Model, rules: int, low_format: Format) -> _Exempt:
    invalid = _invalid_in(model, low_format)
    if rules == 1:
        return _Exempt(frozenset(), frozenset(), invalid)
    shaping = shape_arithmetic(model) | index_arithmetic(model)
    nodes = (model.nodes[name] for name in model.pinnable - shaping)
    return _Exempt(shaping, frozenset(n.id for n in nodes if importer_of(n).lacks_fp16(n)), invalid)


def _invalid_in(model: Model, low_format: Format) -> frozenset[str]:
    if low_format == FP16:
        # A node's kind already says whether its schema has FP16.
        return frozenset()
    lowerable = (node for node in model.nodes.values() if node.kind in (Kind.COMPUTE, Kind.MOVE))
    # FP32 is no step down, so with it every node stays as it is.
    return frozenset(n.id for n in lowerable if low_format == FP32 or not model.allows(n, low_format))


def decide(
    model: Model,
    pins: Collection[str],
    forced_low: Collection[str] = (),
    rules: int = TYPING_RULES,
    low_format: Format = FP16,
) -> Typing:
    """Arithmetic is low unless pinned. A node that moves values is low wherever that loses nothing."""
    exempt = model.cached(_exempt, rules, low_format)
    pinned, forced = frozenset(pins), frozenset(forced_low) - exempt.invalid
    authored = frozenset().union(*exempt) - forced
    movers = [node for node in model.nodes.values() if node.kind is Kind.MOVE and node.id not in authored]

    # For each mover: True if a reader needs every bit, False if they all round, None if nothing reads it.
    needs_fp32: dict[str, bool | None] = {}

    def reads_fp32(reader: Node, value: str) -> bool | None:
        if reader.kind is Kind.MEASURE:
            return None
        if reader.id in authored or all(reader.inputs[slot] != value for slot in reader.low_inputs):
            return True
        if reader.kind is not Kind.MOVE or reader.id in forced:
            return reader.id in pinned
        # A plan lists carriers as pins, so a pin on a mover that nothing reads must change nothing.
        return None if needs_fp32[reader.id] is None else needs_fp32[reader.id] or reader.id in pinned

    for node in reversed(movers):
        needs = {
            reads_fp32(reader, value) for value in node.outputs for reader in model.consumers.get(value, ())
        }
        if True in needs or not model.boundary.isdisjoint(node.outputs):
            needs_fp32[node.id] = True
        else:
            needs_fp32[node.id] = False if False in needs else None

    low_nodes: set[str] = set()
    fp32_nodes: set[str] = set()
    low_values: set[str] = set()
    for node in model.nodes.values():
        if node.kind not in (Kind.COMPUTE, Kind.MOVE) or node.id in authored:
            continue
        low = node.id not in pinned
        if low and node.kind is Kind.MOVE and node.id not in forced:
            rounded = bool(node.low_inputs) and all(
                node.inputs[slot] in low_values for slot in node.low_inputs
            )
            low = rounded or needs_fp32[node.id] is False
        (low_nodes if low else fp32_nodes).add(node.id)
        if low:
            low_values.update(node.outputs[slot] for slot in node.low_outputs)
    carried = _with_carriers(model, pinned, fp32_nodes)
    held = (exempt.unbuildable - forced) | (
        (model.cached(_split_and_never_low) | exempt.invalid) - exempt.shaping
    )
    return Typing(frozenset(low_nodes), frozenset(low_values), carried, forced & low_nodes, held, low_format)


def with_quantization(model: Model, typing: Typing, quantization: Quantization, rules: int) -> Typing:
    """A node that is pinned, or forced to FP16, is not quantized."""
    fixed = (typing.pinned & model.pinnable) | typing.forced_low
    if not (active := quantization.among(model.nodes.keys() - fixed)):
        return typing
    fused = in_int8_kernels(model, active.inputs, fixed)
    wide = decide(model, typing.pinned | fused, typing.forced_low, rules, typing.low_format)
    return replace(wide, pinned=typing.pinned - fused, quantization=active, in_int8_kernels=fused)


def _split_and_never_low(model: Model) -> frozenset[str]:
    """The parser makes ordinary layers of these, which a builder is free to run in FP16."""
    fixed = (node for node in model.nodes.values() if node.kind is Kind.FIXED)
    return frozenset(n.id for n in fixed if importer_of(n).is_split and n.inputs[0] in model.floats)


def _with_carriers(model: Model, pins: frozenset[str], fp32_nodes: set[str]) -> frozenset[str]:
    reached = set(pins)
    frontier = [model.nodes[name] for name in pins]
    for node in frontier:
        before = [model.producer.get(node.inputs[slot]) for slot in node.low_inputs]
        after = [
            reader for slot in node.low_outputs for reader in model.consumers.get(node.outputs[slot], ())
        ]
        for neighbour in (*before, *after):
            if neighbour and neighbour.id in fp32_nodes and neighbour.id not in reached:
                reached.add(neighbour.id)
                frontier.append(neighbour)
    return frozenset(reached)
