"""Lowering a plan that holds in FP16 to INT8, as far as the target allows.

It starts with every product in INT8. Its moves lift a group back to FP16, so the last point of its curve is
the FP16 plan, which has passed.
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial

import numpy as np

from precbisect.common.formats import FP16, INT8
from precbisect.common.notes import Event, note
from precbisect.common.signature import Tensors
from precbisect.common.spelling import counted
from precbisect.cures.base import Cure
from precbisect.cures.candidate import Candidate
from precbisect.cures.int8_records import quantization_in, scales_not_kept
from precbisect.cures.lift import Lift
from precbisect.cures.smooth_channels import SmoothChannels
from precbisect.diagnose.calibration import Histogram, calibrate
from precbisect.diagnose.costs import latency_between, total_cost
from precbisect.diagnose.findings import Fault, Finding
from precbisect.diagnose.int8_errors import diagnose_int8, errors_alone
from precbisect.graph.model import Model
from precbisect.graph.opsets import at_opset
from precbisect.plan.schema import SCALE_RANGE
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
# Before ranges are tuned, one clipped tensor can hide what smoothing gains. So it goes only if it is this
# much worse.
_HARMFUL = 2


def quantize(at: Attempt, earlier: Candidate) -> Iterator[Update]:
    """On the emulator. If the user's model or plan gives `earlier` a quantization, it is the start."""
    base, authored = at.state.candidate, at.state.stats.model
    model = at.assignment.model(authored).cached(at_opset, QDQ_OPSET)
    held = at.assignment.typing(authored).pinned | at.assignment.forced_low
    given = _carried_over(at, earlier, model)
    groups = _by_tensor(model, given, held) if given else place(model, _shapes(at, model), held, _growth(at))
    if not groups:
        yield note(Event.NOTHING_TO_QUANTIZE)
        return
    histograms = _histograms(at, model, groups)
    known = given.scales if given else {}
    if zero := [name for name, each in histograms.items() if not each.peak and name not in known]:
        yield note(Event.NO_RANGE, tensors=zero)
        groups = [group for group in groups if _activations(model, group).keys().isdisjoint(zero)]
        histograms = {name: each for name, each in histograms.items() if name not in zero}
    if not groups:
        return
    start = replace(base, quantization=_calibrated(model, groups, histograms, known))
    trial = at.judge.trial(start.assignment, "INT8", whole=True)
    can_smooth = at.oracles.rewrites and not known and trial.ratio > policy.MARGIN
    smoothed = _smoothed(at, model, groups, histograms) if can_smooth else None
    if smoothed:
        after = at.judge.trial(smoothed[0].assignment, "INT8, smoothed", whole=True)
        start, histograms = smoothed if after.ratio < _HARMFUL * trial.ratio else (start, histograms)
    if known and trial.verdict and not trial.met:
        yield note(Event.GIVEN_INT8_MISSES, error=trial.verdict.error, check=trial.verdict.tightest)
    if given and earlier.quantization == quantization_in(authored) and (changed := scales_not_kept(authored)):
        yield note(Event.GIVEN_SCALES_NOT_KEPT, tensors=changed)
    # What was given and holds stays as it is, and so its proofs do too.
    is_kept = bool(known and trial.met)
    start, moves = _ranked_lifts(at, start, groups, histograms, tunes=not is_kept)
    lowered = Attempt(at.state.after([start]), at.oracles, trial)
    # The scales fit their own samples best. With none held out to test them, the margin is wider.
    margin = policy.MARGIN if at.judge.problem.held_out else policy.SPREAD_MARGIN
    result = lowered.state.after(along_curve(lowered, moves, margin))
    if result.curve is at.state.curve:
        # A limit ended the curve.
        return
    yield list(result.curve)
    yield start if is_kept else _without_idle_smoothing(result.candidate, base)
    if given and not is_kept and (final := result.assignment.quantization):
        read = {model.nodes[name].inputs[slot] for name, slots in final.inputs.items() for slot in slots}
        if mended := [name for name in known if name in read and final.scales.get(name) != known[name]]:
            yield note(Event.GIVEN_SCALES_MENDED, tensors=mended)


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


def _carried_over(at: Attempt, earlier: Candidate, model: Model) -> Quantization | None:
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
    samples = _compared_samples(at)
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


def _histograms(at: Attempt, model: Model, groups: Sequence[Inputs]) -> dict[str, Histogram]:
    indices = _own_samples(at)
    at.judge.budget.progress(f"Calibrating on {counted(len(indices), 'sample')}")
    samples = map(at.judge.problem.feed, indices)
    return calibrate(at.stats.interpreter.on(model), samples, _activations(model, _joined(groups)))


def _joined(groups: Sequence[Inputs]) -> Inputs:
    return {name: slots for group in groups for name, slots in group.items()}


def _calibrated(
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


def _smoothed(
    at: Attempt, model: Model, groups: Sequence[Inputs], histograms: Mapping[str, Histogram]
) -> tuple[Candidate, dict[str, Histogram]] | None:
    """The candidate with its uneven channels smoothed, if it has any, and calibrated anew."""
    base = at.state.candidate
    is_smoothed = any(isinstance(each, SmoothChannels) for each in base.rewrites)
    if is_smoothed or not (smoothing := SmoothChannels.of(model, groups, histograms)):
        return None
    base = base.adding([smoothing])
    model = base.assignment.model(at.state.stats.model).cached(at_opset, QDQ_OPSET)
    found = _histograms(at, model, groups)
    return replace(base, quantization=_calibrated(model, groups, found, {})), found


def _ranked_lifts(
    at: Attempt, start: Candidate, groups: Sequence[Inputs], histograms: Mapping[str, Histogram], tunes: bool
) -> tuple[Candidate, list[Move]]:
    """The candidate with the scales that harm the outputs least, and a move for each group."""
    assert start.quantization
    model, scales = start.assignment.model(at.state.stats.model), dict(start.quantization.scales)
    measure = partial(errors_alone, at.stats.interpreter.on(model), _compared_samples(at))
    tensors = [next(iter(_activations(model, group)), "") for group in groups]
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
    return replace(start, quantization=replace(start.quantization, scales=scales)), ranked(moves)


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
