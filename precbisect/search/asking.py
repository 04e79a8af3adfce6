"""Putting the bisection's questions to an oracle."""

from collections.abc import Callable
from dataclasses import dataclass, replace

from precbisect.diagnose.measures import FP32_NOISE, severity
from precbisect.precision.assignment import Assignment
from precbisect.search import core, policy
from precbisect.search.core import Answer, Ask
from precbisect.targets import Verdict
from precbisect.trials.oracle import Oracle, Trial

Names = frozenset[str]


def stayed_in_fp32(real: Verdict, strict: Verdict) -> bool:
    """An engine this close to the reference, where the emulator is far from it, did not compute in FP16."""
    return real.error < min(policy.FP32_LIKE * severity(strict.error), FP32_NOISE)


@dataclass(frozen=True)
class Oracles:
    """The oracle that a search asks, and the emulator that shows what strict typing would give."""

    asked: Oracle
    strict: Oracle
    # Whether builds may be spent on a plan that has passed, to make it cheaper.
    economizes: bool = False
    # Whether the graph may be changed.
    rewrites: bool = True

    def passed_in_fp32(self, trial: Trial) -> bool:
        """A weakly typed builder may answer a pin or a mark with an FP32 engine. That shows nothing."""
        real, is_fp32 = trial.verdict, trial.assignment.pins >= self.asked.problem.model.pinnable
        if self.asked is self.strict or is_fp32 or not (real and real.met and real.error < FP32_NOISE):
            return False
        strict = self.strict.trial(
            replace(trial.assignment, exposed=()), "strict typing", always=True
        ).verdict
        return strict is not None and stayed_in_fp32(real, strict)

    def is_gross(self, trial: Trial) -> bool:
        """Whether an engine errs far more than rounding and FP16 sums could make it."""
        strict = trial.verdict and self.strict.trial(trial.assignment, "strict typing", always=True).verdict
        if not (trial.verdict and strict):
            return False
        return severity(trial.verdict.error) > max(
            policy.GROSS_FACTOR * severity(strict.error), policy.GROSS_ERROR
        )

    def answer(self, trial: Trial, goal: float = 1.0) -> Answer:
        if trial.failure or self.passed_in_fp32(trial):
            return Answer.UNRESOLVED
        return Answer.of(trial.met and trial.ratio <= goal and not self._is_lucky(trial))

    def _is_lucky(self, trial: Trial) -> bool:
        """A count of right answers can come out right while the outputs are still garbage."""
        verdict = trial.verdict
        is_garbage = verdict is not None and bool(verdict.unchecked or verdict.error > policy.GROSS_ERROR)
        return is_garbage and self.asked.problem.target.is_coarse

    def run(
        self,
        search: Callable[[Ask[str]], Names | None],
        assignment: Callable[[Names], Assignment],
        purpose: str,
        goal: float = 1.0,
    ) -> Names | None:
        """Run a search over sets of names, with spare workers running ahead. The empty set has failed."""
        answers, oracle = {Names(): Answer.FAIL}, self.asked
        # A failed build may be an accident, so it is tried again, until one has failed twice.
        retries = oracle.runner.builds

        def ask(names: Names) -> Answer:
            nonlocal retries
            if names not in answers:
                if (jobs := oracle.runner.pool.jobs) > 1:
                    oracle.prefetch(map(assignment, core.upcoming(search, answers, jobs)))
                trial = oracle.trial(assignment(names), purpose)
                if trial.failure and retries:
                    trial = oracle.trial(assignment(names), purpose)
                    retries = not trial.failure
                answers[names] = self.answer(trial, goal)
            return answers[names]

        return search(ask)
