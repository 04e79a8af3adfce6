"""The record of one run's trials, and its limits."""

import time
from collections.abc import Iterator
from contextlib import contextmanager

from precbisect.findings import TrialRecord
from precbisect.options import Limits, Progress
from precbisect.spelling import number


class Spent(Exception):
    """A limit was reached. The message says which."""


class Ledger:
    def __init__(self, limits: Limits, progress: Progress) -> None:
        self.progress = progress
        self.records: list[TrialRecord] = []
        self.builds = 0
        self._reserved = 0
        # Why a step ended early, if one did.
        self.stop_reason: str | None = None
        self._limits = limits
        self._start = time.monotonic()

    @property
    def seconds(self) -> float:
        return time.monotonic() - self._start

    @property
    def failures(self) -> list[str]:
        """The message of each trial that could not be run."""
        return [trial.message for trial in self.records if trial.outcome == "failed"]

    @property
    def has_room(self) -> bool:
        return len(self.records) < self._limits.max_trials

    @property
    def may_guess(self) -> bool:
        """Half of the builds are kept for candidates that the search is sure to need."""
        return 2 * self.builds < self._limits.max_builds

    @contextmanager
    def reserving(self, trials: int) -> Iterator[None]:
        """Set aside these trials, and one build, for proving the plan afterwards."""
        self._reserved = trials
        try:
            yield
        finally:
            self._reserved = 0

    def limit_reached(self, builds: bool, takes_time: bool = True) -> str | None:
        limits = self._limits
        if len(self.records) + self._reserved >= limits.max_trials:
            return f"the limit of {limits.max_trials} trial(s) was reached"
        if builds and self.builds + bool(self._reserved) >= limits.max_builds:
            return f"the limit of {limits.max_builds} build(s) was reached"
        if takes_time and limits.max_seconds is not None and self.seconds >= limits.max_seconds:
            return f"the limit of {limits.max_seconds:g} s was reached"
        return None

    def require_budget(self, builds: bool, takes_time: bool = True) -> None:
        if reason := self.limit_reached(builds, takes_time):
            self.stop_reason = self.stop_reason or reason
            raise Spent(reason)

    def record(self, trial: TrialRecord) -> None:
        self.records.append(trial)
        result = trial.message if trial.error is None else f"error {number(trial.error)}"
        self.progress(
            f"Trial {len(self.records)} ({trial.backend}, {trial.purpose}): {trial.pinned} pinned, "
            f"{trial.outcome}, {result}{' (cached)' if trial.cached else ''}"
        )
