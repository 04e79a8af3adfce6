"""Carrying a plan over to another export of its model, or to other weights."""

from collections.abc import Mapping

from pydantic import JsonValue

from precbisect.common.spelling import counted, quoted
from precbisect.cures.barrier import Barrier
from precbisect.errors import PlanError
from precbisect.graph.model import Model
from precbisect.graph.structure import Mismatch, match, structure_of
from precbisect.plan.schema import Culprit, Int8, Plan


def for_new_export(plan: Plan, model: Model) -> tuple[Plan, list[str]]:
    """The plan in this export's names, with no proof, and warnings of what has no place there."""
    structure, name = structure_of(model), model.identity.name
    try:
        names = match(plan.structure, structure)
    except Mismatch as error:
        raise PlanError(
            f"The plan is for another model than '{name}': {error}. Run `precbisect find` on this model."
        ) from error

    def renamed(culprits: tuple[Culprit, ...]) -> tuple[Culprit, ...]:
        return tuple(c.model_copy(update={"name": names[c.name]}) for c in culprits if c.name in names)

    def kept(nodes: tuple[str, ...]) -> tuple[str, ...]:
        return tuple(names[node] for node in nodes if node in names)

    rewrites = (
        r.model_copy(
            update={
                "parameters": {key: _in_new_names(value, names) for key, value in r.parameters.items()},
                "replaces": kept(r.replaces),
                "fallback": kept(r.fallback),
            }
        )
        for r in plan.rewrites
    )
    nodes = (
        {names[node]: slots for node, slots in plan.int8.nodes.items() if node in names} if plan.int8 else {}
    )
    changes = {
        # The old hash of the weights stays, so that this counts as retrained.
        "model": plan.model.model_copy(update={"graph_sha256": model.identity.graph_sha256}),
        "fp32_nodes": renamed(plan.fp32_nodes),
        "fp16_nodes": kept(plan.fp16_nodes),
        "rewrites": tuple(rewrites),
        "int8": plan.int8 and Int8(nodes=nodes, lifted=renamed(plan.int8.lifted)),
        "structure": structure,
    }
    sources = (c.name for c in plan.fp32_nodes if c.role != "carrier")
    lost = [node for node in (*sources, *plan.fp16_nodes) if node not in names]
    warning = f"The plan loses {counted(len(lost), 'node')} with no match in '{name}': {quoted(lost)}."
    return plan.model_copy(update=changes).reviewed(), [warning] * bool(lost)


def _in_new_names(value: JsonValue, names: Mapping[str, str]) -> JsonValue:
    """A rewrite's lists hold node ids. Its other parameters are words and numbers."""
    if not isinstance(value, list):
        return value
    return [names.get(each, each) if isinstance(each, str) else _in_new_names(each, names) for each in value]


def without_derived(plan: Plan) -> Plan:
    """Without what follows from the weights: INT8, headroom, and rewrites with the pins that they replace.

    What the user or an engine called for stays.
    """
    barriers = tuple(each for each in plan.rewrites if each.kind == Barrier.kind)
    replaced = {name for each in plan.rewrites for name in each.replaces}
    culprits = tuple(c for c in plan.fp32_nodes if c.name not in replaced and c.role != "headroom")
    return plan.model_copy(update={"rewrites": barriers, "fp32_nodes": culprits, "int8": None}).reviewed()
