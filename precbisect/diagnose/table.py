"""From the statistics to the rows that people read."""

import math
from collections.abc import Collection
from dataclasses import replace

from precbisect.common.formats import FP16
from precbisect.diagnose.measures import NOTABLE_ERROR, mild_limit, severity
from precbisect.diagnose.ranges import Hazards, find_hazards
from precbisect.diagnose.regions import measure_regions
from precbisect.diagnose.stats import ErrorTable, TensorStats
from precbisect.graph.model import Model
from precbisect.plan.schema import Environment
from precbisect.results.records import Layer, Trace, WeightNote

# Error has blown up where it is this large, and this many times what the node was given.
_BLOWN_UP = 5 * NOTABLE_ERROR
_JUMP = 5


def telling_errors(stats: TensorStats, table: ErrorTable) -> dict[str, float | None]:
    """Each node's error, leaving out saturation that was measured to be harmless."""
    harmful, nodes = find_hazards(stats).values, stats.model.nodes
    return {
        name: e.in_range if harmful.isdisjoint(nodes[name].outputs) else e.raw for name, e in table.items()
    }


def jumps(model: Model, errors: dict[str, float | None], floor: float) -> dict[str, float]:
    """The nodes whose error is above `floor` and far above that of their inputs, in execution order."""
    found = {}
    for node in model.in_order(errors):
        error = severity(errors.get(node.id))
        given = max((severity(errors.get(feeder.id)) for feeder in model.feeders(node)), default=0.0)
        if error > floor and error > _JUMP * given:
            found[node.id] = error
    return found


def _judged_weights(model: Model, stats: TensorStats, hazards: Hazards) -> tuple[WeightNote, ...]:
    """An infinite mask or a vanished epsilon may do its harm some nodes after its layer."""
    notes = stats.weights.values()
    suspects = {note.layer for note in notes if note.vanished == note.size and not note.matters}
    layers = [name for name in suspects if stats.peak_of(model.nodes[name].outputs) <= FP16.largest]
    regions = zip(layers, measure_regions(stats, [{name} for name in layers]), strict=True)
    harmed = {layer for layer, region in regions if any(map(region.underflows_at, region.errors))}
    return tuple(
        replace(note, matters=True)
        if (note.overflow and note.name in hazards.values) or (note.vanished and note.layer in harmed)
        else note
        for note in notes
    )


def build_trace(
    stats: TensorStats,
    environment: Environment,
    tables: tuple[ErrorTable, ErrorTable, ErrorTable | None],
    pinned: Collection[str] = (),
) -> Trace:
    """`tables` holds the accumulated errors, the local ones, and the accumulated ones under the plan."""
    model, hazards = stats.model, find_hazards(stats)
    before, local, after = (telling_errors(stats, table) if table else {} for table in tables)
    layers = []
    for node in model.nodes.values():
        measured = [name for name in node.outputs if name in stats.peak]
        floor = min((stats.floor[name] for name in measured), default=math.inf)
        layers.append(
            Layer(
                name=node.id,
                op_type=node.op_type,
                module=node.module,
                producers=tuple(feeder.id for feeder in model.feeders(node)),
                max_abs=stats.peak_of(measured) if measured else None,
                min_abs=floor if math.isfinite(floor) else None,
                error=before.get(node.id),
                local_error=local.get(node.id),
                error_after=after.get(node.id),
                pinned=node.id in pinned,
            )
        )
    weights = _judged_weights(model, stats, hazards)
    # A mild leap early on must not hide the one that ruins the outputs.
    ends = (model.producer[name].id for name in model.graph.outputs if name in model.producer)
    mild = mild_limit(severity(before.get(name)) for name in ends)
    error_jumps = jumps(model, before, max(_BLOWN_UP, mild)) or jumps(model, before, _BLOWN_UP)
    first = next(iter(error_jumps), None)
    return Trace(environment, tuple(layers), first, weights)


def harmless_overflows(stats: TensorStats) -> list[str]:
    """The nodes whose results become infinite without changing what later ops make of them."""
    model, hazards = stats.model, find_hazards(stats)
    return [
        node.id
        for node in model.in_order(model.pinnable - hazards.nodes)
        if any(
            stats.peak.get(name, 0.0) > FP16.largest and name not in hazards.values for name in node.outputs
        )
    ]
