"""Putting each group in INT8 alone, to tune its clipping range and to see what lifting it to FP16 gains."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial

import numpy as np

from precbisect.common.formats import FP16, INT8
from precbisect.common.spelling import counted
from precbisect.cures.candidate import Candidate
from precbisect.cures.lift import Lift
from precbisect.diagnose.calibration import Histogram
from precbisect.diagnose.costs import latency_between, total_cost
from precbisect.diagnose.int8_errors import diagnose_int8, errors_alone
from precbisect.graph.model import Model
from precbisect.precision.placement import Inputs
from precbisect.precision.quantization import Quantization, Scale, scale_for, weight_of
from precbisect.search import policy
from precbisect.search.attempt import Attempt
from precbisect.search.int8_scales import activations_of, compared_samples
from precbisect.search.moves import Move

# Other clipping ranges are tried for the groups that make this share of the squared error.
_TUNED_SHARE = 0.9


def measured_lifts(
    at: Attempt, start: Candidate, groups: Sequence[Inputs], histograms: Mapping[str, Histogram], tunes: bool
) -> tuple[Candidate, list[Move]]:
    """The candidate with the scales that harm the outputs least, and a move for each group, in order."""
    assert start.quantization
    model, scales = start.assignment.model(at.state.stats.model), dict(start.quantization.scales)
    measure = partial(errors_alone, at.stats.interpreter.on(model), compared_samples(at))
    tensors = [next(iter(activations_of(model, group)), "") for group in groups]
    weights = [_weight_inputs(model, group) for group in groups]
    at.judge.budget.progress(f"Measuring {counted(len(groups), 'group')} in INT8, each alone")
    errors = measure({index: Quantization(group, scales) for index, group in enumerate(groups)})
    worst = [index for index in _worst(errors) if tensors[index]]
    at.judge.budget.progress(f"Trying other ranges for the worst {counted(len(worst), 'group')}")

    def take_better(changes: Sequence[tuple[int, Mapping[str, Scale | None]]]) -> None:
        """Each is for one group. A weight whose scale becomes None is scaled channel by channel."""
        nonlocal scales
        trials = (Quantization(groups[index], _changed(scales, change)) for index, change in changes)
        for number, error in sorted(measure(dict(enumerate(trials))).items(), key=lambda item: item[1]):
            index, change = changes[number]
            if error < policy.MARGIN * errors[index]:
                errors[index], scales = error, _changed(scales, change)

    if tunes:
        named = ((i, [model.nodes[name].inputs[1] for name in weights[i]]) for i in worst)
        take_better([(i, dict.fromkeys(names)) for i, names in named if scales.keys() & set(names)])
        others = ((i, _likely_scales(histograms[tensors[i]]) - {scales[tensors[i]]}) for i in worst)
        take_better([(i, {tensors[i]: scale}) for i, found in others for scale in found])
    of_weights = measure({index: Quantization(weights[index], scales) for index in worst if weights[index]})
    costs, moves = latency_between(at.stats, INT8, FP16), []
    for index, (group, tensor) in enumerate(zip(groups, tensors, strict=True)):
        limit = INT8.largest * float(np.max(scales.get(tensor, 0.0)))
        measured = errors[index], of_weights.get(index)
        histogram = histograms.get(tensor, Histogram())
        found = diagnose_int8(model, list(group), tensor, histogram, limit, measured, at.stats.peak)
        lifts = {name: Lift(finding) for name, finding in found.items()}
        moves.append(Move(lifts, errors[index] ** 2, total_cost(costs, group.keys() & costs.keys()) or 1.0))
    return replace(start, quantization=replace(start.quantization, scales=scales)), moves


def _weight_inputs(model: Model, group: Inputs) -> Inputs:
    second = (model.nodes[name] for name, slots in group.items() if 1 in slots)
    return {node.id: (1,) for node in second if weight_of(model, node.inputs[1]) is not None}


def _worst(errors: Mapping[int, float]) -> Iterator[int]:
    left = _TUNED_SHARE * sum(error**2 for error in errors.values())
    for index in sorted(errors, key=lambda index: -errors[index]):
        if left > 0:
            yield index
        left -= errors[index] ** 2


def _likely_scales(histogram: Histogram) -> set[float]:
    limits = histogram.peak, histogram.best_limit(), histogram.quantile(0.9999), histogram.quantile(0.999)
    return {float(scale_for(limit)) for limit in limits if limit}


def _changed(scales: Mapping[str, Scale], change: Mapping[str, Scale | None]) -> dict[str, Scale]:
    return {name: scale for name, scale in {**scales, **change}.items() if scale is not None}
