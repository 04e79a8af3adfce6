"""The stages of the main job. Each takes a state and returns another, and the last makes the record."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial

from precbisect.common.notes import Event, note
from precbisect.cures.candidate import Candidate
from precbisect.diagnose.stats import TensorStats, accumulated_errors, collect_stats
from precbisect.errors import ModelError
from precbisect.precision.assignment import Assignment
from precbisect.results.records import HeldOut
from precbisect.search.int8_stages import keep_the_faster, lift_for_held_out, lower_to_int8
from precbisect.search.known_faults import pin_whole_kernels
from precbisect.search.loop import add_if_harmless, choose_cures, passing, prove
from precbisect.search.margin import pin_for_margin
from precbisect.search.oracles import Oracles
from precbisect.search.outcome import Measured, Outcome
from precbisect.search.overlap import begin_builds, begin_likely_build, has_long_checks
from precbisect.search.speed import compare_engines
from precbisect.search.state import State
from precbisect.search.sums import pin_sums_as_precaution
from precbisect.trials import sanity_checks
from precbisect.trials.oracle import Oracle
from precbisect.trials.run import Run


@dataclass(frozen=True)
class SearchOptions:
    """Whether the engines are timed, whether the graph may be rewritten, and whether INT8 is tried."""

    latency: bool
    rewrites: bool
    int8: bool


def trace_plain_fp16(run: Run, start: Candidate) -> State:
    """Plain FP16 beside FP32, on the samples that the search may see."""
    # Headroom is for every input, so the held-out samples give their ranges, and nothing else.
    state = _trace(
        run,
        State(TensorStats(run.interpreter), start.without_int8),
        run.emulator.active,
        run.problem.held_out,
    )
    draws = tuple(sanity_checks.check_random_ops(state.stats, run.emulator))
    run.announce(draws)
    return replace(state.after(draws), unproved=draws[0] if draws and run.is_on_gpu else None)


def search_on_emulator(run: Run, state: State, options: SearchOptions) -> State:
    """Choose cures where trials are cheap."""
    emulator, start = run.emulator, state
    proofs = 1 + any(index not in emulator.active for index in run.problem.held_out)
    oracles = Oracles(emulator, emulator, rewrites=options.rewrites)
    oracles = replace(oracles, on_likely=partial(_build_ahead, run, oracles, options))

    with run.budget.reserving(proofs, will_build=lambda: _judge(run, state).runner.builds):
        state = choose_cures(state, oracles)
        while emulator.has_passed(state.assignment):
            oracles.on_likely(state, state.candidate)
            if not (missed := emulator.edge_misses(state.assignment)):
                break
            emulator.admit(missed)
            state = choose_cures(_trace(run, state, missed), oracles)
        is_kept = start.candidate.is_from_plan and state.assignment == start.assignment
        if emulator.has_passed(state.assignment) and state.stats.peak and not is_kept:
            steps = pin_for_margin, pin_sums_as_precaution, pin_whole_kernels
            state = add_if_harmless(steps, state, oracles)
    chaotic = [each for each in state.obstacles if each.event is Event.FP32_IS_CHAOTIC]
    # No engine could be judged by such a reference.
    return replace(state, unproved=chaotic[0]) if chaotic and run.is_on_gpu else state


def _build_ahead(run: Run, oracles: Oracles, options: SearchOptions, state: State, likely: Candidate) -> None:
    if has_long_checks(state, run.problem) and _judge(run, state) is not run.emulator:
        begin_likely_build(run.engine, passing(state, oracles), likely, options.latency)


def prove_on_engine(run: Run, state: State, options: SearchOptions) -> State:
    """Measure the candidate where the verdict is given. A miss there brings new findings and cures."""
    if _judge(run, state) is run.emulator:
        run.emulator.require_result(state.assignment, "proof")
        return _with_plan_errors(run, state)
    engine = run.engine
    state = replace(state, candidate=state.candidate.for_runtime(engine.missing_ops))
    begin_builds(engine, state, state.assignment, options.latency, is_final=True)
    # The emulator has work of its own meanwhile.
    state = _with_plan_errors(run, state)
    if has_long_checks(state, run.problem):
        _emulate_other_answers(run, state)
    return _with_plan_errors(
        run, prove(state, Oracles(engine, run.emulator, options.latency, options.rewrites))
    )


def try_int8(run: Run, state: State, given: Candidate, options: SearchOptions) -> State:
    """Lower the proved FP16 plan as far as the target allows, and prove that too."""
    if not options.int8:
        return state
    oracles = Oracles(_judge(run, state), run.emulator, rewrites=options.rewrites)
    return _with_plan_errors(run, lower_to_int8(state, given, oracles))


def check_held_out(run: Run, state: State, options: SearchOptions) -> State:
    """Afterwards every sample counts. If these miss, the search goes on from the cures that it has."""
    if not run.problem.held_out:
        return state
    judge = _judge(run, state)
    verdict = judge.check_held_out(state.assignment)
    judge.admit(run.problem.held_out)
    run.emulator.admit(run.problem.held_out)
    holds = verdict.met
    if state.assignment.quantization:
        state = _with_plan_errors(run, lift_for_held_out(state, Oracles(judge, run.emulator), holds))
        holds = judge.trial(state.assignment, "proof", whole=True, always=True).met
    if holds or state.obstacles:
        run.emulator.trial(state.candidate.plain_fp16, "plain FP16", whole=True, always=True)
        if holds and judge is run.emulator and not options.int8:
            state = _with_wider_margin(run, state, options)
    else:
        traced = _trace(run, state, run.problem.held_out)
        can_build = not (judge.runner.builds and run.budget.limit_reached(builds=True))
        # With no build left for new pins, the earlier engine stands.
        state = prove_on_engine(
            run, search_on_emulator(run, traced, options) if can_build else traced, options
        )
    return replace(state, held_out=HeldOut(len(run.problem.held_out), verdict.error, joined=not verdict.met))


def _with_wider_margin(run: Run, state: State, options: SearchOptions) -> State:
    """Where it costs no build, the held-out samples too may call for one."""
    emulator = run.emulator
    if state.candidate.is_from_plan or not state.stats.peak:
        return state
    if not emulator.require_result(state.assignment, "proof").met or emulator.edge_misses(state.assignment):
        return state
    wider = add_if_harmless((pin_for_margin, pin_whole_kernels), state, Oracles(emulator, emulator))
    return prove_on_engine(run, wider, options)


def will_time(run: Run, state: State, options: SearchOptions) -> bool:
    return (options.latency or options.int8) and _judge(run, state).runner.builds


def time_engines(run: Run, state: State, options: SearchOptions) -> State:
    if will_time(run, state, options):
        state = keep_the_faster(state, run.engine) if options.int8 else state
        state = _with_plan_errors(run, compare_engines(state, run.engine) if options.latency else state)
        if state.held_out and not state.held_out.joined:
            error = run.engine.check_held_out(state.assignment).error
            state = replace(state, held_out=replace(state.held_out, error=error))
    _judge(run, state).runner.cache.keep_engines(
        [*_variants(state).values(), *(each.assignment for each in state.engines)]
    )
    return state


def conclude(run: Run, state: State) -> Outcome:
    judge, budget, assignments = _judge(run, state), run.budget, _variants(state)

    def measured(oracle: Oracle) -> Measured:
        return Measured(
            oracle.environment, {name: v for name, m in assignments.items() if (v := oracle.measured(m))}
        )

    file = judge.engine(state.assignment)
    _emulate_other_answers(run, state)
    is_whole = set(judge.active).issuperset(run.problem.held_out)
    return Outcome(
        problem=run.problem if is_whole else replace(run.problem, sample_set=None),
        state=state,
        engine=measured(judge),
        strict=None if run.emulator is judge else measured(run.emulator),
        engine_file=file,
        measurements=judge.runner.cache.measurements(state.assignment),
        latencies={name: state.latencies.get(each) for name, each in assignments.items()},
        trials=tuple(budget.records),
        builds=budget.builds,
        seconds=budget.seconds,
        stopped_by=budget.stopped_by,
        notes=(
            *state.notes,
            *run.notes,
            *sanity_checks.about_samples(run.problem),
            *sanity_checks.about_coverage(
                state.stats, state.candidate.findings, state.candidate.plain_fp16, run.emulator
            ),
        ),
    )


def _emulate_other_answers(run: Run, state: State) -> None:
    # The mixed ONNX is typed strictly, which an engine built from layer constraints is not.
    if run.emulator.require_result(state.assignment, "mixed ONNX").met:
        run.emulator.edge_misses(state.assignment)
    # The culprits are offered as a whole answer for the model as authored.
    authored, is_final = state.candidate.authored, state.traced_assignment == state.assignment
    # A precaution's fallback pins are for the edge samples, and are not among these.
    has_fallback = any(each.fallback for each in state.candidate.rewrites)
    if is_final and run.emulator.require_result(authored, "pins alone").met and not has_fallback:
        run.emulator.edge_misses(authored)


def _judge(run: Run, state: State) -> Oracle:
    return run.emulator if state.unproved else run.engine


def _variants(state: State) -> dict[str, Assignment]:
    candidate = state.candidate
    return {
        "fp32": state.fp32,
        "fp16": candidate.plain_fp16,
        "mixed": state.assignment,
        "authored": candidate.authored,
    }


def _trace(run: Run, state: State, indices: Sequence[int], for_ranges: Sequence[int] = ()) -> State:
    emulator, plain = run.emulator, state.candidate.plain_fp16
    emulator.trial(plain, "plain FP16", whole=True, always=True)
    emulator.put_worst_first(plain)
    samples = [
        feed
        for index in emulator.active
        if index in indices
        for feed in run.problem.feeds_to_trace(index, run.interpreter, state.assignment)
    ]
    samples += map(run.problem.feed, for_ranges)
    try:
        stats = collect_stats(state.stats, samples, plain.typing(run.problem.model), run.budget.progress)
    except ModelError as error:
        if not run.problem.recordings:
            raise
        return state.after([note(Event.NO_TRACE, error=str(error))])
    return replace(state, stats=stats)


def _with_plan_errors(run: Run, state: State) -> State:
    """With what only the explanation needs: each node's error under the plan."""
    stats, assignment = state.stats, state.assignment
    if state.traced_assignment == assignment or not stats.peak:
        return replace(state, traced_assignment=assignment)
    run.budget.progress("Tracing the plan")
    is_plain = assignment == state.candidate.plain_fp16
    errors = (
        None
        if is_plain
        else accumulated_errors(stats, assignment.model(stats.model), assignment.typing(stats.model))
    )
    return replace(state, traced_assignment=assignment, errors=errors)
