"""Lowering a plan that holds in FP16 to INT8, as far as the target allows.

It starts with every product in INT8. Its moves lift a group back to FP16, so the last point of its curve is
the FP16 plan, which has passed.
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

import numpy as np

from precbisect.common.formats import FP16, INT8
from precbisect.common.notes import Event, note
from precbisect.common.signature import Tensors
from precbisect.common.spelling import counted
from precbisect.cures.base import Cure
from precbisect.cures.candidate import Candidate
from precbisect.cures.lift import Lift
from precbisect.cures.smooth_channels import SmoothChannels
from precbisect.diagnose.calibration import Histogram, calibrate
from precbisect.diagnose.costs import latency_between, total_cost
from precbisect.diagnose.findings import Fault, Finding
from precbisect.diagnose.int8_errors import diagnose_int8, errors_alone
from precbisect.graph.model import Model
from precbisect.graph.opsets import at_opset
from precbisect.precision.placement import Inputs, place
from precbisect.precision.quantization import QDQ_OPSET, Quantization, Scale, scale_for, weight_of
from precbisect.search import policy
from precbisect.search.attempt import Attempt
from precbisect.search.moves import Move, Moves, ranked
from precbisect.search.spread import along_curve
from precbisect.search.state import Update

# The groups are compared on as many samples as take about this many multiply-adds, and on at most so many.
_MULTIPLY_ADDS, _MOST_COMPARED = 3e10, 8
# Other clipping ranges are tried for the groups that make this share of the squared error.
_TUNED_SHARE = 0.9


def quantize(at: Attempt, given: Quantization | None) -> Iterator[Update]:
    """On the emulator. `given` has the places and scales of the user's model or plan, which then stand."""
    base, authored = at.state.candidate, at.state.stats.model
    model = at.assignment.model(authored).cached(at_opset, QDQ_OPSET)
    held = at.assignment.typing(authored).pinned | at.assignment.forced_low
    groups = _by_tensor(model, given, held) if given else place(model, _shapes(at, model), held, _growth(at))
    if not groups:
        yield note(Event.NOTHING_TO_QUANTIZE)
        return
    start, histograms = _calibrated(at, base, groups, given)
    can_smooth = (
        at.oracles.rewrites and not given and not any(isinstance(r, SmoothChannels) for r in base.rewrites)
    )
    trial = at.judge.trial(start.assignment, "INT8", whole=True)
    if (
        can_smooth
        and trial.ratio > policy.MARGIN
        and (smoothing := SmoothChannels.of(model, groups, histograms))
    ):
        smoothed = _calibrated(at, base.adding([smoothing]), groups, None)
        if at.judge.trial(smoothed[0].assignment, "INT8, smoothed", whole=True).ratio < trial.ratio:
            start, histograms = smoothed
    if given and trial.verdict and not trial.met:
        yield note(Event.GIVEN_INT8_MISSES, error=trial.verdict.error, check=trial.verdict.tightest)
    start, moves = _ranked_lifts(at, start, groups, histograms, tunes=not (given and trial.met))
    lowered = Attempt(at.state.after([start]), at.oracles, trial)
    # The scales fit the samples that they came from best. With none held out to show that, it takes more
    # room.
    margin = policy.MARGIN if at.judge.problem.held_out else policy.SPREAD_MARGIN
    result = lowered.state.after(along_curve(lowered, moves, margin))
    if result.curve is not at.state.curve:
        yield list(result.curve)
        # What was given and holds stays as it is, and so its proofs do too.
        yield start if given and trial.met else _without_idle_smoothing(result.candidate, base)


def lift_engine_suspects(at: Attempt) -> list[Cure]:
    """For an engine that fails to build, or differs from its Q/DQ model."""
    if not (quantization := at.assignment.quantization):
        return []
    emulated = at.oracles.emulator.trial(at.assignment, "Q/DQ model", whole=True, always=True)
    errors = {"engine_error": at.trial.verdict, "emulated_error": emulated.verdict}
    numbers = {name: verdict.error for name, verdict in errors.items() if verdict}
    names = [
        node.id for node in at.stats.model.in_order(quantization.inputs.keys() & at.stats.model.nodes.keys())
    ]
    group = at.by_place(names)
    moves = [
        Move({name: Lift(Finding(name, Fault.BUILDER, numbers=numbers)) for name in place})
        for place in reversed(group(frozenset(names)))
    ]
    return at.needed(Moves("INT8 on the engine", moves, group=group))


def _shapes(at: Attempt, model: Model) -> dict[str, tuple[int, ...]]:
    """A raised opset may have renamed the values that the statistics know."""
    known, shapes = at.stats.model.nodes, dict(at.stats.shapes)
    for node in (node for node in model.graph.nodes if node.id in known):
        for new, old in zip(node.inputs, known[node.id].inputs, strict=False):
            shapes.setdefault(new, shapes.get(old, ()))
    return shapes


def _growth(at: Attempt) -> float:
    """How much larger the inputs that the engine is tuned for are than the largest samples."""
    problem, ratios = at.judge.problem, [1.0]
    for name, shapes in problem.profile.items():
        sizes = (problem.samples[index][name].size for index in _own_samples(at))
        ratios += [math.prod(shapes.opt) / max([1, *sizes])] if shapes.min != shapes.max else []
    return max(ratios)


def _by_tensor(model: Model, given: Quantization, held: frozenset[str]) -> list[Inputs]:
    groups: dict[str, Inputs] = {}
    for node in model.in_order(given.inputs.keys() & model.nodes.keys() - held):
        if slots := tuple(slot for slot in given.inputs[node.id] if slot in node.low_inputs):
            tensors = (node.inputs[slot] for slot in slots if weight_of(model, node.inputs[slot]) is None)
            groups.setdefault(next(tensors, node.id), {})[node.id] = slots
    return list(groups.values())


def _activations(model: Model, inputs: Inputs) -> dict[str, int]:
    """Each with the axis of its channels."""
    reads = ((model.nodes[name], slot) for name, slots in inputs.items() for slot in slots)
    return {
        node.inputs[slot]: -1 if node.op_type in ("MatMul", "Gemm") else 1
        for node, slot in reads
        if weight_of(model, node.inputs[slot]) is None
    }


def _own_samples(at: Attempt) -> list[int]:
    """Never an edge sample, whose extremes would set the ranges."""
    return sorted(index for index in at.judge.active if index not in at.judge.problem.edges)


def _calibrated(
    at: Attempt, base: Candidate, groups: Sequence[Inputs], given: Quantization | None
) -> tuple[Candidate, dict[str, Histogram]]:
    """With all these groups in INT8. A tensor with no given scale gets the one of least squared error."""
    model = base.assignment.model(at.state.stats.model).cached(at_opset, QDQ_OPSET)
    inputs, indices = {name: slots for group in groups for name, slots in group.items()}, _own_samples(at)
    at.judge.budget.progress(f"Calibrating on {counted(len(indices), 'sample')}")
    samples = map(at.judge.problem.feed, indices)
    histograms = calibrate(at.stats.interpreter.on(model), samples, _activations(model, inputs))
    limits = {name: histogram.best_limit() for name, histogram in histograms.items()}
    for node in (
        node for node in model.graph.nodes if node.op_type == "Concat" and node.outputs[0] in limits
    ):
        # With one scale on all sides, the producers write straight into the joined tensor.
        limits |= {name: max(limits[name], limits[node.outputs[0]]) for name in node.inputs if name in limits}
    scales: dict[str, Scale] = {name: float(scale_for(limit)) for name, limit in limits.items()}
    return replace(
        base, quantization=Quantization(inputs, scales | dict(given.scales if given else {}))
    ), histograms


def _ranked_lifts(
    at: Attempt, start: Candidate, groups: Sequence[Inputs], histograms: Mapping[str, Histogram], tunes: bool
) -> tuple[Candidate, list[Move]]:
    """The candidate with the clipping ranges that harm the outputs least, and a move for each group."""
    assert start.quantization
    model, scales = start.assignment.model(at.state.stats.model), dict(start.quantization.scales)
    interpreter, samples = at.stats.interpreter.on(model), _compared_samples(at)
    tensors = [next(iter(_activations(model, group)), "") for group in groups]
    at.judge.budget.progress(f"Measuring {counted(len(groups), 'group')} in INT8, each alone")
    errors = errors_alone(interpreter, samples, {i: Quantization(g, scales) for i, g in enumerate(groups)})
    worst, left = [], _TUNED_SHARE * sum(error**2 for error in errors.values())
    for index in sorted(errors, key=lambda index: -errors[index]):
        worst += [index] if left > 0 and tensors[index] else []
        left -= errors[index] ** 2
    trials: dict[tuple[int, float | None], Quantization] = {}
    for index in worst:
        histogram, group = histograms[tensors[index]], groups[index]
        limits = {
            histogram.peak,
            histogram.best_limit(),
            histogram.quantile(0.9999),
            histogram.quantile(0.999),
        }
        for scale in {float(scale_for(limit)) for limit in limits if tunes} - {scales[tensors[index]]}:
            trials[index, scale] = Quantization(group, scales | {tensors[index]: scale})
        if weights := {
            n: (1,) for n in group if 1 in group[n] and weight_of(model, model.nodes[n].inputs[1]) is not None
        }:
            trials[index, None] = Quantization(weights, scales)
    at.judge.budget.progress(f"Trying other ranges for the worst {counted(len(worst), 'group')}")
    tried = errors_alone(interpreter, samples, trials)
    for (index, other), error in sorted(tried.items(), key=lambda item: item[1]):
        if other and error < policy.MARGIN * errors[index]:
            errors[index], scales[tensors[index]] = error, other
    costs, moves = latency_between(at.stats, INT8, FP16), []
    for index, (group, tensor) in enumerate(zip(groups, tensors, strict=True)):
        limit = INT8.largest * float(np.max(scales.get(tensor, 0.0)))
        measured = errors[index], tried.get((index, None))
        histogram = histograms.get(tensor, Histogram())
        found = diagnose_int8(model, list(group), tensor, histogram, limit, measured, at.stats.peak)
        lifts = {name: Lift(finding) for name, finding in found.items()}
        moves.append(Move(lifts, errors[index] ** 2, total_cost(costs, group.keys() & costs.keys()) or 1.0))
    return replace(start, quantization=replace(start.quantization, scales=scales)), ranked(moves)


def _compared_samples(at: Attempt) -> list[Tensors]:
    indices, work = _own_samples(at), sum(each.multiply_adds for each in at.stats.work.values())
    count = int(min(max(_MULTIPLY_ADDS // max(work, 1), 1), _MOST_COMPARED))
    return [at.judge.problem.feed(index) for index in indices[:: -(-len(indices) // count)]]


def _without_idle_smoothing(candidate: Candidate, base: Candidate) -> Candidate:
    """A group that was lifted has no use for the Mul."""
    cures = []
    for cure in candidate.cures:
        if isinstance(cure, SmoothChannels) and cure not in base.rewrites:
            kept = tuple(each for each in cure.exponents if each[0][0] not in candidate.lifted)
            cure = replace(cure, exponents=kept)
        cures += [] if isinstance(cure, SmoothChannels) and not cure.exponents else [cure]
    return replace(candidate, cures=tuple(cures))
