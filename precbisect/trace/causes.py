"""Why each node is pinned: which ones create error, and which only carry their values."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field

from precbisect.graph.formats import LARGEST, SMALLEST, SMALLEST_NORMAL
from precbisect.graph.model import Model, Node
from precbisect.graph.schemas import Kind
from precbisect.plan import Culprit, Role
from precbisect.trace import sentences
from precbisect.trace.measures import HEADROOM, NOTABLE_ERROR, severity
from precbisect.trace.ranges import find_hazards
from precbisect.trace.sentences import Diagnosis, number
from precbisect.trace.survey import Survey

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


def explain(evidence: Evidence, pinned: frozenset[str]) -> list[Instance]:
    """The first blow-up comes first, and pins that only add headroom come last."""
    model = evidence.model
    given = pinned & evidence.given.keys()
    movers = {name for name in pinned - given if model.nodes[name].kind is Kind.MOVE}
    large = (pinned & find_hazards(model, evidence.survey).nodes) - given
    found = _range_sources(evidence, large, movers)
    for cluster in _clusters(model, pinned - given - large - movers, movers):
        found |= _precision_sources(evidence, cluster)
    found |= {name: (name, evidence.given[name]) for name in given}

    for nodes, neighbours in (
        (model.in_order(movers), model.feeders),
        (model.in_order(movers)[::-1], model.readers),
    ):
        for node in nodes:
            owner = next((found[other.id][0] for other in neighbours(node) if other.id in found), None)
            if owner and node.id not in found:
                found[node.id] = owner, _carrier(node, found[owner][1], "Passes FP32 values on unchanged for")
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
    return _culprit(node, Diagnosis(source.cause, f"{does} '{source.name}'.", numbers or {}), "carrier")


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
            if owner is None or made > HEADROOM * given or given <= LARGEST < made:
                owner = node.id
                role: Role = "source" if max(given, made) > LARGEST else "headroom"
                found[node.id] = owner, _culprit(node, sentences.too_large(model, survey, node), role)
            else:
                does = f"Reads values up to {number(given)} that stem from"
                numbers = {"max_input": given, "max_output": made}
                found[node.id] = owner, _carrier(node, found[owner][1], does, numbers)
        if owner:
            owners.update(dict.fromkeys(node.outputs, owner))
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


def _precision_sources(evidence: Evidence, cluster: list[Node]) -> _Found:
    model, survey = evidence.model, evidence.survey
    # The damage may show just past the cluster, in a node that is FP32 for another reason.
    feeder_of = {reader: node for node in cluster for reader in model.readers_past_movers(node)}
    feeder_of |= {node: node for node in cluster}
    sources: dict[Node, Diagnosis] = {}

    for node in cluster:
        on_engine, rounding = evidence.on_engine.get(node.id), severity(survey.local[node.id].in_range)
        if on_engine and survey.work[node.id].depth > 1 and 2 * rounding < on_engine:
            sources[node] = sentences.accumulates(survey, node, on_engine)
    if victim := next(
        (n for n in model.in_order(n.id for n in feeder_of) if n.id in survey.underflows), None
    ):
        node = _where_values_vanish(evidence, [n for n in cluster if n.order <= victim.order])
        sources[node] = sentences.too_small(model, survey, node, victim)
    for victim in cluster:
        if (error := survey.resolution.get(victim.id, 0.0)) > NOTABLE_ERROR:
            sources.setdefault(victim, sentences.too_coarse(survey, victim, victim, error))
    for errors in (survey.resolution, evidence.leaps):
        victim = max(feeder_of, key=lambda node: errors.get(node.id, 0.0))
        if not sources and (error := errors.get(victim.id, 0.0)) > NOTABLE_ERROR:
            sources[feeder_of[victim]] = sentences.too_coarse(survey, feeder_of[victim], victim, error)
    if not sources:
        sources = {
            node: sentences.unexplained(survey, node, evidence.on_engine.get(node.id)) for node in cluster
        }

    lead = min(sources, key=lambda node: node.order)
    source = _culprit(lead, sources[lead])
    return {
        node.id: (
            lead.id,
            _culprit(node, sources[node])
            if node in sources
            else _carrier(node, source, "Keeps in FP32 the values on the way to or from"),
        )
        for node in cluster
    }


def _where_values_vanish(evidence: Evidence, nodes: list[Node]) -> Node:
    survey = evidence.survey
    tiny = (
        n for n in nodes if any(0 < survey.peak.get(v, 0) < SMALLEST_NORMAL for v in (*n.inputs, *n.outputs))
    )
    vanishing = (n for n in nodes if any(survey.floor.get(v, 1) < SMALLEST for v in n.outputs))
    return next(tiny, None) or next(vanishing, nodes[-1])
