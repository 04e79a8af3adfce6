"""The huge values that masks bring to each Softmax."""

import math
from collections import defaultdict
from collections.abc import Callable
from functools import reduce

import numpy as np

from precbisect.common.formats import FP16
from precbisect.common.signature import Array
from precbisect.diagnose.measures import NEAR_FP16_MAX
from precbisect.diagnose.stats import TensorStats
from precbisect.graph.model import Model, Node
from precbisect.graph.patterns.gate import MOST_VALUES, OPERATIONS, possible_values
from precbisect.graph.patterns.mask import constants_of, toward_softmaxes

# From here on FP32 steps by 64, so adding an ordinary score changes nothing.
_ABSORBS_SCORES = 1e9
_ORDINARY, _UNKNOWN = np.zeros(1, np.float32), np.full(1, np.nan, np.float32)


def absorbs_scores(levels: Array, scores: float) -> bool:
    """Whether every masked place has the same value in FP32, whatever its score."""
    if len(levels) != 1 or not -math.inf < (level := float(levels[0])) <= -_ABSORBS_SCORES:
        return False
    return scores < math.ldexp(1, math.frexp(level)[1] - np.finfo(np.float32).nmant - 2)


def mask_values(model: Model, stats: TensorStats, change: Callable[[Array], Array]) -> dict[Node, Array]:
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
