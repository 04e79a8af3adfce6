"""From measurements to findings: which nodes create error, and which only carry their values."""

import math
from collections import ChainMap
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass, field, replace

import numpy as np

from precbisect.common.formats import FP16
from precbisect.diagnose.facts import tail_of
from precbisect.diagnose.findings import Fault, Finding, Link
from precbisect.diagnose.measures import HEADROOM, NOTABLE_ERROR, severity
from precbisect.diagnose.ranges import find_hazards
from precbisect.diagnose.regions import Region, measure_regions
from precbisect.diagnose.stats import TensorStats
from precbisect.diagnose.table import jumps
from precbisect.graph.model import Model, Node
from precbisect.graph.ops import Trait
from precbisect.graph.patterns.norm import split_norms, squares
from precbisect.graph.schemas import Kind

# Further from a source than this, nothing shows that a node matters for its sake.
_LONGEST_CHAIN = 6
_GROSS_ERROR = 0.02
# One step of FP16 is this much of the spread of values that share a large offset.
_COARSE_STEP = 0.01
# Digits that their one varying input has lost are missing from their result too.
_KEEP_LOSS = ("Ceil", "Div", "Floor", "Mod", "Mul", "Round")

# By node.
Findings = Mapping[str, Finding]


@dataclass(frozen=True)
class Evidence:
    """What a closer look at an assignment that missed has shown."""

    # The emulated error of nodes where it leaps once the range faults are mended.
    error_jumps: Mapping[str, float] = field(default_factory=dict)
    # Each node's own error on the engine.
    on_engine: Mapping[str, float | None] = field(default_factory=dict)
    # The nodes beside tensors whose marking mends the engine.
    beside_marks: frozenset[str] = frozenset()


def diagnose_ranges(stats: TensorStats) -> Findings:
    """The nodes whose values do harm by overflowing, or come near it."""
    model, large = stats.model, find_hazards(stats).nodes
    found: dict[str, Finding] = {}
    sources: dict[str, Finding] = {}
    for node in (node for node in model.nodes.values() if node.id in large or node.kind is Kind.MOVE):
        inputs = sorted(node.inputs, key=lambda name: -stats.peak.get(name, 0.0))
        source = next((sources[name] for name in inputs if name in sources and stats.is_large(name)), None)
        if node.id in large:
            given, made = stats.peak_of(node.inputs), stats.peak_of(node.outputs)
            made = max(made, stats.inner_peak.get(node.id, 0.0))
            numbers = {"max_input": given, "max_output": made}
            grows = given <= FP16.largest and made > min(HEADROOM * given, FP16.largest)
            # Beside values that still fit, what overflows is the node's own, such as a batch norm's variance.
            brings_more = source and source.link is Link.NEAR_LIMIT and given > FP16.largest
            if source is None or brings_more or grows or squares(model, node):
                source = found[node.id] = _too_large(stats, node, numbers)
            else:
                found[node.id] = Finding(node.id, source.fault, Link.READS, source.node, numbers=numbers)
        if source:
            sources.update(dict.fromkeys(node.outputs, source))
    return {**found, **diagnose_needed(stats, frozenset(), found, Evidence())}


def diagnose_split_norms(model: Model, known: Findings) -> Findings:
    """A norm's other nodes follow the fault that it is known to have, or else its square."""
    found: dict[str, Finding] = {}
    for norm in split_norms(model):
        faulty = model.in_order(norm.nodes & known.keys())
        first = faulty[0].id if faulty else norm.square.id
        for name in norm.nodes - known.keys() - found.keys():
            member = Finding(name, Fault.SPLIT_NORM, Link.SAME_FAULT, first)
            found[name] = Finding(name, Fault.SPLIT_NORM) if name == first else member
    return found


def diagnose_needed(
    stats: TensorStats, needed: frozenset[str], known: Findings, evidence: Evidence
) -> Findings:
    """Why bisection needed these nodes.

    A node that is only near the limit may be needed for its resolution too, which is the better reason.
    """
    near = {n for n, f in known.items() if known.get(f.source or n, f).link is Link.NEAR_LIMIT}
    clusters = [(c, _local_faults(stats, c, evidence)) for c in _clusters(stats.model, needed | near)]
    unclear = [c for c, sources in clusters if not sources and any(node.id in needed for node in c)]
    regions = iter(measure_regions(stats, [{node.id for node in cluster} for cluster in unclear]))
    found: dict[str, Finding] = {}
    for cluster, sources in clusters:
        if not any(node.id in needed for node in cluster):
            sources = _faults_at_readers(stats, cluster) | sources
            # The search did not ask for these, so only a gross fault outweighs headroom as their reason.
            sources = {n: f for n, f in sources.items() if severity(f.numbers["local_error"]) > _GROSS_ERROR}
        elif not sources:
            sources = _shared_fault(stats, cluster, next(regions), evidence) or _offsets(stats, cluster)
        found |= _with_carriers(stats, cluster, sources, needed, evidence)
    return found


def diagnose_spread(model: Model, group: frozenset[str], error: float) -> Findings:
    """`error` is what the outputs show with this group alone in FP16."""
    first, *others = (node.id for node in model.in_order(group))
    finding = Finding(first, Fault.SPREAD, numbers={"group_size": len(group), "group_error": error})
    return {first: finding} | {name: replace(finding, node=name, source=first) for name in others}


def diagnose_offsets(stats: TensorStats) -> Findings:
    """The last node to give an output a large common offset, and those that carry it there."""
    model = stats.model
    large = [name for name in model.graph.outputs if stats.peak.get(name, 0) > 1 / _COARSE_STEP]
    tail = tail_of(model, large)
    last = {model.producer.get(name) for name in (*large, *(n for t in tail for n in t.inputs))}
    cluster = model.in_order(model.pinnable & {node.id for node in (*tail, *last) if node})
    sources = _offsets(stats, cluster)
    needed = {name for node in sources for name in (node.id, *model.downstream(node))}
    return _with_carriers(stats, [n for n in cluster if n.id in needed], sources, needed, Evidence())


def as_untried(findings: Findings) -> Findings:
    """For nodes that no trial was without, only a notable fault of their own is a reason."""

    def is_reason(finding: Finding) -> bool:
        if finding.fault is Fault.ACCUMULATION:
            return finding.numbers.get("engine_error", 0.0) > NOTABLE_ERROR
        return finding.link is Link.SOURCE and finding.fault in (Fault.UNDERFLOW, Fault.RESOLUTION)

    return {name: f if is_reason(f) else Finding(name, Fault.UNTRIED) for name, f in findings.items()}


def _too_large(stats: TensorStats, node: Node, numbers: dict[str, float]) -> Finding:
    link = Link.SOURCE if max(numbers.values()) > FP16.largest else Link.NEAR_LIMIT
    numbers = {**numbers, "limit": FP16.largest}
    if constant := _large_constant(stats, node):
        return Finding(node.id, Fault.CONSTANT, link, numbers=numbers | {"constant": constant})
    depth = stats.work[node.id].depth
    return Finding(node.id, Fault.OVERFLOW, link, numbers=numbers | ({"depth": depth} if depth > 1 else {}))


def _large_constant(stats: TensorStats, node: Node) -> float:
    """The magnitude of an out-of-range constant that reaches the node as it is, or 0."""
    model, pending, found = stats.model, list(node.inputs), 0.0
    for name in filter(stats.is_large, pending):
        producer = model.producer.get(name)
        if name in model.constants or (producer and producer.op_type in ("Constant", "ConstantOfShape")):
            found = max(found, stats.peak[name])
        elif producer and producer.kind is Kind.MOVE:
            pending += [source for source in producer.inputs if source not in pending]
    return found


def _clusters(model: Model, names: frozenset[str]) -> Iterable[list[Node]]:
    """The groups of these nodes that touch, directly or through movers."""
    unseen = set(names) | {node.id for node in model.nodes.values() if node.kind is Kind.MOVE}
    for start in model.in_order(names):
        if start.id in unseen:
            unseen.remove(start.id)
            cluster = [start]
            for node in cluster:
                touching = {other.id for other in (*model.feeders(node), *model.readers(node))} & unseen
                unseen -= touching
                cluster += [model.nodes[name] for name in touching]
            yield model.in_order(node.id for node in cluster if node.id in names)


def _with_carriers(
    stats: TensorStats,
    cluster: list[Node],
    sources: dict[Node, Finding],
    needed: Collection[str],
    evidence: Evidence,
) -> dict[str, Finding]:
    model, found = stats.model, {}
    upstream, downstream = _reach(model.feeders, sources, cluster), _reach(model.readers, sources, cluster)
    for node in (node for node in cluster if node in sources):
        # Sources that are within reach of each other belong together.
        earlier = _reach(model.feeders, [node], cluster)
        first = next(other for other in cluster if other in sources and other in earlier)
        found[node.id] = replace(sources[node], source=None if first is node else first.id)
    unexplained = []
    for node in (node for node in cluster if node not in sources):
        if source := upstream.get(node):
            found[node.id] = Finding(node.id, sources[source].fault, Link.FEEDS, source.id)
        elif node.id in needed and (source := downstream.get(node)):
            found[node.id] = Finding(node.id, sources[source].fault, Link.FOLLOWS, source.id)
        elif node.id in needed:
            unexplained.append(node)
    computing = [
        node for node in unexplained if node.kind is not Kind.MOVE or node.id in evidence.beside_marks
    ]
    for node in unexplained:
        first = (computing or unexplained)[0]
        if node is first or node in computing:
            own = _unexplained(stats, node, evidence)
            found[node.id] = replace(own, source=None if node is first else first.id)
        else:
            found[node.id] = Finding(node.id, Fault.UNEXPLAINED, Link.MOVES, first.id)
    return found


def _reach(
    neighbours: Callable[[Node], list[Node]], starts: Iterable[Node], cluster: list[Node]
) -> dict[Node, Node]:
    """The nodes a few steps from one of `starts` without leaving the cluster, each with the nearest start."""
    members, nearest = set(cluster), {start: start for start in starts}
    pending = [(start, 0) for start in nearest]
    for node, steps in pending:
        for other in neighbours(node):
            moves = other.kind is Kind.MOVE
            if other not in nearest and (moves or (other in members and steps < _LONGEST_CHAIN)):
                nearest[other] = nearest[node]
                pending.append((other, steps + (not moves)))
    return nearest


def _unexplained(stats: TensorStats, node: Node, evidence: Evidence) -> Finding:
    errors = {"local_error": stats.local[node.id].in_range, "engine_error": evidence.on_engine.get(node.id)}
    numbers = {key: error for key, error in errors.items() if error is not None}
    if node.id in evidence.beside_marks:
        return Finding(node.id, Fault.FUSION, numbers=numbers)
    later = stats.model.downstream(node) & evidence.error_jumps.keys() if evidence.error_jumps else set()
    victim = max(sorted(later), key=evidence.error_jumps.__getitem__, default=None)
    return Finding(node.id, Fault.UNEXPLAINED, victim=victim, numbers=numbers)


def _local_faults(stats: TensorStats, cluster: list[Node], evidence: Evidence) -> dict[Node, Finding]:
    """The faults that show when one node alone is in FP16."""
    sources: dict[Node, Finding] = {}
    for node in cluster:
        on_engine, rounding = evidence.on_engine.get(node.id), severity(stats.local[node.id].in_range)
        depth = stats.work[node.id].depth
        # Each addition can lose half a unit in the last place, and no more.
        if on_engine and depth > 1 and 2 * rounding < on_engine <= depth * FP16.spacing(1) / 2:
            numbers = {"depth": depth, "engine_error": on_engine, "local_error": rounding}
            sources[node] = Finding(node.id, Fault.ACCUMULATION, numbers=numbers)
    if victim := next((node for node in cluster if node.id in stats.underflows), None):
        node = _where_values_vanish(stats, victim, cluster)
        sources[node] = _too_small(stats, node, victim, stats.local[victim.id].raw or 0.0)
    for node in cluster:
        if (error := stats.resolution.get(node.id, 0.0)) > NOTABLE_ERROR:
            sources.setdefault(node, _too_coarse(stats, node, node, error, cluster))
    return sources


def _faults_at_readers(stats: TensorStats, cluster: list[Node]) -> dict[Node, Finding]:
    """The damage may show only at a node that takes no pin, such as a Cast to integers."""
    model = stats.model
    return {
        node: _too_coarse(stats, node, reader, stats.resolution[reader.id], cluster)
        for node in cluster
        for reader in model.readers_past_movers(node)
        if reader.id not in model.pinnable and stats.resolution.get(reader.id, 0.0) > NOTABLE_ERROR
    }


def _shared_fault(
    stats: TensorStats, cluster: list[Node], region: Region, evidence: Evidence
) -> dict[Node, Finding]:
    """A fault that takes several nodes, or that shows only past them."""
    errors = {name: measured.in_range for name, measured in region.errors.items()}
    error_jumps = jumps(stats.model, errors, NOTABLE_ERROR)
    # A node may also magnify no more than the rounding of the unpinned nodes before it.
    error_jumps = error_jumps or {
        node.id: evidence.error_jumps[node.id] for node in cluster if node.id in evidence.error_jumps
    }
    # Where FP32's own result is out of range, the leap is the overflow's, and that has its own culprits.
    error_jumps = {
        n: e for n, e in error_jumps.items() if stats.peak_of(stats.model.nodes[n].outputs) <= FP16.largest
    }
    if not error_jumps:
        return {}
    victim = stats.model.nodes[max(error_jumps, key=error_jumps.__getitem__)]
    error = errors.get(victim.id) or error_jumps[victim.id]
    last = next(node for node in reversed(cluster) if node.order <= victim.order)
    if region.underflows_at(victim.id):
        node = _where_values_vanish(stats, last, cluster)
        return {node: _too_small(stats, node, victim, error)}
    return {last: _too_coarse(stats, last, victim, error, cluster)}


def _offsets(stats: TensorStats, cluster: list[Node]) -> dict[Node, Finding]:
    """The nodes that add a large common offset. Relative to the offset, their error looks ordinary."""

    floors = ChainMap({}, stats.floor)
    ends = [name for node in cluster for name in node.outputs if name in stats.model.graph.outputs]
    if ends := [name for name in ends if stats.compared and stats.peak.get(name, 0) > 1 / _COARSE_STEP]:
        # A few logits, such as those of unused tokens, lie far below the rest.
        values = stats.interpreter.values(stats.compared[0], ends)
        floors |= {name: float(np.percentile(np.abs(v), 2)) for name, v in values.items() if v.size}

    def is_coarse(value: str) -> bool:
        peak = stats.peak.get(value, 0.0)
        spread = peak - floors.get(value, 0.0)
        return (
            value in stats.model.varying
            and 0 < spread < FP16.spacing(peak) / _COARSE_STEP
            and peak <= FP16.largest
        )

    found = {}
    for node in (node for node in cluster if node.op_type in ("Add", "Sub") or node.has(Trait.PRODUCT)):
        if is_coarse(made := node.outputs[0]) and not any(map(is_coarse, node.inputs)):
            peak, error = stats.peak[made], severity(stats.local[node.id].in_range)
            numbers = {"min_output": floors[made], "max_output": peak, "spacing": FP16.spacing(peak)}
            found[node] = Finding(node.id, Fault.RESOLUTION, numbers={**numbers, "local_error": error})
    return found


def _where_values_vanish(stats: TensorStats, last: Node, cluster: list[Node]) -> Node:
    upstream = _reach(stats.model.feeders, [last], cluster)
    nodes = [node for node in cluster if node in upstream]
    tiny = (
        n
        for n in nodes
        if any(0 < stats.peak.get(v, 0) < FP16.smallest_normal for v in (*n.inputs, *n.outputs))
    )
    vanishing = (n for n in nodes if any(stats.floor.get(v, 1) < FP16.smallest for v in n.outputs))
    return next(tiny, None) or next(vanishing, nodes[-1])


def _too_small(stats: TensorStats, node: Node, victim: Node, error: float) -> Finding:
    constants = {v: stats.peak[v] for v in node.inputs if v in stats.model.constants and stats.peak.get(v)}
    numbers = {"limit": FP16.smallest_normal, "local_error": error}
    if (smallest := min(constants.values(), default=math.inf)) < FP16.smallest_normal:
        numbers["constant_size"] = stats.model.constants[min(constants, key=constants.__getitem__)].size
    else:
        smallest = min(stats.floor.get(name, math.inf) for name in (*node.inputs, *node.outputs))
        smallest = min(smallest, stats.inner_floor.get(node.id, math.inf))
    return Finding(node.id, Fault.UNDERFLOW, victim=victim.id, numbers={"smallest": smallest, **numbers})


def _too_coarse(stats: TensorStats, node: Node, victim: Node, error: float, cluster: list[Node]) -> Finding:
    def size(value: str) -> float:
        return stats.fitting_peak.get(value, stats.peak.get(value, 0.0))

    inputs = [stats.sensitive[victim.id]] if victim.id in stats.sensitive else victim.inputs
    read = max(inputs, key=size, default="")
    given, origin = max(size(read), stats.inner_peak.get(victim.id, 0.0)), None
    numbers = {"max_input": given, "spacing": FP16.spacing(given), "local_error": error}
    if victim.op_type in ("Sub", "Add") and (made := stats.peak_of(victim.outputs)) < given / 2:
        numbers["max_output"] = made
    elif size(largest := max(_same_digits(stats, read, cluster)[::-1], key=size)) > 2 * given:
        origin = largest
        key = "max_index" if _holds_indices(stats.model, origin) else "max_origin"
        numbers |= {key: size(origin), "spacing": FP16.spacing(size(origin))}
    return Finding(node.id, Fault.RESOLUTION, victim=victim.id, numbers=numbers, origin=origin)


def _holds_indices(model: Model, value: str) -> bool:
    """Whether it is a float copy of integers that the model has computed."""
    maker = model.producer.get(value)
    if maker is None or maker.op_type != "Cast":
        return False
    return maker.inputs[0] in model.producer and maker.inputs[0] not in model.floats


def _same_digits(stats: TensorStats, value: str, cluster: list[Node]) -> list[str]:
    """The value, and the earlier ones that the cluster only scales, rounds or moves to make it."""
    model, chain = stats.model, [value]
    while node := model.producer.get(chain[-1]):
        data = [name for name in node.inputs if name in model.varying and name in stats.peak]
        moves_all = node.kind is Kind.MOVE and stats.peak_of(data) == stats.peak_of(node.outputs)
        if len(data) != 1 or not (moves_all or (node.op_type in _KEEP_LOSS and node in cluster)):
            break
        chain += data
    return chain
