"""Attention scores with a large part that is the same along each row, and that Softmax ignores."""

from collections.abc import Mapping
from itertools import pairwise

import numpy as np

from precbisect.common.formats import FP16
from precbisect.common.signature import Array
from precbisect.diagnose.measures import HEADROOM, NEAR_FP16_MAX
from precbisect.diagnose.stats import TensorStats
from precbisect.graph.model import Model, Node
from precbisect.graph.ops import Trait
from precbisect.graph.patterns.attention import (
    Attention,
    keys_of,
)
from precbisect.targets.distance import MASK_MAGNITUDE

# Centring must leave the scores at most this share of their size, which wins back a bit or more.
_LARGEST_SHARE_LEFT = 0.5
# The first key may leave them this much larger than the mean key does. Any ordinary key gives about 1.4.
_LARGEST_RATIO_TO_MEAN = 4
_KEEP_SHIFTS = ("Add", "Sub", "Cast", "Flatten", "Identity", "Reshape", "Squeeze", "Unsqueeze", "Softmax")


def softmax_cancels_row_offset(model: Model, stats: TensorStats, attention: Attention) -> bool:
    """Whether a number that is added to a row of scores reaches only the Softmax, and as one number."""
    scores, softmax = attention.scores, attention.softmax
    shape = stats.shapes.get(softmax.outputs[0])
    axis = softmax.attribute("axis", -1 if model.opset >= 13 else 1)
    place = keys_of(scores)
    # With one key, a factor for each key looks like one for the row.
    if not (shape and place) or axis % len(shape) != len(shape) - 1 or shape[-1] < 2:
        return False
    if len(stats.shapes.get(scores.inputs[place[0]], ())) < 2:
        return False
    for before, node in pairwise(attention.path):
        value = before.outputs[0]
        readers = [reader for reader in model.consumers[value] if not reader.has(Trait.MEASURES)]
        is_private = readers == [node] and node.inputs.count(value) == 1 and value not in model.boundary
        if not (
            is_private
            and stats.shapes.get(value, shape)[-1:] == shape[-1:]
            and _keeps_shift(model, stats, node, value)
        ):
            return False
    return True


def _keeps_shift(model: Model, stats: TensorStats, node: Node, scores: str) -> bool:
    others = [name for name in node.inputs if name != scores and name in model.floats]
    if node.op_type in ("Mul", "Div"):
        is_factor = node.op_type == "Mul" or node.inputs[0] == scores
        return is_factor and all(stats.shapes.get(name, (0,))[-1:] in ((), (1,)) for name in others)
    if node.op_type in ("Where", "Max"):
        # What takes a score's place must be a mask, which no shift brings back into play.
        size = stats.peak.get(scores, 0.0)
        size = stats.fitting_peak.get(scores, 0.0) if size >= MASK_MAGNITUDE else size
        floor = -max(FP16.largest, HEADROOM * size)
        return all((fill := model.constant(name)) is not None and (fill < floor).all() for name in others)
    return node.op_type in _KEEP_SHIFTS


def worth_centring(stats: TensorStats, products: Mapping[str, int]) -> dict[str, bool]:
    """Those whose scores the mean key makes small enough, each with whether the key at its index does too."""
    # In a loop, the worst trip counts.
    peaks: dict[str, Array] = {}
    atypical: set[str] = set()
    for step in stats.interpreter.steps(stats.compared[0], None):
        if (name := step.node.id) in products and (scores := step.outputs[0]).size:
            by_mean = np.abs(scores - scores.mean(-1, keepdims=True))
            by_one_key = np.abs(scores - scores[..., products[name], None])
            peaks[name] = np.maximum(
                peaks.get(name, 0), [np.abs(scores).max(), by_mean.max(), by_one_key.max()]
            )
            if by_one_key.mean() > _LARGEST_RATIO_TO_MEAN * by_mean.mean():
                atypical.add(name)
    return {
        name: bool(with_one_key < limit) and name not in atypical
        for name, (before, with_mean, with_one_key) in peaks.items()
        if with_mean < (limit := min(_LARGEST_SHARE_LEFT * before, NEAR_FP16_MAX))
    }
