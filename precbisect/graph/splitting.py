"""Ops computed layer by layer, as TensorRT's parser splits them, so that the values in between show.

Axes, windows and their defaults are left to the op itself. Where it hides a value, that is worked back from
its FP32 result: the sum inside a ReduceL2 is the square of what it returns.
"""

from collections.abc import Callable, Sequence
from functools import reduce
from typing import NamedTuple

import numpy as np

from precbisect.common.signature import Array
from precbisect.graph.model import Node


class Call(NamedTuple):
    node: Node
    inputs: Sequence[Array]
    # The whole op in FP32, with this in place of its first input.
    whole: Callable[[Array], Array]
    # Takes what one layer gives, and returns what the next one reads.
    store: Callable[[Array], Array]


Layers = Callable[[Call], Array]


def reduces_nothing(node: Node, inputs: Sequence[Array | None]) -> bool:
    """The parser makes one Identity layer of such a reduction."""
    has_axes = any(axes is not None and axes.size for axes in inputs[1:])
    return bool(node.attribute("noop_with_empty_axes", 0)) and not has_axes


def log_of_inner(call: Call) -> Array:
    """A Softmax or a sum, then a Log."""
    return _log(call, call.inputs[0])


def log_sum_exp(call: Call) -> Array:
    """The maximum is not taken off first."""
    return _log(call, np.log(call.store(np.exp(call.inputs[0]))))


def _log(call: Call, values: Array) -> Array:
    return np.asarray(np.log(call.store(np.exp(call.whole(values)))))


def root_of_powers(call: Call) -> Array:
    p = call.node.attribute("p", 2)
    total = call.whole(call.store(np.abs(call.inputs[0]) ** p) ** (1 / p)) ** p
    return np.asarray(call.store(total) ** (1 / p))


def sum_of_squares(call: Call) -> Array:
    return call.whole(np.sqrt(call.store(np.square(call.inputs[0]))))


def division_by_norm(call: Call) -> Array:
    """A norm of 0 counts as 1."""
    values, p = call.inputs[0], call.node.attribute("p", 2)
    total = call.store(np.abs(values) ** p).sum(call.node.attribute("axis", -1), keepdims=True)
    norm = call.store(call.store(total) ** (1 / p))
    return np.asarray(values / (norm + (norm == 0)))


def remainder(call: Call) -> Array:
    dividend, divisor = call.inputs
    whole_part = np.trunc if call.node.attribute("fmod", 0) else np.floor
    return np.asarray(dividend - call.store(divisor * whole_part(call.store(dividend / divisor))))


def sum_in_turn(call: Call) -> Array:
    return reduce(lambda total, term: call.store(total + term), call.inputs)


def mean_in_turn(call: Call) -> Array:
    return np.asarray(sum_in_turn(call) / len(call.inputs))
