"""The mixed ONNX as a file that carries its own verdict."""

from onnx import helper

from precbisect.common.files import StrPath, staged
from precbisect.graph.model import Model
from precbisect.graph.writing import write_model
from precbisect.precision.typed_graph import typed_graph
from precbisect.precision.typing_rules import Typing


def save_mixed_onnx(model: Model, typing: Typing, verdict: str, path: StrPath) -> None:
    """Write the model with the plan spelled out in Casts, and its verdict in the metadata."""
    proto, weights = typed_graph(model, typing)
    entries = {entry.key: entry.value for entry in proto.metadata_props}
    helper.set_model_props(proto, entries | {"precbisect.verdict": verdict})
    with staged(path) as draft:
        write_model(proto, weights, draft)
