"""Timing the engines, and trying cheaper plans when the pins cost real latency."""

import contextlib
import statistics
from dataclasses import replace

from precbisect.errors import BuildError
from precbisect.graph.formats import LARGEST
from precbisect.notes import Event, note
from precbisect.search import policy
from precbisect.search.costs import by_cost, costly_nodes, pin_costs
from precbisect.search.state import State
from precbisect.trace.findings import Fault, Link
from precbisect.trace.ranges import find_hazards
from precbisect.trials.budget import Spent
from precbisect.trials.mix import Mix
from precbisect.trials.oracle import Oracle


def compare_engines(state: State, engine: Oracle, keeps_headroom: bool) -> State:
    """Time the mixed, FP16 and FP32 engines. A faster candidate that passes replaces the state's."""
    mixes = {"MIXED": state.mix, "FP16": state.candidate.plain_fp16, "FP32": state.fp32}
    engine.prefetch(list(mixes.values())[: 1 + engine.runner.pool.jobs], whole=True)
    built = []
    # All are built before any is timed, so that no build is cancelled or runs beside a timing.
    for name, mix in mixes.items():
        try:
            built += [] if engine.trial(mix, name, whole=True).failure else [mix]
        except Spent as spent:
            state = state.noting(note(Event.NOT_COMPARED, engine=name, limit=spent.limit))
    latencies: dict[Mix, float | None] = {}
    try:
        # In turns, so that a GPU that warms up or throttles is the same for all.
        turns = [
            {mix: engine.latency(mix) for mix in dict.fromkeys(built)} for _ in range(policy.TIMING_TURNS)
        ]
        latencies = {
            mix: turns[0][mix] and statistics.median(turn[mix] or 0 for turn in turns) for mix in built
        }
    except BuildError as error:
        state = state.noting(note(Event.NOT_TIMED, error=str(error)))
    mixed, plain = latencies.get(state.mix), latencies.get(state.candidate.plain_fp16)
    if mixed and plain and engine.verdict(state.mix).met:
        state, faster = _speed_up(state, engine, mixed, plain, keeps_headroom)
        latencies[state.mix] = faster
    return replace(state, latencies=latencies)


def _speed_up(
    state: State, engine: Oracle, latency: float, plain: float, keeps_headroom: bool
) -> tuple[State, float]:
    """The fastest passing candidate that dropping pins gives. It stops once the pins cost little."""
    good_enough = max(plain * policy.TOLERATED_SLOWDOWN, plain + policy.JITTER_MS)
    best, fastest, tried = state.candidate, latency, {state.mix}
    with contextlib.suppress(Spent, BuildError):
        for pins in _droppable(state, engine.verdict(best.plain_fp16).met, keeps_headroom):
            if fastest <= good_enough or len(tried) > policy.MOST_SPEED_BUILDS:
                break
            if (lighter := best.without(pins)).mix in tried:
                continue
            tried.add(lighter.mix)
            if engine.trial(lighter.mix, "speed").ratio > max(policy.MARGIN, engine.verdict(best.mix).ratio):
                continue
            if (timed := engine.latency(lighter.mix)) and timed < policy.REAL_GAIN * fastest:
                best, fastest = lighter, timed
    if dropped := len(state.mix.pins - best.mix.pins):
        state = state.noting(note(Event.PINS_DROPPED, count=dropped, before=latency, after=fastest))
    return replace(state, candidate=best), fastest


def _droppable(state: State, fp16_passes: bool, keeps_headroom: bool) -> list[frozenset[str]]:
    """Headroom goes first, in steps, so that the values nearest the limit keep theirs the longest.

    The steps cut across repeated blocks: FP32 along a residual stream is only cheap once all of it is gone.
    """
    survey, model = state.survey, state.survey.model
    pins = frozenset(
        name for name in state.mix.pins if state.candidate.findings[name].fault is not Fault.GIVEN
    )
    range_pins, costly = pins & find_hazards(survey).nodes, costly_nodes(model)
    peaks = {name: survey.peak_at(model.nodes[name]) for name in range_pins}
    headroom = frozenset(name for name, peak in peaks.items() if peak <= LARGEST)
    roomy = frozenset(name for name in headroom if peaks[name] <= LARGEST / policy.REDUCED_HEADROOM)
    if keeps_headroom:
        # A rescale has had its chance to make these cheap, so what is left is worth its time.
        guards = {name for name in pins if state.candidate.findings[name].link is not Link.SOURCE}
        return by_cost(model, pins - range_pins - guards, pin_costs(survey))
    if not fp16_passes:
        # A fused kernel may hide an overflow in its accumulator. Elsewhere the trace is to be believed.
        pins -= range_pins - headroom - costly
    return [headroom & costly, roomy, headroom, *by_cost(model, pins, pin_costs(survey))]
