"""Make mask constants finite, so that neither zero times the mask nor a fully masked row gives NaN.

In FP32 a huge mask absorbs the scores, so a fully masked row gets equal weights. A smaller one would not, so
the Softmax's input also gets a floor that every masked place lands on. That is exact only where all masked
places have one value in FP32: of two masks that add up, FP32 prefers the places that only one takes out.
"""

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
from onnx import numpy_helper

from precbisect.common.formats import FP16
from precbisect.common.signature import Array
from precbisect.cures.base import Cure, Rewrite, first_finding
from precbisect.diagnose.diagnosis import Findings
from precbisect.diagnose.findings import Fault, Finding, Link
from precbisect.diagnose.mask_values import absorbs_scores, mask_values
from precbisect.diagnose.measures import NEAR_FP16_MAX
from precbisect.diagnose.precautions import infinite_masks
from precbisect.diagnose.stats import TensorStats
from precbisect.graph.editing import Editor, RewriteNotApplicable, find_node
from precbisect.graph.model import Model, Node
from precbisect.graph.patterns.attention import attentions, may_hide_leftovers
from precbisect.graph.patterns.mask import Mask, constants_of, has_huge_constant, is_huge

_FLOOR = -32768.0


@dataclass(frozen=True, kw_only=True)
class ClampMasks(Rewrite):
    kind = "clamp_masks"
    participle = "clamped"
    guards_against = Fault.MASK

    # The nodes whose constants are clamped, and the Softmaxes that get the floor.
    readers: tuple[str, ...]
    softmaxes: tuple[str, ...]

    @classmethod
    def offer(cls, model: Model, stats: TensorStats, findings: Findings) -> Iterable[Cure]:
        # The statistics know only the authored values, and a raised opset may have renamed these.
        model = stats.model

        def pins_for(mask: Mask) -> set[str]:
            return {n.id for n in mask.nodes if n.id in findings and findings[n.id].fault is Fault.CONSTANT}

        # Scores that stay large could reach the floor themselves.
        sound = {a.softmax for a in attentions(model) if a.scores.id not in findings}
        large = {
            a.softmax for a in attentions(model) if stats.peak_of(a.scores.outputs) > NEAR_FP16_MAX
        } - sound

        needed = [mask for mask in infinite_masks(stats) if mask.varies or pins_for(mask)]
        if not needed:
            return
        before, after = mask_values(model, stats, np.asarray), mask_values(model, stats, _clamp)

        def takes_floor(softmax: Node) -> bool:
            if softmax.op_type != "Softmax" or softmax in large:
                return False
            scores = stats.fitting_peak.get(softmax.inputs[0], stats.peak.get(softmax.inputs[0], 0.0))
            return absorbs_scores(before[softmax], scores) and (softmax in sound or scores <= NEAR_FP16_MAX)

        chosen = [mask for mask in needed if all(map(takes_floor, mask.softmaxes))]
        if not chosen:
            return
        # A later factor could lift a clamped constant above the floor.
        constant = [m for m in chosen if m.is_closed and has_huge_constant(model, m.reader)]
        clamped = [m for m in constant if all((after[s] <= -FP16.largest).all() for s in m.softmaxes)]
        # So could the score of a key that the caller has left in a masked slot.
        unbounded = {a.softmax for a in attentions(model) if may_hide_leftovers(model, a)}
        clamped = [m for m in clamped if unbounded.isdisjoint(m.softmaxes)]
        replaces = frozenset[str]().union(*map(pins_for, chosen))
        # Without the clamp, zero times the constant still needs FP32.
        replaces -= {n.id for m in set(chosen) - set(clamped) for n in m.nodes if n.op_type == "Mul"}
        precaution = Finding(chosen[0].reader.id, Fault.MASK, Link.NEAR_LIMIT)
        yield cls(
            readers=tuple(mask.reader.id for mask in clamped),
            softmaxes=tuple(dict.fromkeys(node.id for mask in chosen for node in mask.softmaxes)),
            finding=first_finding(stats.model, findings, replaces) or precaution,
            replaces=replaces,
            fallback=frozenset(node.id for mask in chosen for node in mask.nodes) & model.pinnable,
        )

    def apply(self, model: Model) -> Model:
        editor = Editor(model)
        for node in (find_node(model, name) for name in self.readers):
            if not any(map(is_huge, constants := constants_of(model, node))):
                raise RewriteNotApplicable(f"'{node.id}' has no constant to clamp")
            if node.op_type == "ConstantOfShape":
                editor.set_attributes(node, value=numpy_helper.from_array(_clamp(*constants)))
            for slot, name in enumerate(node.inputs):
                if name in model.floats and name in model.constants and is_huge(model.constants[name]):
                    editor.set_input(node, slot, editor.changed_constant(name, "clamped", _clamp))
        floor = editor.constant("mask_floor", _FLOOR)
        for node in (find_node(model, name, "Softmax") for name in self.softmaxes):
            floored = editor.add("Max", [node.inputs[0], floor], node, "floor", pinned_with=[node])
            editor.set_input(node, 0, floored)
        return editor.finish()


def _clamp(values: Array) -> Array:
    clipped = np.clip(values, -FP16.largest, FP16.largest)
    return np.where(np.isfinite(values), clipped, values).astype(np.float32)
