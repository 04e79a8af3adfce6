"""The nodes that must be FP32 so that no harmful overflow happens, with headroom."""

from dataclasses import dataclass

from precbisect.common.formats import FP16
from precbisect.diagnose.measures import FEEDER_HEADROOM, NEAR_FP16_MAX
from precbisect.diagnose.stats import TensorStats
from precbisect.graph.schemas import Kind


@dataclass(frozen=True)
class Hazards:
    # The large values whose overflow would do harm, and the nodes that make or read them.
    values: frozenset[str]
    nodes: frozenset[str]


def find_hazards(stats: TensorStats) -> Hazards:
    model = stats.model
    edges = [(value, reader) for value, reader in stats.harmful if reader is None or reader in model.live]
    nodes = {reader for _, reader in edges if reader}
    nodes |= {name for name, peak in stats.inner_peak.items() if peak > NEAR_FP16_MAX} & model.live
    values = {value for value, _ in edges}
    pending = list(values)
    for value in pending:
        if producer := model.producer.get(value):
            nodes.add(producer.id)
            if producer.kind is Kind.MOVE:
                sources = {name for name in producer.inputs if stats.is_large(name)} - values
                values |= sources
                pending += sources
    streams = {model.producer[value] for value in values if value in model.producer}
    streams = {node for node in streams if node.op_type == "Add"}
    for name in model.pinnable - nodes:
        node = model.nodes[name]
        if stats.peak_of(node.outputs) > FP16.largest / FEEDER_HEADROOM:
            readers = model.readers_past_movers(node)
            if readers and all(r in streams for r in readers):
                nodes.add(name)
    return Hazards(frozenset(values), frozenset(nodes & model.pinnable))
