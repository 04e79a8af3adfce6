"""The one decision of which nodes and tensors are in the low format under a set of pins.

The emulator, the typed graph and TensorRT's layer constraints all read it, so they cannot drift apart.
Saved plans depend on these rules: a change to them needs a new `TYPING_RULES` and must keep the old ones.
"""

from collections.abc import Collection
from dataclasses import dataclass
from weakref import WeakKeyDictionary

from precbisect.graph.importers import importer_of
from precbisect.graph.model import Model, Node
from precbisect.graph.schemas import Kind
from precbisect.plan.schema import TYPING_RULES
from precbisect.precision.shaping import index_arithmetic, shape_arithmetic

# Rules 2 leave two kinds of node as authored: those that work out sizes or indices, and those that lack FP16
# somewhere. The first get no layer constraints: with them, TensorRT 8.6 works constants out in FP16.
_AUTHORED: WeakKeyDictionary[Model, tuple[frozenset[str], frozenset[str]]] = WeakKeyDictionary()


@dataclass(frozen=True)
class Typing:
    low_nodes: frozenset[str]
    low_values: frozenset[str]
    # The pins, and the movers that carry FP32 values to and from them.
    pinned: frozenset[str]
    forced_low: frozenset[str]
    # In FP32 with no pin, because some runtime cannot have them in FP16. A builder that could is held to it.
    without_fp16: frozenset[str] = frozenset()


def as_authored(model: Model, rules: int = TYPING_RULES) -> frozenset[str]:
    """The nodes that keep their types unless they are forced low, so that a pin on them changes nothing."""
    return frozenset().union(*_authored(model, rules))


def _authored(model: Model, rules: int) -> tuple[frozenset[str], frozenset[str]]:
    if rules == 1:
        return frozenset(), frozenset()
    if model not in _AUTHORED:
        shaping = shape_arithmetic(model) | index_arithmetic(model)
        nodes = (model.nodes[name] for name in model.pinnable - shaping)
        lacking = frozenset(node.id for node in nodes if importer_of(node).lacks_fp16(node))
        _AUTHORED[model] = shaping, lacking
    return _AUTHORED[model]


def decide(
    model: Model, pins: Collection[str], forced_low: Collection[str] = (), rules: int = TYPING_RULES
) -> Typing:
    """Arithmetic is low unless pinned. A node that moves values is low wherever that loses nothing."""
    pinned, forced = frozenset(pins), frozenset(forced_low)
    shaping, lacking = _authored(model, rules)
    authored = (shaping | lacking) - forced
    movers = [node for node in model.nodes.values() if node.kind is Kind.MOVE and node.id not in authored]

    # For each mover: True if a reader wants every bit, False if they all round, None if nothing reads it.
    wanted: dict[str, bool | None] = {}

    def wants(reader: Node, value: str) -> bool | None:
        if reader.kind is Kind.MEASURE:
            return None
        if reader.id in authored or all(reader.inputs[slot] != value for slot in reader.low_inputs):
            return True
        if reader.kind is not Kind.MOVE or reader.id in forced:
            return reader.id in pinned
        # A plan lists carriers as pins, so a pin on a mover that nothing reads must change nothing.
        return None if wanted[reader.id] is None else wanted[reader.id] or reader.id in pinned

    for node in reversed(movers):
        wishes = {wants(reader, value) for value in node.outputs for reader in model.consumers.get(value, ())}
        if True in wishes or not model.boundary.isdisjoint(node.outputs):
            wanted[node.id] = True
        else:
            wanted[node.id] = False if False in wishes else None

    low_nodes: set[str] = set()
    high_nodes: set[str] = set()
    low_values: set[str] = set()
    for node in model.nodes.values():
        if node.kind not in (Kind.COMPUTE, Kind.MOVE) or node.id in authored:
            continue
        low = node.id not in pinned
        if low and node.kind is Kind.MOVE and node.id not in forced:
            rounded = bool(node.low_inputs) and all(
                node.inputs[slot] in low_values for slot in node.low_inputs
            )
            low = rounded or wanted[node.id] is False
        (low_nodes if low else high_nodes).add(node.id)
        if low:
            low_values.update(node.outputs[slot] for slot in node.low_outputs)
    carried = _with_carriers(model, pinned, high_nodes)
    held = (lacking - forced) | (_split_and_never_low(model) - shaping)
    return Typing(frozenset(low_nodes), frozenset(low_values), carried, forced & low_nodes, held)


def _split_and_never_low(model: Model) -> frozenset[str]:
    """The parser makes ordinary layers of these, which a builder is free to run in FP16."""
    fixed = (node for node in model.nodes.values() if node.kind is Kind.FIXED)
    return frozenset(n.id for n in fixed if importer_of(n).is_split and n.inputs[0] in model.floats)


def _with_carriers(model: Model, pins: frozenset[str], high_nodes: set[str]) -> frozenset[str]:
    reached = set(pins)
    frontier = [model.nodes[name] for name in pins]
    for node in frontier:
        before = [model.producer.get(node.inputs[slot]) for slot in node.low_inputs]
        after = [
            reader for slot in node.low_outputs for reader in model.consumers.get(node.outputs[slot], ())
        ]
        for neighbour in (*before, *after):
            if neighbour and neighbour.id in high_nodes and neighbour.id not in reached:
                reached.add(neighbour.id)
                frontier.append(neighbour)
    return frozenset(reached)
