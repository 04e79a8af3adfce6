"""A few rows of a large step, on which to estimate what rounding does to it."""

import numpy as np

from precbisect.backends.base import EmulationFailed
from precbisect.backends.emulator.interpreter import Interpreter, Step
from precbisect.common.signature import Array
from precbisect.diagnose.measures import FP32_NOISE, is_fp32_array, output_error

# A step with fewer values than this in each tensor is measured whole.
LARGE = 1 << 20
_EVERY = 17


def thinned(interpreter: Interpreter, step: Step, with_extremes: bool) -> Step | None:
    """The step on evenly spaced rows, and maybe those with its extremes, if it treats rows independently.

    That is tried rather than looked up: the node must give those rows the results that they had.
    """
    node, constants = step.node, interpreter.model.constants
    if len(step.outputs) != 1 or not is_fp32_array(result := step.outputs[0]) or node.subgraphs:
        return None
    varying = {
        at: value
        for at, (name, value) in enumerate(zip(node.inputs, step.inputs, strict=True))
        if name not in constants and isinstance(value, np.ndarray)
    }
    if not result.size or max(value.size for value in (result, *varying.values())) < LARGE:
        return None
    # Counted from the end, as broadcasting does. The last axis mostly holds features, which are not alike.
    for axis in sorted(range(-result.ndim, -1), key=lambda axis: -result.shape[axis]):
        length = result.shape[axis]
        cut = {at: v for at, v in varying.items() if v.ndim >= -axis and v.shape[axis] == length and v.size}
        extremes = _extreme_rows([result, *cut.values()], axis) if with_extremes else ()
        rows = sorted({*range(0, length, _EVERY), *extremes})
        if not cut or 2 * len(rows) > length:
            continue
        inputs = [value.take(rows, axis) if at in cut else value for at, value in enumerate(step.inputs)]
        try:
            outputs = interpreter.evaluate(node, inputs, low=False)
        except EmulationFailed:
            continue
        if (output_error([result.take(rows, axis)], outputs) or 0.0) <= FP32_NOISE:
            return step._replace(inputs=inputs, outputs=outputs)
    return None


def _extreme_rows(arrays: list[Array], axis: int) -> set[int]:
    return {int(np.unravel_index(at, a.shape)[axis]) for a in arrays for at in (a.argmin(), a.argmax())}
