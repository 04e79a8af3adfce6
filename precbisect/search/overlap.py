"""Beginning builds before they are asked for, so that they run beside the emulator and beside each other."""

from dataclasses import replace

from precbisect.cures.candidate import Candidate
from precbisect.precision.assignment import Assignment
from precbisect.search import policy
from precbisect.search.attempt import Attempt
from precbisect.search.known_faults import precautions, rest_of_kernels
from precbisect.search.state import State
from precbisect.search.sums import may_pin_sums, pin_sums_as_precaution
from precbisect.trials.oracle import Oracle
from precbisect.trials.problem import Problem


def has_long_checks(state: State, problem: Problem) -> bool:
    """Whether the emulator's last checks take long enough to start the build beside them."""
    calls = max((len(edge.calls.feeds) for edge in problem.edges.values() if edge.calls), default=1)
    multiply_adds = sum(each.multiply_adds for each in state.stats.work.values())
    return calls * multiply_adds >= policy.OVERLAP_MULTIPLY_ADDS


def begin_likely_build(engine: Oracle, passed: Attempt, likely: Candidate, compares: bool) -> None:
    """With the pins that the emulator has yet to check, since without them it would be built in vain."""
    # Asked now, while a builder is idle.
    state, missing_ops = passed.state, engine.missing_ops
    if not likely.is_from_plan:
        likely = likely.adding(precautions(replace(passed, state=state.after([likely])))[1])
        if compares and engine.runner.pool.jobs > 1 and engine.budget.may_guess and may_pin_sums(passed):
            # Emulating the sums takes seconds, in which no builder would have work.
            engine.prefetch([state.candidate.plain_fp16], whole=True)
        likely = likely.adding(pin_sums_as_precaution(passed))
    likely = likely.adding(rest_of_kernels(state.stats.model, likely))
    begin_builds(engine, state, likely.for_runtime(missing_ops).assignment, compares, is_final=False)


def begin_builds(engine: Oracle, state: State, plan: Assignment, compares: bool, is_final: bool) -> None:
    """The plan's, and on spare builders those of the engines that it is timed against."""
    others = [each for each in (state.candidate.plain_fp16, state.fp32) if each != plan]
    engine.give_up_guesses(keep=[plan, *others])
    # Plain FP16 is timed even if it is not the answer, so its engine is kept even if it misses.
    engine.prefetch([plan], whole=is_final or (compares and plan == state.candidate.plain_fp16))
    for each in others[: engine.runner.pool.jobs - 1]:
        if compares and engine.budget.may_guess:
            engine.prefetch([each], whole=True, keep=[plan])
