"""A candidate's rewrites as a plan records them, and as people read them."""

import json

from precbisect.cures.base import Rewrite
from precbisect.cures.candidate import Candidate
from precbisect.explain.reasons import FIXED_REASONS, reason
from precbisect.explain.remedies import remedy_for_fault
from precbisect.graph.model import Model
from precbisect.plan.schema import RewriteRecord
from precbisect.precision.typing_rules import decide
from precbisect.results.records import AppliedRewrite


def records_of(model: Model, candidate: Candidate) -> tuple[RewriteRecord, ...]:
    """A plan lists the movers beside its pins too, so each rewrite also takes those that it frees."""
    assignment = candidate.assignment
    freed = candidate.authored.typing(model).pinned - assignment.pins
    freed -= assignment.typing(model).pinned - model.pinnable
    last = [each for each in candidate.rewrites if each.replaces][-1:]
    records = []
    for each in candidate.rewrites:
        replaced = (
            freed
            if each in last
            else freed
            & decide(
                model, each.replaces & model.nodes.keys(), (), assignment.typing_rules, assignment.low_format
            ).pinned
        )
        freed -= replaced
        record = RewriteRecord(
            kind=each.kind,
            parameters=json.loads(json.dumps(each.parameters)),
            reason=each.finding.reason or _reason(model, each),
            replaces=tuple(node.id for node in model.in_order(replaced)),
            fallback=tuple(node.id for node in model.in_order(each.fallback)),
        )
        records.append(record)
    return tuple(records)


def in_words(rewrite: Rewrite, record: RewriteRecord) -> AppliedRewrite:
    """Culprits give the reason for a rewrite that cures them. Any other gives its own."""
    description = rewrite.describe() if record.replaces else record.reason
    remedy = remedy_for_fault(rewrite.guards_against)
    return AppliedRewrite(rewrite.kind, rewrite.participle, description, bool(record.replaces), remedy)


def _reason(model: Model, rewrite: Rewrite) -> str:
    finding = rewrite.finding
    if finding.fault in FIXED_REASONS or finding.node not in model.nodes:
        return rewrite.describe()
    return f"{rewrite.describe()} {reason(model, finding)}"
