"""From what users and plans name to nodes of the model."""

import difflib
import re
from collections.abc import Iterable
from fnmatch import fnmatchcase

from precbisect.errors import OptionError, PlanError
from precbisect.graph import protos
from precbisect.graph.model import Model, Node
from precbisect.graph.schemas import Kind
from precbisect.graph.widening import was_widened
from precbisect.plan.schema import Plan


def _suggestion(model: Model, name: str) -> str:
    close = difflib.get_close_matches(name, model.nodes, n=1)
    return f"Did you mean '{close[0]}'?" if close else "`precbisect trace --all` lists the nodes."


def select(model: Model, patterns: str | Iterable[str] | None, *, low: bool) -> frozenset[str]:
    """Each pattern is a node name; failing that an op type, as `Pow` or `op:Pow`; failing that a glob.

    Failing those, it is a PyTorch module with all that lies in it, or a glob of modules.
    """
    chosen: set[str] = set()
    for pattern in [patterns] if isinstance(patterns, str) else patterns or ():
        op_type = pattern.removeprefix("op:")
        if pattern in model.nodes:
            nodes = [model.nodes[pattern]]
        else:
            nodes = [node for node in model.nodes.values() if node.op_type == op_type]
            nodes = nodes or [model.nodes[name] for name in model.pinnable if fnmatchcase(name, pattern)]
            nodes = nodes or _in_modules(model, pattern)
        if not nodes:
            raise OptionError(
                f"'{pattern}' matches no node, op type or module of '{model.identity.name}'. "
                f"{_suggestion(model, pattern)}"
            )
        usable = [
            node
            for node in nodes
            if node.kind in (Kind.COMPUTE, Kind.MOVE) or not (low or model.floats.isdisjoint(node.outputs))
        ]
        if not usable:
            raise OptionError(f"'{pattern}' matches only nodes that have no FP16 form. Leave it out.")
        chosen.update(node.id for node in usable)
    return frozenset(chosen)


def _in_modules(model: Model, pattern: str) -> list[Node]:
    """Numbers may be given as the summary writes them: "block.{0-5}.norm" or "block.{1,4-7}"."""

    def is_among(part: str, wanted: str) -> bool:
        if wanted.startswith("{"):
            return any(is_one(part, each) for each in wanted[1:-1].split(","))
        return fnmatchcase(part, wanted)

    def is_one(part: str, wanted: str) -> bool:
        if numbers := re.fullmatch(r"(\d+)-(\d+)", wanted):
            return part.isdecimal() and int(numbers[1]) <= int(part) <= int(numbers[2])
        return part == wanted

    def is_inside(module: str) -> bool:
        parts, wanted = module.split("."), pattern.removesuffix(".*").split(".")
        return fnmatchcase(module, pattern) or (
            len(parts) >= len(wanted) and all(map(is_among, parts, wanted))
        )

    return [node for node in model.in_order(model.pinnable) if node.module and is_inside(node.module)]


def pins_of(model: Model, plan: Plan, accept_retrained: bool) -> tuple[frozenset[str], frozenset[str]]:
    """The plan's FP32 and FP16 nodes, once it is clear that the plan is for this model."""
    ours, theirs = model.identity, plan.model
    if ours.graph_sha256 != theirs.graph_sha256:
        absent = [culprit.name for culprit in plan.fp32_nodes if culprit.name not in model.nodes]
        detail = f", which lacks {len(absent)} of its nodes, first '{absent[0]}'" if absent else ""
        raise PlanError(
            f"The plan is for another model: '{theirs.name}' has the graph hash {theirs.graph_sha256[:12]}, "
            f"and '{ours.name}' has {ours.graph_sha256[:12]}{detail}. "
            "Run `precbisect find` on this model. If it is a new export of the plan's, first record that "
            "one's structure in the plan: `precbisect verify OLD_MODEL PLAN --record`."
        )
    if ours.sha256 != theirs.sha256 and not accept_retrained:
        raise PlanError(
            f"'{ours.name}' has the plan's graph but other weights (hash {ours.sha256[:12]}, not "
            f"{theirs.sha256[:12]}). "
            + "If precbisect wrote this file, give the original model instead. " * was_widened(model)
            + "If it was retrained, pass --accept-retrained and verify the plan again."
        )
    # A Constant node needs no pin: its readers decide its type.
    known = {node.name: node.op_type for node in protos.all_nodes(model.proto.graph.node)}
    named = {culprit.name: culprit.op_type for culprit in plan.fp32_nodes}
    for name, op_type in (named | dict.fromkeys(plan.fp16_nodes, "")).items():
        if name not in known:
            raise PlanError(
                f"The plan names the node '{name}', which '{ours.name}' lacks. {_suggestion(model, name)}"
            )
        if op_type and op_type != known[name]:
            raise PlanError(
                f"The plan calls '{name}' a {op_type}, but it is a {known[name]}. Mend that entry."
            )
    if both := named.keys() & set(plan.fp16_nodes):
        raise PlanError(f"The plan has '{min(both)}' in both fp32_nodes and fp16_nodes. Remove one of them.")
    return frozenset(named.keys() & model.nodes.keys()), frozenset(model.nodes.keys() & set(plan.fp16_nodes))
