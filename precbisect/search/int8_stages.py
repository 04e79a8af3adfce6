"""The stages that follow a proved FP16 plan when INT8 is asked for. Each can fall back on that plan."""

from dataclasses import replace

from precbisect.common.notes import Event, Note, note
from precbisect.cures.candidate import Candidate
from precbisect.errors import BuildError
from precbisect.graph.editing import RewriteNotApplicable
from precbisect.search import policy
from precbisect.search.attempt import Attempt
from precbisect.search.int8 import quantize
from precbisect.search.loop import FOR_INT8, search
from precbisect.search.oracles import Oracles
from precbisect.search.speed import time_interleaved
from precbisect.search.spread import take_next_curve_points
from precbisect.search.state import State, Tradeoff
from precbisect.trials.oracle import Oracle, Trial


def lower_to_int8(fp16: State, given: Candidate, oracles: Oracles) -> State:
    """`given` may have a quantization to start from, which is the user's."""
    judge, emulator = oracles.judge, oracles.emulator
    if fp16.unproved or not judge.has_passed(fp16.assignment):
        return fp16.after([note(Event.INT8_NOT_TRIED)])
    if not fp16.stats.peak or emulator.runner.builds:
        return fp16.after([note(Event.NOTHING_TO_QUANTIZE)])
    on_emulator = Oracles(emulator, emulator, rewrites=oracles.rewrites)
    for_fp16 = given.without_int8.cures
    start = fp16.after(cure for cure in given.cures if cure not in for_fp16)
    try:
        state = start.after(quantize(Attempt(start, on_emulator, Trial(start.assignment, None)), given))
    except RewriteNotApplicable as error:
        return fp16.after([note(Event.REWRITE_NOT_APPLICABLE, kind="INT8", error=str(error))])
    while state.assignment.quantization and (
        missed := set(emulator.edge_misses(state.assignment)) - set(emulator.active)
    ):
        emulator.admit(sorted(missed))
        state = _lift_until_met(state, on_emulator)
    return _lift_until_met(state, oracles)


def lift_for_held_out(state: State, oracles: Oracles, held: bool) -> State:
    """Once those samples count too. If they missed by themselves, a narrow pass of all together is luck."""
    pooled = oracles.judge.trial(state.assignment, "INT8 proof", whole=True)
    if not held and pooled.verdict and not pooled.verdict.has_margin(policy.MARGIN):
        state = state.after(take_next_curve_points(Attempt(state, oracles, pooled), policy.MARGIN))
    return _lift_until_met(state, oracles)


def _lift_until_met(state: State, oracles: Oracles) -> State:
    """On all the samples that now count. With no INT8 left, or at a limit, the result is the FP16 plan."""
    judge = oracles.judge
    if state.assignment.quantization:
        first = judge.trial(state.assignment, "INT8 proof", whole=True)
        # The emulator is the Q/DQ model itself, so it cannot differ from it.
        steps = FOR_INT8 if judge is not oracles.emulator else FOR_INT8[:1]
        state = state if first.limit else search(steps, Attempt(state, oracles, first))
    if state.assignment.quantization and judge.has_passed(state.assignment):
        return state
    was_tried = judge.budget.stopped_by or any(point.assignment.quantization for point in state.curve)
    reasons = (Event.NOTHING_TO_QUANTIZE, Event.INT8_MISSES, *[Event.NO_RANGE] * (not was_tried))
    is_explained = any(each.event in reasons for each in state.notes)
    return _in_fp16(state, *[note(Event.INT8_MISSES, limit=judge.budget.stopped_by)] * (not is_explained))


def keep_the_faster(state: State, engine: Oracle) -> State:
    """Time every INT8 engine that is at hand beside the FP16 plan's. INT8 stays only if it is faster."""
    fp16 = state.candidate.without_int8.assignment
    built = [each for each in engine.judged() if each.quantization and not engine.runner.needs_build(each)]
    if not built or not engine.trial(fp16, "FP16 plan", whole=True).met:
        return state
    verdicts = {each: engine.require_result(each, "INT8 proof") for each in (*built, fp16)}
    state = replace(state, engines=tuple(Tradeoff(each, (), verdict) for each, verdict in verdicts.items()))
    try:
        state = replace(state, latencies=(times := time_interleaved(engine, verdicts)))
    except BuildError as error:
        return state.after([note(Event.NOT_TIMED, error=str(error))])
    if (
        state.assignment.quantization
        and times
        and times[state.assignment] > policy.FASTER_BELOW * times[fp16]
    ):
        return _in_fp16(state, note(Event.INT8_NOT_FASTER, int8=times[state.assignment], fp16=times[fp16]))
    return state


def _in_fp16(state: State, *reasons: Note) -> State:
    return state.after([state.candidate.without_int8, *reasons])
