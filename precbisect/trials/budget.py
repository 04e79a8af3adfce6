"""One run's limits, and the log of what it has spent."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from precbisect.common.notes import Limit
from precbisect.common.options import Limits, Progress
from precbisect.common.spelling import duration
from precbisect.results.records import TrialRecord


class BudgetExceeded(Exception):
    def __init__(self, limit: Limit) -> None:
        self.limit = limit


class Budget:
    def __init__(self, limits: Limits, progress: Progress) -> None:
        self.limits, self.progress = limits, progress
        self.records: list[TrialRecord] = []
        self.builds = 0
        # The first limit that ended a step early, if one did.
        self.stopped_by: Limit | None = None
        self._reserved = 0, 0
        self._will_build: Callable[[], bool] = bool
        self._start = time.monotonic()

    @property
    def seconds(self) -> float:
        return time.monotonic() - self._start

    @property
    def is_out_of_time(self) -> bool:
        return self.limits.max_seconds is not None and self.seconds >= self.limits.max_seconds

    @property
    def has_room(self) -> bool:
        return len(self.records) < self.limits.max_trials

    @property
    def may_guess(self) -> bool:
        """Half of the builds are kept for candidates that the search is sure to need."""
        return 2 * self.builds < self.limits.max_builds

    @contextmanager
    def reserving(
        self, trials: int = 0, builds: int = 0, will_build: Callable[[], bool] = bool
    ) -> Iterator[None]:
        """Set these aside for proving an answer, with the time for the builds, or half of it if `will_build`.

        `will_build` may have to wait for a backend to start, so it is asked only when that half is reached.
        """
        self._reserved, self._will_build = (trials, builds), will_build
        try:
            yield
        finally:
            self._reserved, self._will_build = (0, 0), bool

    def limit_reached(self, builds: bool, takes_time: bool = True) -> Limit | None:
        limits, (kept_trials, kept_builds) = self.limits, self._reserved
        if len(self.records) + kept_trials >= limits.max_trials:
            return Limit("trial", limits.max_trials)
        if builds and self.builds + kept_builds >= limits.max_builds:
            return Limit("build", limits.max_builds)
        if not (takes_time and limits.max_seconds):
            return None
        longest = max((record.seconds for record in self.records), default=0.0)
        # The trial that is asked for takes time as well as those that are kept.
        kept_seconds = (kept_builds + 1) * longest if kept_builds else 0.0
        is_late = self.seconds + kept_seconds >= limits.max_seconds or (
            2 * self.seconds >= limits.max_seconds and self._will_build()
        )
        return Limit("second", limits.max_seconds) if is_late else None

    def allows_trial(self) -> bool:
        """For work that only further trials would make use of."""
        limit = self.limit_reached(builds=False)
        self.stopped_by = self.stopped_by or limit
        return limit is None

    def require(self, builds: bool, takes_time: bool = True) -> None:
        if limit := self.limit_reached(builds, takes_time):
            self._stop(limit)

    def require_time(self) -> None:
        """For a build that the other limits do not hold back."""
        if self.is_out_of_time:
            self._stop(Limit("second", self.limits.max_seconds or 0))

    def _stop(self, limit: Limit) -> None:
        self.stopped_by = self.stopped_by or limit
        raise BudgetExceeded(limit)

    def record(self, trial: TrialRecord) -> None:
        self.records.append(trial)
        cost = "cached" if trial.cached else duration(trial.seconds)
        in_int8 = f"{trial.quantized} in INT8, " if trial.quantized else ""
        self.progress(
            f"Trial {len(self.records)} ({trial.backend}, {trial.purpose}): {trial.pinned} pinned, "
            f"{in_int8}{trial.outcome}, {trial.message or trial.tightest} ({cost})"
        )
