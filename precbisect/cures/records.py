"""From the rewrites that a plan records back to cures."""

from pydantic import TypeAdapter, ValidationError

from precbisect.cures import REWRITES
from precbisect.cures.base import Rewrite
from precbisect.diagnose.findings import Fault, Finding
from precbisect.errors import PlanError
from precbisect.graph.editing import RewriteNotApplicable
from precbisect.graph.model import Model
from precbisect.plan.schema import Plan, RewriteRecord, describe_invalid
from precbisect.precision.assignment import Assignment

_KINDS = {rewrite.kind: rewrite for rewrite in REWRITES}


def rewrites_of(plan: Plan, model: Model, applied: bool) -> list[Rewrite]:
    """If they are to be `applied`, each is tried, so that a slip in an edit shows before any slow work."""
    rewrites: list[Rewrite] = []
    for record in plan.rewrites:
        rewrites.append(_rewrite(record))
        try:
            if unknown := set(record.fallback) - model.nodes.keys():
                raise RewriteNotApplicable(f"the model has no node called '{min(unknown)}'")
            Assignment(rewrites=tuple(rewrites) if applied else ()).model(model)
        except RewriteNotApplicable as error:
            raise PlanError(
                f"The plan's rewrite '{record.kind}' cannot be applied: {error}. Mend or delete that entry, "
                "or pass --no-rewrites."
            ) from error
    return rewrites


def _rewrite(record: RewriteRecord) -> Rewrite:
    if record.kind not in _KINDS:
        raise PlanError(
            f"The plan has a rewrite of the kind '{record.kind}'. This release knows {', '.join(_KINDS)}. "
            "Mend that entry, or upgrade precbisect."
        )
    kind = _KINDS[record.kind]
    types = kind.parameter_types()
    optional = {name for name in types if hasattr(kind, name)}
    if odd := (types.keys() ^ record.parameters.keys()) - optional:
        raise PlanError(
            f"The plan's rewrite '{record.kind}' has or lacks the parameter '{min(odd)}'. It takes "
            f"{', '.join(types)}."
        )
    try:
        given = {
            name: TypeAdapter(types[name]).validate_python(value) for name, value in record.parameters.items()
        }
    except ValidationError as error:
        raise PlanError(
            f"A parameter of the plan's rewrite '{record.kind}' is malformed: {describe_invalid(error)}. "
            "Mend it."
        ) from error
    finding = Finding("", Fault.GIVEN, reason=record.reason or record.kind)
    return kind(
        **given, finding=finding, replaces=frozenset(record.replaces), fallback=frozenset(record.fallback)
    )
