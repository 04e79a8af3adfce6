"""From the findings that a candidate's pins carry to the culprits that a plan lists."""

from collections.abc import Mapping
from dataclasses import dataclass

from precbisect.diagnose.diagnosis import Findings
from precbisect.diagnose.findings import Fault, Finding, Link
from precbisect.explain.reasons import reason
from precbisect.graph.model import Model
from precbisect.plan.schema import Cause, Culprit, FaultName, Role

_CAUSES: dict[Fault, Cause] = {
    Fault.OVERFLOW: "overflow",
    Fault.CONSTANT: "constant_out_of_range",
    Fault.MASK: "constant_out_of_range",
    Fault.GUARD: "underflow",
    Fault.EXPONENTIAL: "overflow",
    Fault.PHASE: "lost_resolution",
    Fault.SATURATED: "lost_resolution",
    Fault.BIAS: "lost_resolution",
    Fault.MARGIN: "lost_resolution",
    Fault.CARRIED: "accumulation",
    Fault.FAINT_EPSILON: "underflow",
    Fault.UNDERFLOW: "underflow",
    Fault.RESOLUTION: "lost_resolution",
    Fault.ACCUMULATION: "accumulation",
    Fault.SPREAD: "magnified_rounding",
    Fault.GIVEN: "forced",
}
# The faults that a plan names, since their causes would not tell them apart when it is read again.
_NAMES: dict[Fault, FaultName] = {
    Fault.MASK: "masked_row",
    Fault.GUARD: "vanishing_epsilon",
    Fault.EXPONENTIAL: "steep_exponential",
    Fault.PHASE: "phase",
    Fault.SATURATED: "saturation",
    Fault.BIAS: "large_bias",
    Fault.CARRIED: "state_update",
    Fault.UNREACHED: "unreached_branch",
    Fault.MARGIN: "margin",
    Fault.FUSION: "fusion",
    Fault.SPLIT_NORM: "split_norm",
    Fault.UNTRIED: "not_tried",
}
_FAULTS = {name: fault for fault, name in _NAMES.items()}
_ROLES: dict[Link, Role] = {Link.SOURCE: "source", Link.NEAR_LIMIT: "headroom", Link.PRECAUTION: "precaution"}
_RANKS = {"magnified_rounding": 1, "unexplained": 1, "headroom": 2, "precaution": 2, "forced": 3}


@dataclass(frozen=True)
class Instance:
    fault: Fault
    # A source, then the nodes that are pinned for its sake.
    culprits: tuple[Culprit, ...]


def instances_of(
    model: Model, findings: Findings, pinned: frozenset[str], cures: Mapping[str, str]
) -> list[Instance]:
    """`pinned` also has the movers that stay in FP32. The first blow-up comes first, headroom last.

    `cures` has the kind of the rewrite that replaces a pin.
    """
    leads = {name: _lead(findings, name) for name, f in findings.items() if not _is_carried_over(f)}
    attached, known = model.in_order(pinned - leads.keys()), 0
    # A mover may be linked to a pin only through others that lie upstream and then downstream.
    while known < len(leads):
        known = len(leads)
        for nodes, neighbours in ((attached, model.feeders), (attached[::-1], model.readers)):
            for node in nodes:
                if lead := next((leads[other.id] for other in neighbours(node) if other.id in leads), None):
                    leads.setdefault(node.id, lead)

    members: dict[str, list[Finding]] = {}
    for node in model.in_order(pinned):
        lead = leads.get(node.id, node.id)
        finding = findings.get(node.id) or Finding(node.id, Fault.UNEXPLAINED, Link.MOVES, lead)
        members.setdefault(lead, []).insert(0 if lead == node.id else len(pinned), finding)
    instances = [_instance(model, group, cures) for group in members.values()]
    return sorted(instances, key=lambda i: _RANKS.get(i.culprits[0].role, _RANKS.get(i.culprits[0].cause, 0)))


def _is_carried_over(finding: Finding) -> bool:
    """A plan does not record whose carrier a node is."""
    return finding.given is not None and finding.given.role == "carrier"


def _lead(findings: Findings, name: str) -> str:
    chain = [name]
    while (source := findings[chain[-1]].source) and source in findings and source not in chain:
        chain.append(source)
    return chain[-1]


def _instance(model: Model, findings: list[Finding], cures: Mapping[str, str]) -> Instance:
    lead = findings[0]
    cause = lead.given.cause if lead.given else _CAUSES.get(lead.fault, "unexplained")
    culprits = tuple(
        _culprit(model, f, cause).model_copy(update={"cure": cures.get(f.node, "pin")}) for f in findings
    )
    recorded = lead.given and lead.given.fault
    return Instance(_FAULTS[recorded] if recorded else lead.fault, culprits)


def _culprit(model: Model, finding: Finding, sources_cause: Cause) -> Culprit:
    node = model.nodes[finding.node]
    if finding.given:
        return finding.given.model_copy(
            update={"op_type": node.op_type, "module": node.module, "line": node.line}
        )
    role = _ROLES.get(finding.link, "carrier")
    has_the_fault = role != "carrier" or finding.link is Link.SAME_FAULT
    return Culprit(
        name=node.id,
        op_type=node.op_type,
        cause=sources_cause if role == "carrier" else _CAUSES.get(finding.fault, "unexplained"),
        fault=_NAMES.get(finding.fault) if has_the_fault else None,
        role=role,
        reason=reason(model, finding),
        module=node.module,
        line=node.line,
        evidence=dict(finding.numbers),
    )
