"""Why each node is pinned: which ones create error, and which only carry their values."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from functools import cached_property

from precbisect.graph.formats import LARGEST, SMALLEST, SMALLEST_NORMAL, spacing
from precbisect.graph.model import Model, Node
from precbisect.graph.norms import split_norms, squares
from precbisect.graph.schemas import Kind
from precbisect.plan import Culprit, Role
from precbisect.spelling import number
from precbisect.targets.distance import MASK_MAGNITUDE
from precbisect.trace import sentences
from precbisect.trace.measures import HEADROOM, NOTABLE_ERROR, severity
from precbisect.trace.ranges import find_hazards
from precbisect.trace.regions import Region, measure_regions
from precbisect.trace.sentences import Diagnosis
from precbisect.trace.survey import Survey
from precbisect.trace.table import jumps

# Further from a source than this, nothing shows that a pin is there for its sake.
_LONGEST_CHAIN = 6
_GROSS_ERROR = 0.02

# A source, then the nodes that are pinned for its sake.
Instance = tuple[Culprit, ...]


@dataclass(frozen=True)
class Evidence:
    model: Model
    survey: Survey
    # Pins that came with their reasons: forced ones, and those of an earlier plan.
    given: Mapping[str, Culprit] = field(default_factory=dict)
    # Pins that only the engine needed, with their local error there.
    on_engine: Mapping[str, float | None] = field(default_factory=dict)
    # The emulated error of nodes where it leaps once the range faults are mended.
    leaps: Mapping[str, float] = field(default_factory=dict)
    # Pins that a limit or a failed build kept the search from trying without.
    unpruned: frozenset[str] = frozenset()
    # Pins that the engine got together, to make split-up norms whole.
    norm_pins: frozenset[str] = frozenset()
    # The nodes beside tensors whose marking mends the engine.
    beside_marks: frozenset[str] = frozenset()

    @cached_property
    def leap_after(self) -> dict[str, str]:
        """For each node that leads to a leap, the largest such leap."""
        found: dict[str, str] = {}
        for node in reversed(self.model.nodes.values()):
            later = [name for r in self.model.readers(node) for name in (r.id, found.get(r.id, ""))]
            if leaps := [name for name in later if name in self.leaps]:
                found[node.id] = max(leaps, key=self.leaps.__getitem__)
        return found


def explain(evidence: Evidence, pinned: frozenset[str]) -> list[Instance]:
    """The first blow-up comes first, and pins that only add headroom come last."""
    model = evidence.model
    given = pinned & evidence.given.keys()
    movers = {name for name in pinned - given if model.nodes[name].kind is Kind.MOVE}
    large = (pinned & find_hazards(model, evidence.survey).nodes) - given
    found = _range_sources(evidence, large, movers)
    # A node that is only near the limit may also be needed for its resolution, which is the better reason.
    near = {name for name in large if found[found[name][0]][1].role == "headroom"}
    norm_pins = (pinned & evidence.norm_pins) - given - large
    clusters = list(_clusters(model, (pinned - given - large - movers - norm_pins) | near, movers))
    regions = measure_regions(evidence.survey, [{node.id for node in cluster} for cluster in clusters])
    for cluster, region in zip(clusters, regions, strict=True):
        found |= _precision_sources(evidence, cluster, region, near)
    # Whatever followed such a node now follows that node's source.
    found = {name: (found[owner][0], culprit) for name, (owner, culprit) in found.items()}
    for node in model.in_order(evidence.unpruned & found.keys()):
        if (culprit := found[node.id][1]).role == "carrier" or culprit.cause == "unexplained":
            found[node.id] = node.id, _culprit(node, sentences.UNPRUNED)
    followers = {name for name in given if evidence.given[name].role == "carrier"}
    found |= {name: (name, evidence.given[name]) for name in given - followers}
    found |= _whole_norms(model, norm_pins, found)

    attached = model.in_order(movers | followers)
    for nodes, neighbours in ((attached, model.feeders), (attached[::-1], model.readers)):
        for node in nodes:
            owner = next((found[other.id][0] for other in neighbours(node) if other.id in found), None)
            if owner and node.id not in found:
                moves = _carrier(node, found[owner][1], "Only moves the FP32 values of {}.")
                found[node.id] = owner, evidence.given.get(node.id, moves)
    found |= {name: (name, evidence.given[name]) for name in followers - found.keys()}
    for name in movers - found.keys():
        node = model.nodes[name]
        found[name] = name, _culprit(node, sentences.unexplained(evidence.survey, node, None), "carrier")

    instances: dict[str, list[Culprit]] = {}
    for node in model.in_order(found):
        owner, culprit = found[node.id]
        members = instances.setdefault(owner, [])
        members.insert(0 if owner == node.id else len(members), culprit)
    lesser = {"headroom": 2, "forced": 3, "unexplained": 1}
    return sorted(
        map(tuple, instances.values()), key=lambda i: lesser.get(i[0].role, lesser.get(i[0].cause, 0))
    )


# For each node, the source that it belongs to, and its own record.
_Found = dict[str, tuple[str, Culprit]]


def _culprit(node: Node, diagnosis: Diagnosis, role: Role = "source") -> Culprit:
    cause, reason, numbers = diagnosis
    return Culprit(
        name=node.id,
        op_type=node.op_type,
        cause=cause,
        role=role,
        reason=reason,
        module=node.module,
        evidence=numbers,
    )


def _carrier(node: Node, source: Culprit, does: str, numbers: dict[str, float] | None = None) -> Culprit:
    reason = does.format(f"'{source.name}'")
    return _culprit(node, Diagnosis(source.cause, reason, numbers or {}), "carrier")


def _range_sources(evidence: Evidence, large: frozenset[str], movers: set[str]) -> _Found:
    model, survey = evidence.model, evidence.survey
    found: _Found = {}
    owners: dict[str, str] = {}
    for node in model.in_order(large | movers):
        inputs = sorted(node.inputs, key=lambda name: -survey.peak.get(name, 0.0))
        owner = next(
            (owners[name] for name in inputs if name in owners and survey.is_large(model, name)), None
        )
        given, made = survey.peak_of(node.inputs), survey.peak_of(node.outputs)
        if node.id in large:
            grows = given <= LARGEST and made > min(HEADROOM * given, LARGEST)
            if owner is None or grows or squares(model, node):
                owner = node.id
                role: Role = "source" if max(given, made) > LARGEST else "headroom"
                found[node.id] = owner, _culprit(node, sentences.too_large(model, survey, node), role)
            else:
                # A mask that is added on the way does not stem from the source.
                what = "the large values" if given >= MASK_MAGNITUDE else f"values up to {number(given)}"
                does = f"Reads {what} that stem from {{}}."
                numbers = {"max_input": given, "max_output": made}
                found[node.id] = owner, _carrier(node, found[owner][1], does, numbers)
        if owner:
            owners.update(dict.fromkeys(node.outputs, owner))
    return found


def _whole_norms(model: Model, pins: frozenset[str], explained: _Found) -> _Found:
    """The added nodes follow the fault that their norm is known to have, or else its square."""
    found: _Found = {}
    for norm in split_norms(model) if pins else ():
        added = model.in_order((norm.nodes & pins) - found.keys())
        diagnosis = sentences.WHOLE_NORM
        if known := model.in_order(norm.nodes & explained.keys()):
            owner = explained[known[0].id][0]
            diagnosis = diagnosis._replace(cause=explained[owner][1].cause)
        elif added:
            owner = (norm.square if norm.square in added else added[0]).id
        for node in added:
            found[node.id] = owner, _culprit(node, diagnosis, "source" if node.id == owner else "carrier")
    return found


def _clusters(model: Model, names: frozenset[str], movers: set[str]) -> Iterable[list[Node]]:
    """The groups of these nodes that touch, directly or through movers."""
    unseen = set(names) | movers
    for start in model.in_order(names):
        if start.id in unseen:
            unseen.remove(start.id)
            cluster = [start]
            for node in cluster:
                touching = {other.id for other in (*model.feeders(node), *model.readers(node))} & unseen
                unseen -= touching
                cluster += [model.nodes[name] for name in touching]
            yield model.in_order(node.id for node in cluster if node.id in names)


def _precision_sources(evidence: Evidence, cluster: list[Node], region: Region, near: set[str]) -> _Found:
    model, survey = evidence.model, evidence.survey
    sources = _local_faults(evidence, cluster) or _shared_fault(evidence, cluster, region)
    if all(node.id in near for node in cluster):
        # The search did not ask for these, so only a gross fault outweighs headroom as their reason.
        sources = {n: d for n, d in sources.items() if severity(d.evidence.get("local_error")) > _GROSS_ERROR}
    upstream = _reach(model.feeders, sources, cluster)
    downstream = _reach(model.readers, sources, cluster)
    found: _Found = {}
    # Sources that are within reach of each other make one instance.
    leads: dict[Node, Node] = {}
    for node in model.in_order(source.id for source in sources):
        earlier = _reach(model.feeders, [node], cluster)
        leads[node] = next((lead for other, lead in leads.items() if other in earlier), node)
        found[node.id] = leads[node].id, _culprit(node, sources[node])
    first_unexplained = None
    for node in (node for node in cluster if node not in sources):
        if source := upstream.get(node):
            does = "Computes values that {} needs unrounded."
        elif node.id in near:
            continue
        elif source := downstream.get(node):
            does = "Would round away what {} keeps in FP32."
        else:
            first_unexplained = first_unexplained or node
            on_engine, leap = evidence.on_engine.get(node.id), evidence.leap_after.get(node.id)
            diagnosis = sentences.unexplained(survey, node, on_engine, leap)
            if node.id in evidence.beside_marks:
                diagnosis = sentences.FUSED._replace(evidence=diagnosis.evidence)
            found[node.id] = first_unexplained.id, _culprit(node, diagnosis)
            continue
        found[node.id] = leads[source].id, _carrier(node, found[source.id][1], does)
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


def _local_faults(evidence: Evidence, cluster: list[Node]) -> dict[Node, Diagnosis]:
    """The faults that show when one node alone is in FP16."""
    model, survey = evidence.model, evidence.survey
    sources: dict[Node, Diagnosis] = {}
    for node in cluster:
        on_engine, local = evidence.on_engine.get(node.id), survey.local[node.id]
        depth = survey.work[node.id].depth
        # Each addition can lose half a unit in the last place, and no more.
        if on_engine and depth > 1 and 2 * severity(local.in_range) < on_engine <= depth * spacing(1) / 2:
            sources[node] = sentences.accumulates(survey, node, on_engine)
    if victim := next((node for node in cluster if node.id in survey.underflows), None):
        node = _where_values_vanish(evidence, victim, cluster)
        sources[node] = sentences.too_small(model, survey, node, victim, survey.local[victim.id].raw or 0.0)
    for node in cluster:
        if (error := survey.resolution.get(node.id, 0.0)) > NOTABLE_ERROR:
            sources.setdefault(node, sentences.too_coarse(model, survey, node, node, error))
    return sources


def _shared_fault(evidence: Evidence, cluster: list[Node], region: Region) -> dict[Node, Diagnosis]:
    """A fault that takes several nodes, or that shows only past them."""
    model, survey = evidence.model, evidence.survey
    errors = {name: measured.in_range for name, measured in region.errors.items()}
    leaps = jumps(model, errors, NOTABLE_ERROR)
    # A node may also magnify no more than the rounding of the unpinned nodes before it.
    leaps = leaps or {node.id: evidence.leaps[node.id] for node in cluster if node.id in evidence.leaps}
    if not leaps:
        return {}
    victim = model.nodes[max(leaps, key=leaps.__getitem__)]
    error = errors.get(victim.id) or leaps[victim.id]
    last = next(node for node in reversed(cluster) if node.order <= victim.order)
    if region.underflows_at(victim.id):
        node = _where_values_vanish(evidence, last, cluster)
        return {node: sentences.too_small(model, survey, node, victim, error)}
    return {last: sentences.too_coarse(model, survey, last, victim, error)}


def _where_values_vanish(evidence: Evidence, last: Node, cluster: list[Node]) -> Node:
    survey, upstream = evidence.survey, _reach(evidence.model.feeders, [last], cluster)
    nodes = [node for node in cluster if node in upstream]
    tiny = (
        n for n in nodes if any(0 < survey.peak.get(v, 0) < SMALLEST_NORMAL for v in (*n.inputs, *n.outputs))
    )
    vanishing = (n for n in nodes if any(survey.floor.get(v, 1) < SMALLEST for v in n.outputs))
    return next(tiny, None) or next(vanishing, nodes[-1])
