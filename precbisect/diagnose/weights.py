"""The weights that FP16 cannot hold well, and what that does to their layers."""

from collections.abc import Iterator

import numpy as np

from precbisect.backends.base import EmulationFailed
from precbisect.backends.emulator.interpreter import Interpreter, Step
from precbisect.common.formats import FP16
from precbisect.common.signature import Array
from precbisect.diagnose.measures import BLOCK, NOTABLE_ERROR, output_error
from precbisect.results.records import WeightNote


def _outside_normal_range(flat: Array) -> Array:
    # In blocks, since fresh memory for a whole weight costs more than the comparisons.
    places = []
    for start in range(0, flat.size + 1, BLOCK):
        size = np.abs(flat[start : start + BLOCK])
        places.append(start + np.flatnonzero((size < FP16.smallest_normal) | (size > FP16.largest)))
    return np.concatenate(places)


def _error_with(interpreter: Interpreter, step: Step, slot: int, values: Array) -> float:
    inputs = [values if at == slot else value for at, value in enumerate(step.inputs)]
    try:
        outputs = interpreter.evaluate(step.node, inputs, low=False)
    except EmulationFailed:
        return float("inf")
    # A mask that saturates as it should leaves the values in range as they were.
    return output_error(step.outputs, outputs, in_range=True) or 0.0


def weight_notes(interpreter: Interpreter, step: Step, few: Step | None = None) -> Iterator[WeightNote]:
    """`few` is the step on a few rows, which is enough to show that a weight does no harm."""
    node = step.node
    for slot in node.low_inputs:
        name, values = node.inputs[slot], step.inputs[slot]
        if name not in interpreter.model.constants:
            continue
        flat = values.reshape(-1)
        places = _outside_normal_range(flat)
        size = np.abs(flat[places])
        affected = (size > 0) & np.isfinite(size)
        places, size = places[affected], size[affected]
        if not places.size:
            continue
        patched = flat.copy()
        patched[places] = interpreter.kernels.round(flat[places])
        error = _error_with(interpreter, few or step, slot, patched.reshape(values.shape))
        if few and not error <= NOTABLE_ERROR / 2:
            error = _error_with(interpreter, step, slot, patched.reshape(values.shape))
        overflow, vanished = int(np.sum(size > FP16.largest)), int(np.sum(size <= FP16.smallest / 2))
        yield WeightNote(
            name=name,
            layer=node.id,
            size=flat.size,
            overflow=overflow,
            subnormal=places.size - overflow - vanished,
            vanished=vanished,
            layer_error=error,
            matters=not error <= NOTABLE_ERROR,
        )
