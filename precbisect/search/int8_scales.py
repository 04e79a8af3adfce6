"""The scales that an INT8 search starts from: calibrated on the samples, or taken from a given plan."""

import math
from collections.abc import Mapping, Sequence

import numpy as np

from precbisect.common.signature import Tensors
from precbisect.common.spelling import counted
from precbisect.cures.candidate import Candidate
from precbisect.diagnose.calibration import Histogram, calibrate
from precbisect.graph.model import Model
from precbisect.plan.schema import SCALE_RANGE
from precbisect.precision.placement import Inputs
from precbisect.precision.quantization import Quantization, Scale, scale_for, weight_of
from precbisect.search.attempt import Attempt

# The groups are compared on as many samples as take about this many multiply-adds, and on at most so many.
_MULTIPLY_ADDS, _MOST_COMPARED = 3e10, 8


def activations_of(model: Model, inputs: Inputs) -> dict[str, int]:
    """Each with the axis of its channels."""
    reads = ((model.nodes[name], slot) for name, slots in inputs.items() for slot in slots)
    return {
        node.inputs[slot]: -1 if node.op_type in ("MatMul", "Gemm") else 1
        for node, slot in reads
        if weight_of(model, node.inputs[slot]) is None
    }


def own_samples(at: Attempt) -> list[int]:
    """Never an edge sample, whose extremes would set the ranges."""
    return sorted(index for index in at.judge.active if index not in at.judge.problem.edges)


def compared_samples(at: Attempt) -> list[Tensors]:
    indices, work = own_samples(at), sum(each.multiply_adds for each in at.stats.work.values())
    count = int(min(max(_MULTIPLY_ADDS // max(work, 1), 1), _MOST_COMPARED))
    return [at.judge.problem.feed(index) for index in indices[:: -(-len(indices) // count)]]


def histograms_of(at: Attempt, model: Model, groups: Sequence[Inputs]) -> dict[str, Histogram]:
    indices = own_samples(at)
    at.judge.budget.progress(f"Calibrating on {counted(len(indices), 'sample')}")
    samples = map(at.judge.problem.feed, indices)
    return calibrate(at.stats.interpreter.on(model), samples, activations_of(model, _joined(groups)))


def _joined(groups: Sequence[Inputs]) -> Inputs:
    return {name: slots for group in groups for name, slots in group.items()}


def calibrated(
    model: Model, groups: Sequence[Inputs], histograms: Mapping[str, Histogram], given: Mapping[str, Scale]
) -> Quantization:
    """With all these groups in INT8. A tensor with no given scale gets the one of least squared error."""
    limits = {name: histogram.best_limit() for name, histogram in histograms.items()}
    for node in model.graph.nodes:
        if node.op_type == "Concat" and (joined := limits.get(node.outputs[0])):
            # With one scale on all sides, the producers write straight into the joined tensor.
            limits |= {name: max(limits[name], joined) for name in node.inputs if name in limits}
    scales = {name: float(scale_for(limit)) for name, limit in limits.items()}
    return Quantization(_joined(groups), {**scales, **given})


def carried_over(at: Attempt, earlier: Candidate, model: Model) -> Quantization | None:
    """Its quantization for this model, in which later rewrites may have renamed or rescaled the tensors."""
    given = earlier.quantization
    if given is None or earlier.rewrites == at.state.candidate.rewrites:
        return given
    before = earlier.assignment.model(at.state.stats.model)
    inputs, renamed = dict[str, tuple[int, ...]](), dict[str, str]()
    for node in model.in_order(given.inputs.keys() & model.nodes.keys() & before.nodes.keys()):
        if (old := before.nodes[node.id]).op_type == node.op_type:
            inputs[node.id] = tuple(slot for slot in given.inputs[node.id] if slot in node.low_inputs)
            renamed |= {node.inputs[slot]: old.inputs[slot] for slot in inputs[node.id]}
    samples = compared_samples(at)
    then, now = (
        calibrate(at.stats.interpreter.on(each), samples, dict.fromkeys(names, 0))
        for each, names in ((before, list(renamed.values())), (model, list(renamed)))
    )
    scales: dict[str, Scale] = {}
    for new, name in renamed.items():
        if (scale := given.scales.get(name)) is not None:
            # Rewrites scale by powers of two.
            ratio = now[new].peak / then[name].peak if now[new].peak and then[name].peak else 1
            scaled = np.clip(np.multiply(scale, 2.0 ** round(math.log2(ratio))), *SCALE_RANGE).tolist()
            scales[new] = tuple(scaled) if isinstance(scale, tuple) else scaled
    return Quantization(inputs, scales)
