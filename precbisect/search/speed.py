"""Timing the engines, and trying cheaper plans when the cures cost real latency."""

import contextlib
import statistics
from collections.abc import Iterable
from dataclasses import replace

from precbisect.common.notes import Event, note
from precbisect.diagnose.costs import groups_by_cost, pin_costs
from precbisect.diagnose.findings import Fault, Link
from precbisect.diagnose.ranges import find_hazards
from precbisect.errors import BuildError
from precbisect.precision.assignment import Assignment
from precbisect.search import policy
from precbisect.search.state import State
from precbisect.trials.oracle import Oracle


def compare_engines(state: State, engine: Oracle) -> State:
    """Time the mixed, FP16 and FP32 engines. A faster candidate that passes replaces the state's."""
    plain = state.candidate.plain_fp16
    assignments = {"MIXED": state.assignment, "FP16": plain, "FP32": state.fp32}
    engine.prefetch(list(assignments.values())[: 1 + engine.runner.pool.jobs], whole=True)
    built = []
    # All are built before any is timed, so that no build is cancelled or runs beside a timing.
    for name, assignment in assignments.items():
        trial = engine.trial(assignment, name, whole=True)
        built += [assignment] if trial.verdict else []
        if trial.limit:
            state = state.after([note(Event.NOT_COMPARED, engine=name, limit=trial.limit)])
    try:
        state = replace(state, latencies={**state.latencies, **time_interleaved(engine, built)})
    except BuildError as error:
        return state.after([note(Event.NOT_TIMED, error=str(error))])
    if not ({state.assignment, plain} <= state.latencies.keys() and engine.verdict(state.assignment).met):
        return state
    return state if state.assignment.quantization else _drop_pins(state, engine)


def is_slower(latency: float, plain: float, factor: float) -> bool:
    """By more than this factor, and by more than launch jitter."""
    return latency > max(factor * plain, plain + policy.JITTER_MS)


def time_interleaved(engine: Oracle, assignments: Iterable[Assignment]) -> dict[Assignment, float]:
    """So that a GPU that warms up or throttles is the same for all. A backend may give no timings."""
    timings: dict[Assignment, list[float]] = {assignment: [] for assignment in assignments}
    for _ in range(policy.TIMING_TURNS):
        for assignment, turns in timings.items():
            turns += filter(None, [engine.latency(assignment)])
    return {assignment: statistics.median(turns) for assignment, turns in timings.items() if turns}


def _holds(engine: Oracle, assignment: Assignment, rival: Assignment) -> bool:
    return engine.trial(assignment, "speed").ratio <= max(policy.MARGIN, engine.verdict(rival).ratio)


def _drop_pins(state: State, engine: Oracle) -> State:
    """The fastest passing candidate that dropping pins gives. It stops once the pins cost little."""
    latency, plain = state.latencies[state.assignment], state.latencies[state.candidate.plain_fp16]
    best, fastest, tried = state.candidate, latency, {state.assignment}
    with contextlib.suppress(BuildError):
        for pins in _droppable(state):
            if (
                not is_slower(fastest, plain, policy.TOLERATED_SLOWDOWN)
                or len(tried) > policy.MOST_SPEED_BUILDS
            ):
                break
            if (lighter := best.without(pins)).assignment in tried:
                continue
            tried.add(lighter.assignment)
            if not _holds(engine, lighter.assignment, best.assignment):
                continue
            if (timed := engine.latency(lighter.assignment)) and timed < policy.FASTER_BELOW * fastest:
                best, fastest = lighter, timed
    if dropped := len(state.assignment.pins - best.assignment.pins):
        state = state.after([note(Event.PINS_DROPPED, count=dropped, before=latency, after=fastest)])
    return replace(state, candidate=best, latencies={**state.latencies, best.assignment: fastest})


def _droppable(state: State) -> list[frozenset[str]]:
    """Headroom, precautions and margins are for inputs that no trial has, so none shows them needless."""
    findings = {name: state.candidate.findings[name] for name in state.assignment.pins}
    pins = {
        n for n, f in findings.items() if f.link is Link.SOURCE and f.fault not in (Fault.GIVEN, Fault.SPREAD)
    }
    # These were taken in the belief that they cost little, or that a kernel would sum in FP16.
    pins |= {
        n for n, f in findings.items() if f.fault in (Fault.SPLIT_NORM, Fault.MARGIN, Fault.ACCUMULATION)
    }
    return groups_by_cost(state.stats.model, pins - find_hazards(state.stats).nodes, pin_costs(state.stats))
