"""Make mask constants finite, so that neither zero times the mask nor a fully masked row gives NaN.

In FP32 a huge mask swallows the scores, so a fully masked row gets equal weights. A smaller one would not, so
the Softmax's input also gets a floor that every masked place lands on.
"""

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
from onnx import numpy_helper

from precbisect.cures.base import Cure, Rewrite, first_finding
from precbisect.graph.editing import Editor, find_node
from precbisect.graph.formats import LARGEST
from precbisect.graph.model import Model
from precbisect.graph.patterns.attention import attentions
from precbisect.graph.patterns.mask import Mask, constants_of, masks
from precbisect.signature import Array
from precbisect.spelling import counted, number
from precbisect.trace.diagnosis import Findings
from precbisect.trace.findings import Fault, Finding, Link
from precbisect.trace.measures import CROWDED
from precbisect.trace.survey import Survey

_FLOOR = -32768.0
# From here on FP32 steps by 64, which swallows ordinary scores.
_SWALLOWS = 1e9


@dataclass(frozen=True, kw_only=True)
class ClampMasks(Rewrite):
    kind = "clamp_masks"
    participle = "clamped"
    guards_against = Fault.MASK

    # The nodes whose constants are clamped, and the Softmaxes that get the floor.
    readers: tuple[str, ...]
    softmaxes: tuple[str, ...]

    @classmethod
    def offer(cls, model: Model, survey: Survey, findings: Findings) -> Iterable[Cure]:
        def pins_for(mask: Mask) -> set[str]:
            return {n.id for n in mask.nodes if n.id in findings and findings[n.id].fault is Fault.CONSTANT}

        # Scores that stay large could reach the floor themselves.
        mended = {a.softmax for a in attentions(model) if a.scores.id not in findings}

        def has_room(mask: Mask) -> bool:
            return all(
                s in mended or survey.fitting_peak.get(s.inputs[0], 0) <= CROWDED for s in mask.softmaxes
            )

        needed = (mask for mask in masks(model) if mask.varies or pins_for(mask))
        chosen = [mask for mask in needed if _only_takes_out(model, survey, mask) and has_room(mask)]
        if not chosen:
            return
        clamped = [mask for mask in chosen if _can_shrink(mask)]
        replaces = frozenset[str]().union(*map(pins_for, chosen))
        # Without the clamp, zero times the constant still needs FP32.
        replaces -= {
            mask.reader.id for mask in chosen if mask not in clamped and mask.reader.op_type == "Mul"
        }
        precaution = Finding(chosen[0].reader.id, Fault.MASK, Link.NEAR_LIMIT)
        yield cls(
            readers=tuple(mask.reader.id for mask in clamped),
            softmaxes=tuple(dict.fromkeys(node.id for mask in chosen for node in mask.softmaxes)),
            finding=first_finding(survey.model, findings, replaces) or precaution,
            replaces=replaces,
            fallback=frozenset(node.id for mask in chosen for node in mask.nodes) & model.pinnable,
        )

    def apply(self, model: Model) -> Model:
        editor = Editor(model)
        for node in (find_node(model, name) for name in self.readers):
            if node.op_type == "ConstantOfShape":
                editor.set_attribute(
                    node, "value", numpy_helper.from_array(_clamp(*constants_of(model, node)))
                )
            for slot, name in enumerate(node.inputs):
                if (
                    name in model.constants
                    and name in model.floats
                    and (abs(model.constants[name]) > LARGEST).any()
                ):
                    editor.node(node).input[slot] = editor.changed_constant(name, "clamped", _clamp)
        floor = editor.constant("mask_floor", _FLOOR)
        for node in (find_node(model, name, "Softmax") for name in self.softmaxes):
            editor.node(node).input[0] = editor.add(
                "Max", [node.inputs[0], floor], node, "floor", pinned_with=[node]
            )
        return editor.finish()

    def describe(self) -> str:
        return (
            f"Clamps the mask before {counted(len(self.softmaxes), 'Softmax node')} to {number(_FLOOR)}, so "
            "that "
            "a fully masked row is not NaN."
        )


def _clamp(values: Array) -> Array:
    return np.where(np.isfinite(values), np.clip(values, -LARGEST, LARGEST), values).astype(np.float32)


def _only_takes_out(model: Model, survey: Survey, mask: Mask) -> bool:
    """A huge factor on real values, or a huge bonus, is no mask."""
    reader = mask.reader
    if mask.size < _SWALLOWS:
        return False
    if reader.op_type == "Mul":
        gates = (name for name in reader.inputs if name not in model.constants)
        return all(
            survey.peak.get(name, 2) == 0 or survey.peak.get(name) == survey.floor.get(name) == 1
            for name in gates
        )
    sign = -1 if reader.op_type == "Sub" and reader.inputs[1] in model.constants else 1
    return reader.op_type != "Div" and all((sign * v <= LARGEST).all() for v in constants_of(model, reader))


def _can_shrink(mask: Mask) -> bool:
    """A later factor could lift a clamped constant above the floor."""
    return mask.is_closed and not any(node.op_type in ("Mul", "Div") for node in mask.nodes[1:])
