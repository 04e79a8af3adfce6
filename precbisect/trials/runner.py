"""Measuring assignments on one backend, when they are asked for or ahead of time."""

import time
from collections.abc import Callable, Collection, Sequence
from concurrent.futures import Future, wait
from contextlib import suppress
from typing import TypeVar

from precbisect.common.signature import Tensors
from precbisect.common.spelling import duration
from precbisect.errors import BuildError
from precbisect.precision.assignment import Assignment
from precbisect.trials import tasks
from precbisect.trials.budget import Budget
from precbisect.trials.cache import Cache
from precbisect.trials.pool import Pool, RunTask, result_of
from precbisect.trials.problem import Problem

T = TypeVar("T")
_REPORT_SECONDS = 10


class Runner:
    """What it measures goes into the cache."""

    def __init__(self, problem: Problem, pool: Pool, cache: Cache, budget: Budget) -> None:
        self.pool, self.cache = pool, cache
        # Whether a trial costs a build. On the emulator it costs a run for each sample.
        self.builds = pool.environment.route != "emulated"
        self.every_sample = [*range(len(problem.given)), *problem.edges_for(pool.environment)]
        # Begun, and not asked about yet.
        self.ahead: dict[Assignment, Future[float]] = {}
        self._problem, self._budget = problem, budget
        # How long the latest build took.
        self._build_seconds: float | None = None

    def needs_build(self, assignment: Assignment) -> bool:
        return self.builds and not self.cache.engine(assignment).exists()

    def start(
        self,
        assignment: Assignment,
        samples: Sequence[int],
        stop_early: bool,
        keeps_engine: Callable[[], bool],
    ) -> "Future[float]":
        """The future gives the seconds that it took."""
        cache, is_new = self.cache, self.needs_build(assignment)
        self._budget.builds += is_new
        # Runs are cheap beside a build, and two builds must not share one verdict.
        known = {} if self.builds else cache.measurements(assignment)
        order = self.every_sample if self.builds else [i for i in samples if i not in known]

        def work(run: RunTask) -> float:
            if is_new:
                cache.forget_record(assignment)
            try:
                measured, seconds = run(
                    tasks.measure, self._problem, cache.engine(assignment), assignment, order, stop_early
                )
            except BuildError:
                cache.engine(assignment).unlink(missing_ok=True)
                raise
            cache.save(assignment, known | measured)
            self._build_seconds = seconds if is_new else self._build_seconds
            if is_new and not keeps_engine():
                cache.engine(assignment).unlink(missing_ok=True)
            return float(seconds)

        return self.pool.start(work)

    def wait(self, future: "Future[T]", purpose: str, is_build: bool) -> T:
        """A build is reported on while it lasts, and is ended when the time is up."""
        budget, start = self._budget, time.monotonic()
        next_report = 0.0

        def meanwhile() -> None:
            nonlocal next_report
            if (elapsed := time.monotonic() - start) >= next_report:
                # An hour's build gets about forty lines in a log.
                next_report = elapsed + max(_REPORT_SECONDS, elapsed / 10)
                usual = self._build_seconds or 0
                estimate = f" of about {duration(usual)}" if usual > elapsed else ""
                budget.progress(f"Building ({purpose}): {elapsed:.0f} s{estimate}")
            if budget.is_out_of_time:
                self.abort()
                wait([future])
                budget.require_time()

        return result_of(future, meanwhile) if is_build else result_of(future)

    def cancel(self, keep: Collection[Assignment] = ()) -> None:
        """Withdraw the other assignments that have not begun."""
        for assignment in self.ahead.keys() - keep:
            if self.ahead[assignment].cancel():
                del self.ahead[assignment]
                self._budget.builds -= self.needs_build(assignment)

    def abort(self) -> int:
        """End all that is under way. Return how many of the builds that were begun ahead are lost."""
        self.cancel()
        self.pool.abort()
        wait(self.ahead.values())
        lost = sum(future.exception() is not None for future in self.ahead.values())
        self.ahead.clear()
        return lost

    def latency(self, assignment: Assignment, sample: int) -> float | None:
        """The median time of one run, with no trial under way."""
        self.cancel()
        for future in self.ahead.values():
            # A failure is reported if that assignment is asked about.
            with suppress(Exception):
                result_of(future)
        return self.pool.call(
            tasks.time_engine, self._problem, self.cache.load_engine(assignment), assignment, sample
        )

    def collect(self, assignment: Assignment, samples: Sequence[int]) -> Sequence[Tensors]:
        """Build with exposed tensors and return them. It counts as a build, but is no trial."""
        builds = self.needs_build(assignment)
        self._budget.require(builds)
        self._budget.builds += builds
        self._budget.progress(
            f"{'Building' if builds else 'Running'} with {len(assignment.exposed)} tensors marked"
        )
        if builds:
            self.cache.forget_record(assignment)
        engine = self.cache.load_engine(assignment) if self.cache.is_lasting or not builds else None
        future = self.pool.start(lambda run: run(tasks.collect, self._problem, engine, assignment, samples))
        results: Sequence[Tensors] = self.wait(future, "trace", builds)
        return results
