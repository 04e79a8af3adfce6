"""Verdicts on assignments. The emulator and an engine are the same kind of oracle, at different prices."""

import math
from collections.abc import Iterable, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

from precbisect.common.notes import Limit
from precbisect.common.spelling import counted
from precbisect.errors import BuildError
from precbisect.precision.assignment import Assignment
from precbisect.results.records import TrialRecord
from precbisect.targets import Verdict
from precbisect.trials import tasks
from precbisect.trials.budget import Budget, BudgetExceeded
from precbisect.trials.cache import Cache, WorkFolder
from precbisect.trials.pool import Pool, result_of
from precbisect.trials.problem import Problem
from precbisect.trials.runner import Runner


@dataclass(frozen=True)
class Trial:
    assignment: Assignment
    # None if the build failed or was not made, which says nothing about accuracy.
    verdict: Verdict | None
    failure: str = ""
    # What kept it from being made at all.
    limit: Limit | None = None

    @property
    def met(self) -> bool:
        return self.verdict is not None and self.verdict.met

    @property
    def ratio(self) -> float:
        return self.verdict.ratio if self.verdict else math.inf


class Oracle:
    """Its answers do not depend on what was prefetched or cached, so every run takes the same path."""

    def __init__(self, problem: Problem, pool: Pool, folder: WorkFolder, budget: Budget) -> None:
        self.problem, self.environment, self.budget = problem, pool.environment, budget
        self.runner = Runner(problem, pool, Cache(folder, problem, pool.environment), budget)
        self.edges = problem.edges_for(pool.environment)
        # The samples that count, worst first. Where each costs a run and no build, an edge sample counts only
        # once it has missed.
        indices = self.runner.every_sample if self.runner.builds else range(len(problem.given))
        self.active = [index for index in indices if index not in problem.held_out]
        self._folder, self._cache = folder, self.runner.cache
        self._judged: dict[Assignment, None] = {}
        # Those whose engines are kept even if they miss the target.
        self._wanted: set[Assignment] = set()
        self._on_edges: set[Assignment] = set()

    def on(self, problem: Problem) -> "Oracle":
        """The same backend and budget, for a cut of the model."""
        return Oracle(problem, self.runner.pool, self._folder, self.budget)

    def trial(
        self, assignment: Assignment, purpose: str, *, whole: bool = False, always: bool = False
    ) -> Trial:
        """`whole` measures every active sample and keeps the engine. `always` ignores the limits."""
        try:
            return self._trial(assignment, purpose, whole, always)
        except BudgetExceeded as error:
            return Trial(assignment, None, limit=error.limit)

    def put_worst_first(self, assignment: Assignment) -> None:
        """Order the samples by how this one fares, so that the next trials can stop at the first."""
        known, judged = (
            self._cache.measurements(assignment),
            self._deciding(assignment, assignment in self._wanted),
        )
        ratios = {index: self.verdict(assignment, [index]).ratio for index in judged if index in known}
        self.active = sorted(self.active, key=lambda index: -ratios.get(index, 0.0))

    def _trial(self, assignment: Assignment, purpose: str, whole: bool, always: bool) -> Trial:
        runner = self.runner
        if whole:
            self._wanted.add(assignment)
        cached = assignment not in runner.ahead and self._is_settled(assignment, whole)
        # Finishing the samples that an early stop skipped is no new trial.
        is_new = assignment not in self._judged or (runner.builds and not cached)
        if is_new and not always:
            is_unbuilt = assignment not in runner.ahead and runner.needs_build(assignment)
            # An engine that is wanted, and was begun in time or kept, is not thrown away for being late.
            is_paid_for = whole and runner.builds and not is_unbuilt
            self.budget.require(builds=is_unbuilt and not cached, takes_time=not is_paid_for)
        seconds, is_build = 0.0, runner.needs_build(assignment)
        try:
            if assignment in runner.ahead:
                seconds = runner.wait(runner.ahead.pop(assignment), purpose, is_build)
            if not self._is_settled(assignment, whole):
                if is_build:
                    self.budget.require_time()
                seconds += runner.wait(
                    self._start(assignment, self._deciding(assignment, whole), whole), purpose, is_build
                )
        except BuildError as error:
            trial = Trial(assignment, None, str(error))
        else:
            deciding = self._deciding(assignment, whole)
            trial = Trial(assignment, self.verdict(assignment, deciding))
            self._judged[assignment] = None
        if is_new or trial.failure:
            self._record(trial, purpose, seconds, cached)
        return trial

    def require_result(self, assignment: Assignment, purpose: str) -> Verdict:
        """Judge an assignment that the run cannot do without, on all active samples, whatever the limits."""
        trial = self._trial(assignment, purpose, whole=True, always=True)
        if trial.verdict is None:
            raise BuildError(f"The trial '{purpose}' could not be run. {trial.failure}")
        return trial.verdict

    def prefetch(
        self, assignments: Iterable[Assignment], *, whole: bool = False, keep: Iterable[Assignment] = ()
    ) -> None:
        """Start on assignments that will be asked about, or without `whole`, that may be.

        Earlier guesses that have not begun are withdrawn, except `keep`.
        """
        upcoming, runner = list(assignments), self.runner
        if whole:
            self._wanted.update(upcoming)
        runner.cancel(keep={*self._wanted, *upcoming, *keep})
        for assignment in upcoming:
            if assignment in runner.ahead or self._is_settled(assignment, whole):
                continue
            builds = runner.needs_build(assignment)
            if not self.budget.limit_reached(builds) and (whole or not builds or self.budget.may_guess):
                samples = self._deciding(assignment, whole)
                runner.ahead[assignment] = self._start(assignment, samples, whole)

    def give_up_guesses(self, keep: Sequence[Assignment]) -> None:
        """End any other build that was begun ahead, if the first of these would wait for it.

        It does not count.
        """
        running = {each for each, future in self.runner.ahead.items() if not future.done()}
        if running.difference(keep) and len({*running, keep[0]}) > self.runner.pool.jobs:
            lost = self.runner.abort()
            self.budget.builds -= lost

    def verdict(self, assignment: Assignment, samples: Sequence[int] | None = None) -> Verdict:
        """The verdict on those of the samples that have been measured."""
        known = self._cache.measurements(assignment)
        return self.problem.target.judge([known[i] for i in sorted(samples or self.active) if i in known])

    def measured(self, assignment: Assignment) -> Verdict | None:
        """The verdict on an assignment, if this run has judged it on every active sample."""
        if assignment not in self._judged or not self._is_settled(assignment, whole=True):
            return None
        return self.verdict(
            assignment, list({*self.active, *(self.edges if assignment in self._on_edges else ())})
        )

    def judged(self) -> list[Assignment]:
        return list(self._judged)

    def has_passed(self, assignment: Assignment) -> bool:
        return bool((verdict := self.measured(assignment)) and verdict.met)

    def passed(self) -> list[Trial]:
        """The assignments that this run has seen meet the target on every active sample."""
        return [
            Trial(assignment, seen)
            for assignment in self._judged
            if (seen := self.measured(assignment)) and seen.met
        ]

    def check(self, assignment: Assignment, samples: Sequence[int], purpose: str) -> Verdict:
        """Measure these samples, whether or not they count, and whatever the limits."""
        if not self._cache.measurements(assignment).keys() >= set(samples):
            seconds = result_of(self._start(assignment, samples, whole=True))
            self._record(Trial(assignment, self.verdict(assignment, samples)), purpose, seconds, cached=False)
        return self.verdict(assignment, samples)

    def check_held_out(self, assignment: Assignment) -> Verdict:
        return self.check(assignment, self.problem.held_out, "held-out samples")

    def edge_misses(self, assignment: Assignment) -> list[int]:
        """The edge samples on which it misses, the worst first. From now on they are in its verdict."""
        if not self._cache.measurements(assignment).keys() >= set(self.edges):
            self.budget.progress(f"Trying {counted(len(self.edges), 'edge sample')}")
            result_of(self._start(assignment, self.edges, whole=True))
        self._on_edges.add(assignment)
        ratios = {index: self.verdict(assignment, [index]).ratio for index in self.edges}
        return sorted((index for index in ratios if ratios[index] > 1), key=lambda index: -ratios[index])

    def admit(self, samples: Iterable[int]) -> None:
        self.active = list(dict.fromkeys([*samples, *self.active]))

    @cached_property
    def missing_ops(self) -> frozenset[str]:
        return self.runner.pool.call(tasks.missing_ops, self.problem, None)

    def engine(self, assignment: Assignment) -> Path | None:
        """The very engine that was measured. If it was not kept, the assignment is built and judged anew."""
        if not self.environment.on_engine:
            return None
        if self.runner.needs_build(assignment):
            self._wanted.add(assignment)
            seconds = result_of(self._start(assignment, self.active, whole=True))
            self._record(Trial(assignment, self.verdict(assignment)), "rebuild", seconds, cached=False)
        return self._cache.load_engine(assignment)

    def latency(self, assignment: Assignment) -> float | None:
        """On the sample nearest the profile's optimum."""

        def distance(index: int) -> int:
            sample, profile = self.problem.samples[index], self.problem.profile
            return sum(abs(sample[name].size - math.prod(limits.opt)) for name, limits in profile.items())

        self.engine(assignment)
        return self.runner.latency(assignment, min(sorted(set(self.active) - set(self.edges)), key=distance))

    def _stops_early(self, whole: bool) -> bool:
        return not (whole or self.runner.builds) and self.problem.target.stops_early

    def _deciding(self, assignment: Assignment, whole: bool) -> list[int]:
        """The samples that the verdict rests on: with an early stop, up to the first known to fail."""
        if self._stops_early(whole):
            known = self._cache.measurements(assignment)
            for place, index in enumerate(self.active):
                if index in known and not self.verdict(assignment, [index]).met:
                    return self.active[: place + 1]
        return self.active

    def _is_settled(self, assignment: Assignment, whole: bool) -> bool:
        return self._cache.measurements(assignment).keys() >= set(self._deciding(assignment, whole))

    def _start(self, assignment: Assignment, samples: Sequence[int], whole: bool) -> "Future[float]":
        return self.runner.start(
            assignment,
            samples,
            self._stops_early(whole),
            lambda: assignment in self._wanted or self.verdict(assignment).met,
        )

    def _record(self, trial: Trial, purpose: str, seconds: float, cached: bool) -> None:
        record = TrialRecord(
            self.environment.backend,
            purpose,
            len(trial.assignment.pins),
            "failed",
            None,
            seconds,
            cached,
            trial.failure,
            quantized=len(int8.inputs) if (int8 := trial.assignment.quantization) else 0,
        )
        if verdict := trial.verdict:
            record = replace(
                record,
                outcome="met" if verdict.met else "missed",
                error=verdict.error,
                tightest=verdict.tightest,
                tightest_is_error=verdict.tightest_is_error,
            )
        self.budget.record(record)
