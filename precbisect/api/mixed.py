"""The mixed ONNX as a file that carries its own verdict."""

from onnx import helper

from precbisect.api import remarks
from precbisect.files import StrPath, staged
from precbisect.graph.model import Model
from precbisect.graph.precision import Typing
from precbisect.graph.rewrite import typed_graph
from precbisect.graph.writing import write_model
from precbisect.plan import Plan, pins_digest


def mixed_verdict(model: Model, plan: Plan) -> str:
    """What the plan's fresh proofs show. An engine built from layer constraints says nothing about Casts."""
    digest = pins_digest((culprit.name for culprit in plan.fp32_nodes), plan.fp16_nodes)
    findings = [
        f"{'meets' if proof.target_met else 'misses'} the target"
        f"{'' if proof.target == plan.target else ' ' + ', '.join(proof.target)} ({remarks.where(proof)})"
        for proof in plan.proofs
        if proof.route != "constraints" and not proof.stale and proof.pins_sha256 == digest
    ]
    if not findings or plan.model.sha256 != model.identity.sha256:
        return "This model has not been run."
    return f"This model {'; it '.join(dict.fromkeys(findings))}."


def save_mixed_onnx(model: Model, typing: Typing, plan: Plan, path: StrPath) -> None:
    """Write the model with the plan spelled out in Casts, and its verdict in the metadata."""
    proto, weights = typed_graph(model, typing)
    entries = {entry.key: entry.value for entry in proto.metadata_props}
    helper.set_model_props(proto, entries | {"precbisect.verdict": mixed_verdict(model, plan)})
    with staged(path) as draft:
        write_model(proto, weights, draft)
