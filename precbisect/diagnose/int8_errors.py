"""What quantizing a few nodes alone does to the outputs, and why."""

from collections import defaultdict
from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import TypeVar

from precbisect.backends.base import EmulationFailed
from precbisect.backends.emulator.interpreter import Interpreter, Live
from precbisect.common.signature import Array, Tensors
from precbisect.diagnose.calibration import Histogram
from precbisect.diagnose.findings import Fault, Finding, Link
from precbisect.diagnose.measures import output_error, severity
from precbisect.graph.choices import choices, values_after
from precbisect.graph.model import Model, Node
from precbisect.graph.schemas import Kind
from precbisect.precision.quantization import Quantization, quantized
from precbisect.precision.typing_rules import Typing

K = TypeVar("K", bound=Hashable)
_EXACT = Typing(frozenset(), frozenset(), frozenset(), frozenset())
# A run that breaks down, or gives NaN, counts as this error.
_WORST_ERROR = 10.0
# Magnitudes that differ by this factor cost the smaller ones three of their seven bits.
UNEVEN = 8


def errors_alone(
    interpreter: Interpreter, samples: Sequence[Tensors], trials: Mapping[K, Quantization]
) -> dict[K, float]:
    """Each one's relative error at the outputs, with all else in FP32: the root mean square over the samples.

    A trial starts from FP32's own tensors at its first node, so it costs half a run.
    """
    if not trials:
        return {}
    model, totals = interpreter.model, dict.fromkeys(trials, 0.0)
    watched, starts = _last_scores(model, model.graph.outputs), defaultdict[int, list[K]](list)
    for key, quantization in trials.items():
        starts[min(model.nodes[name].top for name in quantization.inputs)].append(key)
    for sample in samples:
        exact, live = interpreter.values(sample, watched), dict(sample)
        steps = (
            step
            for step in interpreter.steps(sample, None, live)
            if step.node is model.graph.nodes[step.node.top]
        )
        for top in range(max(starts, default=-1) + 1):
            for key in starts[top]:
                typing = replace(_EXACT, quantization=trials[key])
                totals[key] += _squared_error(interpreter, sample, typing, dict(live), top, exact)
                totals[key] += _squared_error_in_packing(model, trials[key], exact)
            next(steps)
    return {key: (total / len(samples)) ** 0.5 for key, total in totals.items()}


def _squared_error(
    interpreter: Interpreter,
    sample: Tensors,
    typing: Typing,
    live: Live,
    start: int,
    exact: Mapping[str, Array],
) -> float:
    total, last = 0.0, max((interpreter.model.producer[name].top for name in exact), default=0)
    try:
        for step in interpreter.steps(sample, typing, live, start):
            for name, value in zip(step.node.outputs, step.outputs, strict=False):
                if name in exact:
                    total += min(severity(output_error([exact[name]], [value])), _WORST_ERROR) ** 2
            if step.node.top > last:
                break
    except EmulationFailed:
        return _WORST_ERROR**2
    return total


def _squared_error_in_packing(model: Model, quantization: Quantization, exact: Mapping[str, Array]) -> float:
    """What is quantized after the last scores is rounded part by part."""
    total, packing = 0.0, model.cached(_packing_nodes)
    for node in (model.nodes[name] for name in quantization.inputs.keys() & packing):
        for slot in quantization.inputs[node.id]:
            scale = quantization.scale_at(model, node, slot)
            for part in (exact[name] for name in _last_scores(model, [node.inputs[slot]]) & exact.keys()):
                total += severity(output_error([part], [quantized(part, *scale)])) ** 2
    return total


def _packing_nodes(model: Model) -> set[str]:
    scores = [model.producer[name] for name in _last_scores(model, model.graph.outputs)]
    after = values_after(model, scores)
    return {
        node.id for node in model.nodes.values() if not after.isdisjoint(node.inputs) and node not in scores
    }


def _last_scores(model: Model, values: Iterable[str]) -> set[str]:
    """The floats that these values are chosen by or packed from.

    After a choice, an error only jumps. And in a packed output, boxes would hide what happens to the scores.
    """
    chosen, found, pending = values_after(model, choices(model)), set(), list(values)
    for name in pending:
        if (node := model.producer.get(name)) is None or name not in model.varying:
            continue
        if (
            name in chosen
            or name not in model.floats
            or (node.kind is Kind.MOVE and _is_packing(model, node))
        ):
            pending += [each for each in (*node.inputs, *node.captured) if each not in pending]
        else:
            found.add(name)
    return found


def _is_packing(model: Model, node: Node) -> bool:
    """Whether the mover's result comes from a Concat."""
    while (
        node.op_type != "Concat"
        and node.kind is Kind.MOVE
        and node.inputs[:1]
        and node.inputs[0] in model.producer
    ):
        node = model.producer[node.inputs[0]]
    return node.op_type == "Concat"


def diagnose_int8(
    model: Model,
    nodes: Sequence[str],
    tensor: str,
    histogram: Histogram,
    limit: float,
    errors: tuple[float, float | None],
    peaks: Mapping[str, float],
) -> dict[str, Finding]:
    """Why a group that reads this tensor errs. `errors` are the group's, and that of its weights alone."""
    error, of_weights = errors
    rounding, clipping = histogram.errors(limit)
    usual, maker = histogram.quantile(0.999), model.producer.get(model.origin(tensor))
    parts = [peaks.get(name, 0.0) for name in maker.inputs] if maker and maker.op_type == "Concat" else []
    # Where channels are not summed together, the smallest suffer however few they are.
    small_channel = histogram.channel_peak(0.1 if model.nodes[nodes[0]].attribute("group", 1) > 1 else 0.5)
    # Outliers are too rare to fill even a part of one channel.
    channels = 0 if histogram.channel_peaks is None else len(histogram.channel_peaks)
    common = histogram.quantile(1 - 1 / max(4 * channels, 1000))
    numbers = {"group_error": error, "range": limit, "max_input": histogram.peak}
    if of_weights is not None and 2 * of_weights**2 > error**2:
        fault, numbers = Fault.COARSE_WEIGHTS, {"group_error": error, "weights_error": of_weights}
    elif 0 < UNEVEN * min(parts, default=0) <= max(parts, default=0):
        fault, numbers = Fault.PACKED, numbers | {"smallest_part": min(parts)}
    elif 2 * limit >= UNEVEN * common:
        fault, numbers = Fault.OUTLIERS, numbers | {"usual_input": usual}
    elif min(histogram.peak, 2 * common) > UNEVEN * small_channel:
        fault, numbers = (
            Fault.UNEVEN_CHANNELS,
            numbers | {"small_channel": small_channel},
        )
    elif clipping > rounding:
        fault = Fault.CLIPPING
    else:
        fault = Fault.SPREAD
    first, *others = nodes
    found = {name: Finding(name, fault, Link.SAME_KERNEL, first) for name in others}
    return {first: Finding(first, fault, numbers=numbers, origin=tensor), **found}
