"""Make mask constants finite, so that neither zero times the mask nor a fully masked row gives NaN.

In FP32 a huge mask absorbs the scores, so a fully masked row gets equal weights. A smaller one would not, so
the Softmax's input also gets a floor that every masked place lands on. That is exact only where all masked
places have one value in FP32: of two masks that add up, FP32 prefers the places that only one takes out.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import reduce

import numpy as np
from onnx import numpy_helper

from precbisect.common.formats import FP16
from precbisect.common.signature import Array
from precbisect.common.spelling import counted, number
from precbisect.cures.base import Cure, Rewrite, first_finding
from precbisect.diagnose.diagnosis import Findings
from precbisect.diagnose.findings import Fault, Finding, Link
from precbisect.diagnose.measures import NEAR_FP16_MAX
from precbisect.diagnose.precautions import infinite_masks
from precbisect.diagnose.stats import TensorStats
from precbisect.graph.editing import Editor, RewriteNotApplicable, find_node
from precbisect.graph.model import Model, Node
from precbisect.graph.patterns.attention import attentions, may_hide_leftovers
from precbisect.graph.patterns.gate import MOST_VALUES, OPERATIONS, possible_values
from precbisect.graph.patterns.mask import Mask, constants_of, has_huge_constant, is_huge, toward_softmaxes

_FLOOR = -32768.0
# From here on FP32 steps by 64, so adding an ordinary score changes nothing.
_ABSORBS_SCORES = 1e9
_ORDINARY, _UNKNOWN = np.zeros(1, np.float32), np.full(1, np.nan, np.float32)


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
        before, after = _mask_values(model, stats, np.asarray), _mask_values(model, stats, _clamp)

        def takes_floor(softmax: Node) -> bool:
            if softmax.op_type != "Softmax" or softmax in large:
                return False
            scores = stats.fitting_peak.get(softmax.inputs[0], stats.peak.get(softmax.inputs[0], 0.0))
            return _absorbs_scores(before[softmax], scores) and (softmax in sound or scores <= NEAR_FP16_MAX)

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

    def describe(self) -> str:
        where = counted(len(self.softmaxes), "Softmax node")
        return f"Clamps the mask before {where} to {number(_FLOOR)}, so that a fully masked row is not NaN."


def _clamp(values: Array) -> Array:
    clipped = np.clip(values, -FP16.largest, FP16.largest)
    return np.where(np.isfinite(values), clipped, values).astype(np.float32)


def _absorbs_scores(mask_values: Array, scores: float) -> bool:
    """Whether every masked place has the same value in FP32, whatever its score."""
    if len(mask_values) != 1 or not -math.inf < (level := float(mask_values[0])) <= -_ABSORBS_SCORES:
        return False
    return scores < math.ldexp(1, math.frexp(level)[1] - np.finfo(np.float32).nmant - 2)


def _mask_values(model: Model, stats: TensorStats, change: Callable[[Array], Array]) -> dict[Node, Array]:
    """The huge values that can reach each Softmax, with `change` made to the constants. NaN is any value."""
    found: dict[Node, Array] = {}

    def of_constant(values: Array) -> Array:
        return np.unique(change(np.where(np.abs(values) > NEAR_FP16_MAX, values, 0)))

    def of_value(name: str) -> Array:
        """Zero stands for all ordinary values."""
        if name in model.constants:
            return of_constant(model.constants[name])
        if name in model.graph.inputs and (peak := stats.peak.get(name, 0)) > FP16.largest:
            # A mask that the caller made, if all its other values are zero.
            return np.array([-peak, 0], np.float32) if stats.floor[name] == peak else _UNKNOWN
        return found.get(model.producer[name], _ORDINARY) if name in model.producer else _ORDINARY

    for node in toward_softmaxes(model):
        names = [
            name for name in node.inputs[: 1 if node.op_type == "CastLike" else None] if name in model.floats
        ]
        given = [of_value(name) for name in names] or [*map(of_constant, constants_of(model, node))]
        if not any(each.any() for each in given):
            continue
        if node.op_type in ("Mul", "Div"):
            given = [v if v.any() else _factors(model, stats, n) for n, v in zip(names, given, strict=True)]
        with np.errstate(all="ignore"):
            if node.op_type in OPERATIONS:
                values = reduce(OPERATIONS[node.op_type].outer, given)
            else:
                values = np.concatenate(given) * (-1 if node.op_type == "Neg" else 1)
        # A gate may also be 0, and these fill places with it.
        has_zeros = node.op_type in ("Mul", "Pad", "Trilu")
        values = np.union1d(values, _ORDINARY) if has_zeros else np.unique(values)
        found[node] = values if len(values) <= MOST_VALUES else _UNKNOWN
    return defaultdict(lambda: _UNKNOWN, {node: values[values != 0] for node, values in found.items()})


def _factors(model: Model, stats: TensorStats, name: str) -> Array:
    """The values of a scale or a gate. That the samples hold only 0 and 1 proves nothing about a gate."""
    peak, floor = stats.peak.get(name, 0), stats.floor.get(name, 0)
    if (values := possible_values(model, name)) is not None:
        # The samples can still show that an integer input is more than a switch.
        return values if not peak or np.isin([peak, floor], np.abs(values)).all() else _UNKNOWN
    # One number that comes from shapes, such as the root of a head's width, scales all places alike.
    is_scale = name not in model.varying and math.prod(stats.shapes.get(name, (0,))) == 1
    return np.array([peak], np.float32) if is_scale else _UNKNOWN
