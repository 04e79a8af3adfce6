"""Write fused norms out again in FP16, where their FP32 statistics cost time and buy nothing.

A split-up norm of small values loses little in FP16. TensorRT 8.6 can miscompile its usual spelling, with a
power and a division, where it gets products right. Only an engine shows whether they are right and faster, so
they are tried once the fused engine has passed and been timed.
"""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from precbisect.common.formats import FP16
from precbisect.common.spelling import counted
from precbisect.cures.base import Cure, Rewrite
from precbisect.diagnose.diagnosis import Findings
from precbisect.diagnose.findings import Fault, Finding
from precbisect.diagnose.measures import HEADROOM
from precbisect.diagnose.stats import TensorStats
from precbisect.graph.editing import Editor, RewriteNotApplicable, find_node
from precbisect.graph.model import Model, Node
from precbisect.graph.patterns.layer_norm import LayerNorm, layer_norms

_FUSED = "LayerNormalization"


@dataclass(frozen=True, kw_only=True)
class UnfuseNorms(Rewrite):
    kind = "unfuse_norms"
    participle = "unfused"
    needs = frozenset({_FUSED})
    only_for_speed = True

    norms: tuple[str, ...]

    @classmethod
    def offer(cls, model: Model, stats: TensorStats, findings: Findings) -> Iterable[Cure]:
        harmless = (
            norm
            for norm in layer_norms(stats.model)
            if findings.keys().isdisjoint(node.id for node in norm.nodes) and _fits_fp16(stats, norm)
        )
        if names := tuple(norm.nodes[-1].id for norm in harmless if _is_only_fused(model, norm)):
            yield cls(norms=names, finding=Finding(names[0], Fault.SPLIT_NORM))

    def apply(self, model: Model) -> Model:
        editor = Editor(model)
        for name in dict.fromkeys(self.norms):
            _unfuse(editor, find_node(model, name, _FUSED))
        return editor.finish()

    def describe(self) -> str:
        return f"Writes {counted(len(self.norms), 'fused norm')} out anew in FP16, for speed."


def _fits_fp16(stats: TensorStats, norm: LayerNorm) -> bool:
    """A row of equal values must stay finite, and so must a kernel's sums when the input grows."""
    largest_sum = stats.peak_of([mean.outputs[0] for mean in norm.means]) * math.prod(norm.shape)
    is_seen = norm.nodes[-1].id in stats.reached
    return is_seen and norm.epsilon >= FP16.smallest and largest_sum * HEADROOM**2 <= FP16.largest


def _is_only_fused(model: Model, norm: LayerNorm) -> bool:
    """A rescale changes the epsilon along with the values, which are then not those that were traced."""
    node = model.nodes.get(norm.nodes[-1].id)
    return node is not None and node.op_type == _FUSED and node.attribute("epsilon") == norm.epsilon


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
