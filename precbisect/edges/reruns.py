"""FP32 as another runtime might compute it: with near ties that fall the other way, or other last digits."""

from collections.abc import Collection, Iterable, Sequence
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from precbisect.backends.base import EmulationFailed
from precbisect.backends.emulator.interpreter import Interpreter, Step
from precbisect.common.files import StrPath
from precbisect.common.signature import Array, Tensors
from precbisect.diagnose.stability import disturbed_outputs, disturbed_steps, other_sums
from precbisect.errors import ModelError
from precbisect.graph.choices import (
    RANKING,
    ROUNDING,
    choices,
    last_roundings,
    outputs_after,
    reordered_outputs,
)
from precbisect.graph.model import Model, Node
from precbisect.targets.structure import thinned
from precbisect.targets.variation import CONTENDERS

# Each two runs have opposite noise.
_RUNS = 6
# Where one score wins, so many of the runs give the win to the second, third and fourth best instead.
_RUNNERS_UP = 3
# Scores tie within so many times their noise, and that is at least so many times what FP32 itself varies by.
NEAR_TIE, _OWN_NOISE_FACTOR = 3, 4
# A threshold has one side to cross, where a ranking has the noise of two scores.
_THRESHOLD_SHARE = 1 / 3
# A score is masked if it is behind the best by so many times the best's size, and by at least the second.
_FAR_BEHIND, _MILDEST_MASK = 4, 64
# Rounding is off by one at the most, except in an output with more steps than FP16 has, such as 16-bit sound.
_LARGEST_SHIFT, _MOST_STEPS = 0.5, 2048
# A box's corners move by this share of what scores do, which takes an overlap across its threshold.
_BOX_SHARE = 0.1


def spread_and_range(rivals: Array) -> tuple[Array, Array]:
    """Of each row, without its masked scores."""
    best = np.where(np.isfinite(rivals), rivals, -np.inf).max(-1, keepdims=True)
    is_real = np.isfinite(rivals) & (best - rivals <= np.maximum(_FAR_BEHIND * np.abs(best), _MILDEST_MASK))
    behind, count = np.where(is_real, best - rivals, 0), np.maximum(is_real.sum(-1, keepdims=True), 1)
    mean, square = ((behind**power).sum(-1, keepdims=True) / count for power in (1, 2))
    return np.sqrt(np.maximum(square - mean**2, 0)), behind.max(-1, keepdims=True)


class _Noise(NamedTuple):
    closeness: float
    # The typical change in these scores when FP32 sums in another order.
    own: float
    run: int

    def draw(self, node: Node, shape: tuple[int, ...]) -> Array:
        random = np.random.default_rng([node.order, self.run // 2])
        return np.asarray(random.standard_normal(shape) * (-1) ** self.run)

    def size(self, scores: Array, rivals: Array) -> Array:
        """A share of each score, held between its rivals' spread and range: an offset earns no room."""
        # A row of two close scores needs the other rows to show its scale.
        spread, extent = (np.maximum(each, np.median(each)) for each in spread_and_range(rivals))
        size = np.nan_to_num(self.closeness * np.clip(np.abs(scores), spread, extent))
        return np.asarray(np.maximum(size, _OWN_NOISE_FACTOR * self.own))


def _scores_slot(model: Model, node: Node) -> int:
    varying = (at for at, name in enumerate(node.inputs) if name in model.varying)
    return RANKING.get(node.op_type, next(varying, 0))


def _reranked(node: Node, inputs: list[Any], noise: _Noise) -> Array:
    slot = RANKING[node.op_type]
    axis = node.attribute("axis", 0 if node.op_type.startswith("Arg") else -1)
    sign = -1 if node.op_type == "ArgMin" or not node.attribute("largest", 1) else 1
    scores = sign * np.moveaxis(inputs[slot], axis, -1).astype(np.float64)
    counts = inputs[slot + 1 : slot + 2]
    count = int(np.ravel(counts[0])[0]) if counts and counts[0] is not None else node.attribute("k", 1)
    rivals = np.sort(scores)[..., -max(4 * count, CONTENDERS) :]
    if count == 1 and noise.run < min(_RUNNERS_UP, rivals.shape[-1] - 1):
        shift = NEAR_TIE * (scores == rivals[..., -2 - noise.run, None])
    else:
        shift = noise.draw(node, scores.shape)
    moved = np.moveaxis(sign * (scores + shift * noise.size(scores, rivals)), -1, axis)
    return np.ascontiguousarray(moved, inputs[slot].dtype)


def _other_peaks(interpreter: Interpreter, step: Step, size: Array, run: int) -> Array:
    """In turn, a peak's close neighbours are peaks too, or take its place."""
    model, names = interpreter.model, step.node.inputs
    for slot in (0, 1) if run % 2 else ():
        if (pool := model.producer.get(names[1 - slot])) and model.varying.intersection(pool.inputs) == {
            names[slot]
        }:
            lowered = np.asarray(step.inputs[slot] - size * step.outputs[0], step.inputs[slot].dtype)
            inputs = interpreter.fetch(pool.inputs, {names[slot]: lowered})
            return np.asarray(lowered == interpreter.evaluate(pool, inputs, low=False)[0])
    return np.asarray(np.abs(step.inputs[0] - step.inputs[1]) <= size)


def _other_choice(interpreter: Interpreter, step: Step, noise: _Noise, is_last: bool) -> list[Any]:
    """The node's results if its scores were a little different."""
    node, inputs = step.node, list(step.inputs)
    scores = inputs[slot := _scores_slot(interpreter.model, node)]
    if not scores.size:
        return step.outputs
    if node.op_type in RANKING:
        inputs[slot] = _reranked(node, inputs, noise)
    else:
        size = _THRESHOLD_SHARE * noise.size(scores, scores.reshape(-1).astype(np.float64)).reshape(
            scores.shape
        )
        if node.op_type == "Equal":
            return [_other_peaks(interpreter, step, size, noise.run)]
        if node.op_type in ROUNDING:
            is_fine = is_last and np.abs(scores).max() > _MOST_STEPS
            size = size / _THRESHOLD_SHARE if is_fine else np.minimum(size, _LARGEST_SHIFT)
        # The first two runs move all scores one way. Zeros and counts are exact in any format.
        is_inexact = (scores != 0) & (scores != np.rint(scores)).any()
        ways = np.sign(noise.draw(node, scores.shape if noise.run > 1 else ())) * is_inexact
        moved = scores + ways * size
        if node.op_type == "Cast":
            limits = np.iinfo(step.outputs[0].dtype)
            moved = np.clip(moved, limits.min, limits.max)
        inputs[slot] = np.asarray(moved, scores.dtype)
    if node.op_type == "NonMaxSuppression":
        moved = _BOX_SHARE * noise.closeness * noise.draw(node, inputs[0].shape)
        inputs[0] = np.asarray(inputs[0] * (1 + moved), inputs[0].dtype)
    results = interpreter.evaluate(node, inputs, low=False)
    if node.op_type == "TopK":
        results[0] = np.take_along_axis(scores, results[1], node.attribute("axis", -1))
    return results


class Reruns:
    """Nothing is run until it is asked for, since most outputs need no excuse."""

    def __init__(
        self, model: Model, libraries: Sequence[StrPath], interpreter: Interpreter | None = None
    ) -> None:
        self._model, self._libraries = model, libraries
        self._interpreter = interpreter or Interpreter(model, libraries)
        self._alternatives: dict[tuple[int, float], list[Tensors]] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return Reruns, (self._model, self._libraries)

    @cached_property
    def _choices(self) -> frozenset[Node]:
        return frozenset(choices(self._model))

    @cached_property
    def chosen_outputs(self) -> frozenset[str]:
        """Those that depend on a discrete choice."""
        return outputs_after(self._model, self._choices)

    @cached_property
    def reordered_outputs(self) -> frozenset[str]:
        return reordered_outputs(self._model)

    @cached_property
    def _last_roundings(self) -> dict[Node, str]:
        return last_roundings(self._model, self._choices)

    @property
    def rounded_outputs(self) -> Collection[str]:
        """Those that hold a rounded signal, and no labels."""
        return self._last_roundings.values()

    def alternatives(self, index: int, sample: Tensors, closeness: float) -> list[Tensors]:
        """The chosen outputs of several runs. `index` tells the samples apart."""
        if (index, closeness) not in self._alternatives:
            try:
                self._alternatives[index, closeness] = self._with_other_choices(sample, closeness)
            except (EmulationFailed, ModelError):
                self._alternatives[index, closeness] = []
        return self._alternatives[index, closeness]

    def _with_other_choices(self, sample: Tensors, closeness: float) -> list[Tensors]:
        interpreter, start = self._interpreter, min(node.top for node in self._choices)
        before, found = dict(sample), list[Tensors]()
        own = self._scores(disturbed_steps(interpreter, sample, dict(sample), other_sums))
        for step in interpreter.steps(sample, None, before) if start else ():
            if step.node is self._model.graph.nodes[start - 1]:
                break
        plain = self._scores(interpreter.steps(sample, None, dict(before), start))
        for run in range(_RUNS):
            live = dict(before)
            for step in interpreter.steps(sample, None, live, start):
                if (node := step.node) in self._choices:
                    with np.errstate(all="ignore"):
                        noise = _Noise(closeness, _typical_change(plain.get(node), own.get(node)), run)
                        results = zip(
                            node.outputs,
                            _other_choice(interpreter, step, noise, node in self._last_roundings),
                            strict=True,
                        )
                    live.update(pair for pair in results if pair[0] in live)
            outputs = interpreter.outputs(live)
            found.append({name: outputs[name].copy() for name in self.chosen_outputs})
        return found

    def _scores(self, steps: Iterable[Step]) -> dict[Node, Array]:
        chosen = (step for step in steps if step.node in self._choices)
        return {
            s.node: thinned(np.asarray(s.inputs[_scores_slot(self._model, s.node)])).copy() for s in chosen
        }

    def with_other_sums(self, sample: Tensors) -> Tensors:
        return disturbed_outputs(self._interpreter, sample, other_sums)


def _typical_change(first: Array | None, second: Array | None) -> float:
    if first is None or second is None or first.shape != second.shape or not first.size:
        return 0.0
    # An earlier choice that fell otherwise changes a few scores by far more.
    return float(np.nan_to_num(np.percentile(np.abs(first - second), 75), posinf=0))
