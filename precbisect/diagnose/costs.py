"""What a pin is expected to cost in time."""

from collections.abc import Callable, Iterable, Mapping, Sequence

from precbisect.common.formats import FP16, FP32, Format
from precbisect.diagnose.stats import TensorStats
from precbisect.graph.model import Model
from precbisect.graph.ops import Trait
from precbisect.graph.patterns.attention import attentions
from precbisect.graph.patterns.block import is_stream, parts_of

# About how many multiply-adds a GPU does in the time that it takes to move one value.
_MULTIPLY_ADDS_PER_VALUE = 50
# A pin between the two MatMuls of an attention block breaks its fused kernel, which multiplies its cost.
_BROKEN_FUSION = 4


def work_of(stats: TensorStats) -> dict[str, float]:
    """Each node's share of a run's time, in arbitrary units."""
    work = ((name, stats.work[name]) for name in stats.model.nodes)
    return {name: 1 + w.elements + w.multiply_adds / _MULTIPLY_ADDS_PER_VALUE for name, w in work}


def pin_costs(stats: TensorStats) -> dict[str, float]:
    fused = _attention_nodes(stats.model)
    return {name: work * (_BROKEN_FUSION if name in fused else 1) for name, work in work_of(stats).items()}


def added_latency(stats: TensorStats) -> dict[str, float]:
    """Beside moving twice the bytes, a product in FP32 loses the tensor cores."""
    extra = (FP32.cost / FP16.cost - 1) / _MULTIPLY_ADDS_PER_VALUE
    return {name: cost + extra * stats.work[name].multiply_adds for name, cost in pin_costs(stats).items()}


def latency_between(stats: TensorStats, lower: Format, higher: Format) -> dict[str, float]:
    """What each node adds in the higher format, where it moves twice the bytes."""
    extra = (higher.cost - lower.cost) / FP16.cost / _MULTIPLY_ADDS_PER_VALUE
    return {name: 1 + work.elements / 2 + extra * work.multiply_adds for name, work in stats.work.items()}


def costly_nodes(model: Model, with_streams: bool = False) -> frozenset[str]:
    """Those that lose the tensor cores or a fused kernel when pinned. Other pins only move more bytes."""
    nodes = (
        n for n in model.nodes.values() if n.has(Trait.PRODUCT) or (with_streams and is_stream(model, n))
    )
    return _attention_nodes(model) | {node.id for node in nodes}


def _attention_nodes(model: Model) -> frozenset[str]:
    return model.pinnable & {node.id for attention in attentions(model) for node in attention.path}


def total_cost(costs: Mapping[str, float], names: Iterable[str]) -> float:
    # In a fixed order, so that ties fall the same way in every run.
    return sum(costs[name] for name in sorted(names))


def grouping_by_place(
    model: Model, costs: Mapping[str, float], order: Sequence[str]
) -> Callable[[frozenset[str]], list[list[str]]]:
    """Groups nodes by their place in a block: the costliest group first, and each in this order."""
    place = {name: at for at, name in enumerate(order)}.__getitem__
    return lambda names: [sorted(part, key=place) for part in groups_by_cost(model, names, costs)]


def groups_by_cost(model: Model, names: Iterable[str], costs: Mapping[str, float]) -> list[frozenset[str]]:
    """The parts that these nodes make, the costliest first."""
    return sorted(parts_of(model, names), key=lambda part: -total_cost(costs, part))
