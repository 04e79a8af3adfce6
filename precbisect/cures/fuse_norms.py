"""Make each split-up LayerNorm one node, whose statistics a runtime computes in FP32 by itself.

Engines defeat partial pins on the split form even where the emulator sees no fault, so every one is fused.
"""

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from precbisect.cures.base import Cure, Rewrite, first_finding
from precbisect.diagnose.diagnosis import Findings
from precbisect.diagnose.findings import Fault, Finding
from precbisect.diagnose.stats import TensorStats
from precbisect.graph.annotations import is_chosen_by_caller, without_declared_shapes
from precbisect.graph.editing import Editor, RewriteNotApplicable
from precbisect.graph.model import Model
from precbisect.graph.opsets import at_opset, require_raisable
from precbisect.graph.patterns.layer_norm import LayerNorm, layer_norms
from precbisect.graph.patterns.norm import squares

_OPSET = 17


@dataclass(frozen=True, kw_only=True)
class FuseNorms(Rewrite):
    kind = "fuse_norms"
    participle = "fused"
    guards_against = Fault.SPLIT_NORM
    needs = frozenset({"LayerNormalization"})

    # The last node of each norm. The fused node has its name.
    norms: tuple[str, ...]

    @classmethod
    def offer(cls, model: Model, stats: TensorStats, findings: Findings) -> Iterable[Cure]:
        model = without_declared_shapes(model)
        # A builder folds the norm of a constant, such as a standardized weight.
        norms = [n for n in layer_norms(model) if n.nodes[-1].id in model.live and n.source in model.varying]
        # The fused node takes one length, whereas the split form also spreads one value over its gain.
        norms = [n for n in norms if not any(is_chosen_by_caller(model, n.source, axis) for axis in n.axes)]
        if not norms:
            return
        require_raisable(model, _OPSET)
        nodes = {node.id for norm in norms for node in norm.nodes} & model.pinnable
        replaces = frozenset(nodes.intersection(findings)).difference(*(_ends(model, n) for n in norms))
        gains = {node.id for n in norms for node in n.nodes[-2:] if {n.gain, n.bias} & {*node.inputs}}
        finding = first_finding(stats.model, findings, replaces) or Finding(
            norms[0].nodes[-1].id, Fault.SPLIT_NORM
        )
        yield cls(
            norms=tuple(norm.nodes[-1].id for norm in norms),
            finding=finding,
            replaces=replaces,
            fallback=frozenset(nodes - gains),
        )

    def apply(self, model: Model) -> Model:
        model = at_opset(model, _OPSET)
        # A saved plan may name a norm that only the declared shapes show.
        views = (model, without_declared_shapes(model))
        editor = Editor(model)
        found = {n.nodes[-1].id: (n, view.shape_of(n.source)) for view in views for n in layer_norms(view)}
        for name in self.norms:
            if name not in found:
                raise RewriteNotApplicable(f"no split-up LayerNorm ends at '{name}'")
            _fuse(editor, *found[name])
        return editor.finish()


def _ends(model: Model, norm: LayerNorm) -> set[str]:
    """A pin on these is there for the values outside the norm, and so passes to the fused node."""
    readers = (node for node in norm.nodes if norm.source in map(model.origin, node.inputs))
    return {norm.nodes[-1].id, *(node.id for node in readers if not squares(model, node))}


def _fuse(editor: Editor, norm: LayerNorm, source_shape: tuple[int | None, ...] | None) -> None:
    def flat(name: str) -> str:
        if editor.model.constants[name].shape == norm.shape:
            return name
        return editor.changed_constant(name, "flat", lambda values: values.reshape(norm.shape))

    last, settings = norm.nodes[-1], {"axis": -len(norm.axes), "epsilon": norm.epsilon}
    # TensorRT 8.6's parser needs the bias too.
    gain = flat(norm.gain) if norm.gain else editor.constant(f"{last.id}__gain", np.ones(norm.shape))
    bias = flat(norm.bias) if norm.bias else editor.constant(f"{last.id}__bias", np.zeros(norm.shape))
    if norm.is_trailing:
        editor.replace(last, "LayerNormalization", [norm.source, gain, bias], norm.nodes, **settings)
        return
    rank = len(source_shape or ())
    order = [
        *(axis for axis in range(rank) if axis - rank not in norm.axes),
        *(axis + rank for axis in norm.axes),
    ]
    moved = editor.add("Transpose", [norm.source], last, "axes_last", perm=order)
    editor.replace(last, "LayerNormalization", [moved, gain, bias], norm.nodes, **settings)
    normed, back = editor.rename_result(last, 0, "axes_last"), np.argsort(order).tolist()
    editor.add("Transpose", [normed], last, "axes_back", output=last.outputs[0], perm=back)
