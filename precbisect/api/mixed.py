"""The mixed ONNX as a file that carries its own verdict."""

from onnx import helper

from precbisect.explain.verdict import mixed_verdict
from precbisect.files import StrPath, staged
from precbisect.graph.model import Model
from precbisect.graph.precision import Typing
from precbisect.graph.rewrite import typed_graph
from precbisect.graph.writing import write_model
from precbisect.plan import Plan


def save_mixed_onnx(model: Model, typing: Typing, plan: Plan, path: StrPath) -> None:
    """Write the model with the plan spelled out in Casts, and its verdict in the metadata."""
    proto, weights = typed_graph(model, typing)
    entries = {entry.key: entry.value for entry in proto.metadata_props}
    helper.set_model_props(proto, entries | {"precbisect.verdict": mixed_verdict(model, plan)})
    with staged(path) as draft:
        write_model(proto, weights, draft)
