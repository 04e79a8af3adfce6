"""Lowering a plan that holds in FP16 to INT8, as far as the target allows.

It starts with every product in INT8. Its moves lift a group back to FP16, so the last point of its curve is
the FP16 plan, which has passed.
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

from precbisect.common.notes import Event, note
from precbisect.cures.base import Cure
from precbisect.cures.candidate import Candidate
from precbisect.cures.int8_records import quantization_in, scales_not_kept
from precbisect.cures.lift import Lift
from precbisect.cures.smooth_channels import SmoothChannels
from precbisect.diagnose.calibration import Histogram
from precbisect.diagnose.findings import Fault, Finding
from precbisect.graph.model import Model
from precbisect.graph.opsets import at_opset
from precbisect.precision.conversions import handovers
from precbisect.precision.placement import Inputs, place
from precbisect.precision.quantization import QDQ_OPSET, Quantization, weight_of
from precbisect.search import policy
from precbisect.search.attempt import Attempt
from precbisect.search.int8_order import in_runs
from precbisect.search.int8_ranking import measured_lifts
from precbisect.search.int8_scales import (
    activations_of,
    calibrated,
    carried_over,
    histograms_of,
    own_samples,
)
from precbisect.search.moves import Move, Moves, ranked
from precbisect.search.spread import along_curve
from precbisect.search.state import Update

# Before ranges are tuned, one clipped tensor can hide what smoothing gains. So it goes only if it is this
# much worse.
_HARMFUL = 2


def quantize(at: Attempt, earlier: Candidate) -> Iterator[Update]:
    """On the emulator. If the user's model or plan gives `earlier` a quantization, it is the start."""
    base, authored = at.state.candidate, at.state.stats.model
    model = at.assignment.model(authored).cached(at_opset, QDQ_OPSET)
    held = at.assignment.typing(authored).pinned | at.assignment.forced_low
    given = carried_over(at, earlier, model)
    groups = _by_tensor(model, given, held) if given else place(model, _shapes(at, model), held, _growth(at))
    if not groups:
        yield note(Event.NOTHING_TO_QUANTIZE)
        return
    histograms = histograms_of(at, model, groups)
    known = given.scales if given else {}
    if zero := [name for name, each in histograms.items() if not each.peak and name not in known]:
        yield note(Event.NO_RANGE, tensors=zero)
        groups = [group for group in groups if activations_of(model, group).keys().isdisjoint(zero)]
        histograms = {name: each for name, each in histograms.items() if name not in zero}
    if not groups:
        return
    start = replace(base, quantization=calibrated(model, groups, histograms, known))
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
    start, lifts = measured_lifts(at, start, groups, histograms, tunes=not is_kept)
    lowered = Attempt(at.state.after([start]), at.oracles, trial)
    # The scales fit their own samples best. With none held out to test them, the margin is wider.
    margin = policy.MARGIN if at.judge.problem.held_out else policy.SPREAD_MARGIN
    between = handovers(model, groups, _shapes(at, model))
    result = lowered.state.after(along_curve(lowered, in_runs(lifts, between), margin))
    if between and not result.assignment.quantization:
        # Conversions cost less on some GPUs, so a plan with many of them is left to the engine's timing.
        result = lowered.state.after(along_curve(lowered, ranked(lifts), margin))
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
        sizes = (problem.samples[index][name].size for index in own_samples(at))
        ratios += [math.prod(shapes.opt) / max([1, *sizes])] if shapes.min != shapes.max else []
    return max(ratios)


def _by_tensor(model: Model, given: Quantization, held: frozenset[str]) -> list[Inputs]:
    groups: dict[str, Inputs] = {}
    for node in model.in_order(given.inputs.keys() & model.nodes.keys() - held):
        if slots := tuple(slot for slot in given.inputs[node.id] if slot in node.low_inputs):
            tensors = (node.inputs[slot] for slot in slots if weight_of(model, node.inputs[slot]) is None)
            groups.setdefault(next(tensors, node.id), {})[node.id] = slots
    return list(groups.values())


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
    found = histograms_of(at, model, groups)
    return replace(base, quantization=calibrated(model, groups, found, {})), found


def _without_idle_smoothing(candidate: Candidate, base: Candidate) -> Candidate:
    """A group that was lifted has no use for the Mul."""
    cures = []
    for cure in candidate.cures:
        if isinstance(cure, SmoothChannels) and cure not in base.rewrites:
            kept = tuple(each for each in cure.exponents if each[0][0] not in candidate.lifted)
            cure = replace(cure, exponents=kept)
        cures += [] if isinstance(cure, SmoothChannels) and not cure.exponents else [cure]
    return replace(candidate, cures=tuple(cures))
