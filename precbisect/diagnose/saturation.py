"""Which large values do harm when they overflow.

A mask that turns into -inf before a Softmax changes nothing. A square that overflows inside a norm gives
a finite, wrong answer. To tell them apart, each large value is made infinite where it is read, with all
else exact, and followed until the difference dies out or shows.
"""

import math
from collections.abc import Collection
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from precbisect.backends.base import EmulationFailed
from precbisect.backends.emulator.interpreter import Interpreter, Step
from precbisect.diagnose.measures import NOTABLE_ERROR, comfort_limit, output_error
from precbisect.graph.schemas import Kind

# A value, and the node that reads it. The reader is None where the value leaves its graph.
Edge = tuple[str, str | None]
# An infinity that is still about after this many nodes is harmful; a difference still small is not.
_PATIENCE = 12
_FINITE_PATIENCE = 3


@dataclass
class _Probe:
    edge: Edge
    # The values that differ from the reference, each with its distance from the start and from the
    # last infinity.
    changed: dict[str, tuple[Any, int, int]] = field(default_factory=dict)


class Saturation:
    """Follows one FP32 run, and adds to `harmful`."""

    def __init__(self, interpreter: Interpreter, harmful: set[Edge]) -> None:
        self._interpreter = interpreter
        self._harmful = harmful
        self._probes: list[_Probe] = []

    def see(self, step: Step, large: Collection[str]) -> None:
        """`large` names the step's inputs and outputs that hold values too large for comfort."""
        node, model = step.node, self._interpreter.model
        self._harmful.update(
            (name, None) for name in node.outputs if name in large and name in model.boundary
        )
        if node.kind is not Kind.MEASURE:
            self._probes = [probe for probe in self._probes if self._advance(probe, step, probe.changed)]
            # One at a time, so that a mask is not blamed for the scores that it is added to.
            for name, value in dict(zip(node.inputs, step.inputs, strict=False)).items():
                if name in large and node.kind is not Kind.MOVE and (name, node.id) not in self._harmful:
                    probe = _Probe((name, node.id))
                    if self._advance(probe, step, {name: (self._saturate(name, value), 0, 0)}):
                        self._probes.append(probe)
        for probe in self._probes:
            for name in step.spent:
                probe.changed.pop(name, None)

    def _saturate(self, name: str, values: Any) -> Any:
        limit = comfort_limit(self._interpreter.model, name)
        saturated = values.copy()
        saturated[values > limit], saturated[values < -limit] = np.inf, -np.inf
        return saturated

    def _advance(self, probe: _Probe, step: Step, changed: dict[str, tuple[Any, int, int]]) -> bool:
        """Return whether the probe is still undecided."""
        touched = [changed[name] for name in step.node.inputs if name in changed]
        if touched and self._shows_harm(probe, step, changed, touched):
            self._harmful.add(probe.edge)
            return False
        return bool(probe.changed)

    def _shows_harm(
        self,
        probe: _Probe,
        step: Step,
        changed: dict[str, tuple[Any, int, int]],
        touched: list[tuple[Any, int, int]],
    ) -> bool:
        node = step.node
        # A Where with one condition for all places is a branch, which other inputs may take.
        is_switch = node.op_type == "Where" and np.size(step.inputs[0]) == 1
        if node.subgraphs or (is_switch and node.inputs[0] in self._interpreter.model.varying):
            return True
        inputs = [changed[n][0] if n in changed else v for n, v in zip(node.inputs, step.inputs, strict=True)]
        try:
            outputs = self._interpreter.evaluate(node, inputs, low=False)
        except EmulationFailed:
            return True
        hop = node.kind is not Kind.MOVE
        age, finite_age = max(t[1] for t in touched) + hop, min(t[2] for t in touched) + hop
        for name, expected, found in zip(node.outputs, step.outputs, outputs, strict=True):
            error = output_error([expected], [found])
            if error == math.inf and expected.shape == found.shape:
                if age > _PATIENCE or name in self._interpreter.model.boundary:
                    return True
                probe.changed[name] = found, age, 0
            elif isinstance(found, list) or not (error or 0) <= NOTABLE_ERROR:
                return True
            elif error and finite_age <= _FINITE_PATIENCE:
                probe.changed[name] = found, age, finite_age
        return False
