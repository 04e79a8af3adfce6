"""Write fused norms out again in FP16. Plans from 0.2.0 may hold this; no search offers it."""

from dataclasses import dataclass
from typing import Any

from precbisect.cures.base import Rewrite
from precbisect.graph.editing import Editor, RewriteNotApplicable, find_node
from precbisect.graph.model import Model, Node

_FUSED = "LayerNormalization"


@dataclass(frozen=True, kw_only=True)
class UnfuseNorms(Rewrite):
    kind = "unfuse_norms"
    participle = "unfused"
    needs = frozenset({_FUSED})

    norms: tuple[str, ...]

    def apply(self, model: Model) -> Model:
        editor = Editor(model)
        for name in dict.fromkeys(self.norms):
            _unfuse(editor, find_node(model, name, _FUSED))
        return editor.finish()


def _unfuse(editor: Editor, norm: Node) -> None:
    def add(op_type: str, label: str, *inputs: str, **attributes: Any) -> str:
        return editor.add(op_type, inputs, norm, label, pinned_with=[norm], **attributes)

    axes = list(range(norm.attribute("axis", -1), 0))
    if not axes or not any(norm.inputs[2:]) or any(norm.outputs[1:]):
        raise RewriteNotApplicable(f"'{norm.id}' is not a norm as 'fuse_norms' writes them")
    source, gain, bias = norm.inputs
    epsilon = editor.constant(f"{norm.id}__epsilon", norm.attribute("epsilon", 1e-5))
    centred = add("Sub", "centred", source, add("ReduceMean", "mean", source, axes=axes))
    variance = add("ReduceMean", "variance", add("Mul", "square", centred, centred), axes=axes)
    inverse = add("Reciprocal", "inverse", add("Sqrt", "root", add("Add", "shifted", variance, epsilon)))
    scaled = add("Mul", "scaled", add("Mul", "unit", centred, inverse), gain)
    editor.replace(norm, "Add", [scaled, bias], pinned_with=())
