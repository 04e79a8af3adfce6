"""What a pin is expected to cost in time, and which nodes repeat one another."""

from collections.abc import Iterable, Mapping

from precbisect.graph.model import Model, Node
from precbisect.graph.ops import Trait
from precbisect.trace.survey import Survey

# About how many multiply-adds a GPU does in the time that it takes to move one value.
_MULTIPLY_ADDS_PER_VALUE = 50
# A pin between the two MatMuls of an attention block breaks its fused kernel.
_BROKEN_FUSION = 4
_LONGEST_SCORE_CHAIN = 4


def work_of(model: Model, survey: Survey) -> dict[str, float]:
    """Each node's share of a run's time, in arbitrary units."""
    work = ((name, survey.work[name]) for name in model.nodes)
    return {name: 1 + w.elements + w.multiply_adds / _MULTIPLY_ADDS_PER_VALUE for name, w in work}


def pin_costs(model: Model, survey: Survey) -> dict[str, float]:
    fused = _attention_scores(model)
    return {
        name: work * _BROKEN_FUSION if name in fused else work
        for name, work in work_of(model, survey).items()
    }


def dear_nodes(model: Model) -> frozenset[str]:
    """Those that lose the tensor cores or a fused kernel when pinned. Other pins only move more bytes."""
    return _attention_scores(model) | {node.id for node in model.nodes.values() if node.has(Trait.PRODUCT)}


def _attention_scores(model: Model) -> frozenset[str]:
    # How many nodes lie from here to a Softmax that feeds a MatMul.
    hops: dict[Node, int] = {}
    for node in reversed(model.nodes.values()):
        if node.id not in model.pinnable:
            continue
        readers = model.readers_past_movers(node)
        ahead = [hops[reader] + 1 for reader in readers if reader in hops and reader.op_type != "MatMul"]
        if node.op_type == "Softmax" and any(reader.op_type == "MatMul" for reader in readers):
            ahead = [0]
        if ahead and min(ahead) <= _LONGEST_SCORE_CHAIN:
            hops[node] = min(ahead)
    return frozenset(node.id for node in hops)


def total_cost(costs: Mapping[str, float], names: Iterable[str]) -> float:
    # In a fixed order, so that ties fall the same way in every run.
    return sum(costs[name] for name in sorted(names))


def repeats(model: Model, names: Iterable[str], costs: Mapping[str, float]) -> list[frozenset[str]]:
    """Group the nodes that play the same part in repeated blocks, judged by their neighbours' ops.

    The dearest group comes first.
    """
    alike: dict[tuple[object, ...], set[str]] = {}
    for node in model.in_order(names):
        before = tuple(feeder.op_type for feeder in model.feeders(node))
        after = frozenset(reader.op_type for reader in model.readers(node))
        alike.setdefault((node.op_type, before, after), set()).add(node.id)
    return sorted(map(frozenset, alike.values()), key=lambda group: -total_cost(costs, group))
