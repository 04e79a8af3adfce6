"""The stages of the main job that need a run's oracles: the trace, the held-out test, and the last record."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from precbisect.cures.candidate import Candidate
from precbisect.errors import ModelError
from precbisect.notes import Event, Limit, Note, note
from precbisect.plan import Environment
from precbisect.problem import Problem
from precbisect.results import HeldOut, TrialRecord
from precbisect.search.asking import Oracles
from precbisect.search.loop import choose_cures, prove
from precbisect.search.speed import Latencies, compare_engines
from precbisect.search.state import State
from precbisect.targets import Verdict
from precbisect.trace.survey import ErrorTable, Survey, accumulated_errors, take_survey
from precbisect.trials.oracle import Oracle
from precbisect.trials.run import Run


@dataclass(frozen=True)
class Wishes:
    """Whether the engines are timed, and whether the graph may be rewritten."""

    latency: bool
    rewrites: bool


@dataclass(frozen=True)
class Measured:
    """What one oracle knows of the "mixed", "fp16" and "fp32" variants, and of the "authored" one."""

    environment: Environment
    verdicts: Mapping[str, Verdict]


@dataclass(frozen=True, eq=False)
class Outcome:
    """All that a search has measured, for the explanation to read."""

    problem: Problem
    state: State
    engine: Measured
    # None where the emulator gave the verdict, or cannot run the model.
    strict: Measured | None
    # The very engine that was measured.
    engine_file: Path | None
    latencies: Mapping[str, float | None]
    # Each node's error under the plan, if that differs from plain FP16.
    errors: ErrorTable | None
    held_out: HeldOut | None
    trials: tuple[TrialRecord, ...]
    builds: int
    seconds: float
    stopped_by: Limit | None
    notes: tuple[Note, ...]


def compare(run: Run, start: Candidate) -> State:
    """Plain FP16 beside FP32, on the samples that the search may see."""
    return _trace(run, State(Survey(run.interpreter), start), run.emulator.active)


def _trace(run: Run, state: State, indices: Sequence[int]) -> State:
    emulator, plain = run.emulator, state.candidate.plain_fp16
    # This also puts the worst samples first.
    emulator.trial(plain, "plain FP16", whole=True, always=True)
    samples = [run.problem.feed(index) for index in emulator.active if index in indices]
    try:
        survey = take_survey(state.survey, samples, plain.typing(run.problem.model), run.budget.progress)
    except ModelError as error:
        if not run.problem.recordings:
            raise
        return state.noting(note(Event.NO_TRACE, error=str(error)))
    return replace(state, survey=survey)


def think(run: Run, state: State, wishes: Wishes) -> State:
    """Choose cures where trials are cheap."""
    with run.budget.reserving(1 + (len(run.emulator.active) < len(run.problem.samples))):
        return choose_cures(state, Oracles(run.emulator, run.emulator, rewrites=wishes.rewrites))


def confirm(run: Run, state: State, wishes: Wishes) -> State:
    """Measure the candidate where the verdict is given. A miss there brings new findings and cures."""
    if run.engine is run.emulator:
        run.engine.insist(state.mix, "proof")
        return state
    state = replace(state, candidate=state.candidate.for_runtime(run.engine.missing_ops))
    if wishes.latency and run.engine.runner.pool.jobs > 1:
        # A spare builder can start on the comparison.
        run.engine.prefetch([state.mix, state.candidate.plain_fp16], whole=True)
    return prove(state, Oracles(run.engine, run.emulator, wishes.latency, wishes.rewrites))


def test_on_held_out(run: Run, state: State, wishes: Wishes) -> tuple[State, HeldOut | None]:
    """Afterwards every sample counts. If these miss, the search goes on from the cures that it has."""
    if not run.problem.held_out:
        return state, None
    verdict = run.engine.check_held_out(state.mix)
    run.engine.admit_held_out()
    run.emulator.admit_held_out()
    if verdict.met:
        run.emulator.trial(state.candidate.plain_fp16, "plain FP16", whole=True, always=True)
    else:
        traced = _trace(run, state, run.problem.held_out)
        can_build = not (run.engine.runner.builds and run.budget.limit_reached(builds=True))
        # With no build left for new pins, the earlier engine stands.
        state = confirm(run, think(run, traced, wishes) if can_build else traced, wishes)
    return state, HeldOut(len(run.problem.held_out), verdict.error, joined=not verdict.met)


def time_engines(run: Run, state: State, wishes: Wishes) -> tuple[State, Latencies]:
    is_timed = wishes.latency and run.engine.runner.builds
    return compare_engines(state, run.engine, keeps_headroom=wishes.rewrites) if is_timed else (state, {})


def conclude(run: Run, state: State, latencies: Latencies, held_out: HeldOut | None) -> Outcome:
    engine, survey, mix, budget = run.engine, state.survey, state.mix, run.budget
    mixes = {"fp32": state.fp32, "fp16": state.candidate.plain_fp16, "mixed": mix}
    mixes["authored"] = state.candidate.authored

    def measured(oracle: Oracle) -> Measured:
        return Measured(
            oracle.environment, {name: v for name, m in mixes.items() if (v := oracle.measured(m))}
        )

    budget.progress("Explaining the result")
    file = engine.engine(mix)
    engine.runner.cache.keep_engines(mixes.values())
    if run.emulator is not engine:
        # The mixed ONNX is typed strictly, which an engine built from layer constraints is not.
        run.emulator.insist(mix, "mixed ONNX")
    # Its culprits are offered as a whole answer for the model as authored.
    run.emulator.insist(state.candidate.authored, "pins alone")
    differs = survey.peak and mix != mixes["fp16"]
    return Outcome(
        problem=run.problem,
        state=state,
        engine=measured(engine),
        strict=None if run.emulator is engine else measured(run.emulator),
        engine_file=file,
        latencies={name: latencies.get(each) for name, each in mixes.items()},
        errors=accumulated_errors(survey, mix.model(survey.model), mix.typing(survey.model))
        if differs
        else None,
        held_out=held_out,
        trials=tuple(budget.records),
        builds=budget.builds,
        seconds=budget.seconds,
        stopped_by=budget.stopped_by,
        notes=(*state.notes, *run.notes),
    )
