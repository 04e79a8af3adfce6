"""Judging candidates on one backend, each at most once."""

import math
from collections.abc import Iterable, Mapping, Sequence
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import dataclass

from precbisect.errors import BuildError
from precbisect.findings import TrialRecord
from precbisect.plan import BuildOptions
from precbisect.signature import Tensors
from precbisect.targets import Measurement, Verdict
from precbisect.trials import tasks
from precbisect.trials.ledger import Ledger
from precbisect.trials.pool import Pool, result_of
from precbisect.trials.store import Store
from precbisect.trials.tasks import Candidate, Job


@dataclass(frozen=True)
class Outcome:
    candidate: Candidate
    # None if the build failed, which says nothing about accuracy.
    verdict: Verdict | None
    failure: str = ""

    @property
    def met(self) -> bool:
        return self.verdict is not None and self.verdict.met

    @property
    def ratio(self) -> float:
        return self.verdict.ratio if self.verdict else math.inf


class Judge:
    """Its answers do not depend on what was prefetched or stored, so every run takes the same path."""

    def __init__(self, job: Job, pool: Pool, store: Store, ledger: Ledger) -> None:
        self.job, self.pool, self.store, self.ledger = job, pool, store, ledger
        self.emulated = job.environment.route == "emulated"
        # The samples that count, worst first.
        self.active: list[int] = list(range(len(job.samples)))
        self._known: dict[Candidate, dict[int, Measurement]] = {}
        self._judged: set[Candidate] = set()
        # Prefetched, and not asked about yet.
        self._running: dict[Candidate, Future[float]] = {}
        # Those whose engines are kept even if they miss the target.
        self._wanted: set[Candidate] = set()

    def judge(
        self, candidate: Candidate, purpose: str, *, whole: bool = False, always: bool = False
    ) -> Outcome:
        """`whole` measures every active sample and keeps the engine. `always` ignores the limits."""
        if whole:
            self._wanted.add(candidate)
        is_ahead = candidate in self._running
        cached = not is_ahead and self._is_settled(candidate, whole)
        # Finishing the samples that an early stop skipped is no new trial.
        is_new = candidate not in self._judged or not (cached or self.emulated)
        if is_new and not always:
            is_unbuilt = not is_ahead and self._needs_build(candidate)
            # An engine that is wanted, and was begun in time or kept, is not thrown away for being late.
            is_paid_for = whole and not self.emulated and not is_unbuilt
            self.ledger.require_budget(builds=is_unbuilt and not cached, takes_time=not is_paid_for)
        seconds = 0.0
        try:
            if is_ahead:
                seconds = result_of(self._running.pop(candidate))
            if not self._is_settled(candidate, whole):
                seconds += result_of(self._start(candidate, self._deciding(candidate, whole), whole))
        except BuildError as error:
            outcome = Outcome(candidate, None, str(error))
        else:
            deciding = self._deciding(candidate, whole)
            outcome = Outcome(candidate, self.verdict(candidate, deciding))
            self._judged.add(candidate)
            ratios = {index: self.verdict(candidate, [index]).ratio for index in deciding}
            self.active = sorted(self.active, key=lambda index: -ratios.get(index, 0.0))
        if is_new or outcome.failure:
            self._record(outcome, purpose, seconds, cached)
        return outcome

    def insist(self, candidate: Candidate, purpose: str) -> Verdict:
        """Judge a candidate that the run cannot do without, on all active samples, whatever the limits."""
        outcome = self.judge(candidate, purpose, whole=True, always=True)
        if outcome.verdict is None:
            raise BuildError(f"The trial '{purpose}' could not be run. {outcome.failure}")
        return outcome.verdict

    def prefetch(self, candidates: Iterable[Candidate], *, whole: bool = False) -> None:
        """Start on candidates that will be asked about, or without `whole`, that may be."""
        upcoming = list(candidates)
        if whole:
            self._wanted.update(upcoming)
        self._cancel(self._running.keys() - self._wanted - set(upcoming))
        for candidate in upcoming:
            if candidate in self._running or self._is_settled(candidate, whole):
                continue
            builds = self._needs_build(candidate)
            if not self.ledger.limit_reached(builds) and (whole or not builds or self.ledger.may_guess):
                self._running[candidate] = self._start(candidate, self._deciding(candidate, whole), whole)

    def verdict(self, candidate: Candidate, samples: Sequence[int] | None = None) -> Verdict:
        """The verdict on those of the samples that have been measured."""
        known = self._measurements(candidate)
        return self.job.target.judge(
            [known[index] for index in sorted(samples or self.active) if index in known]
        )

    def measured(self, candidate: Candidate) -> Verdict | None:
        """The verdict on a candidate, if this run has judged it on every active sample."""
        is_whole = candidate in self._judged and self._is_settled(candidate, whole=True)
        return self.verdict(candidate) if is_whole else None

    def passed(self) -> list[Candidate]:
        """The candidates that this run has seen meet the target on every active sample, in no order."""
        return [c for c in self._judged if (verdict := self.measured(c)) and verdict.met]

    def check(self, candidate: Candidate, samples: Sequence[int], purpose: str) -> Verdict:
        """Measure a candidate that was judged before on samples that are not active."""
        if missing := [index for index in samples if index not in self._measurements(candidate)]:
            seconds = result_of(self._start(candidate, missing, whole=True))
            self._record(Outcome(candidate, self.verdict(candidate, samples)), purpose, seconds, cached=False)
        return self.verdict(candidate, samples)

    def engine(self, candidate: Candidate) -> bytes | None:
        """The very engine that was measured. If it was not kept, the candidate is built and judged anew."""
        if self.job.environment.backend == "tensorrt" and not self.store.has_engine(candidate):
            earlier, self._known[candidate] = self._measurements(candidate), {}
            try:
                self.insist(candidate, "rebuild")
            except BuildError:
                self._known[candidate] = earlier
                raise
        return self.store.engine(candidate)

    def latency(self, candidate: Candidate) -> float | None:
        """The median time on the sample nearest the profile's optimum, with no trial under way."""
        engine = self.engine(candidate)
        self._cancel(set(self._running))
        for future in self._running.values():
            # A failure is reported if that candidate is asked about.
            with suppress(Exception):
                result_of(future)

        def distance(index: int) -> int:
            sample = self.job.samples[index]
            return sum(
                abs(sample[name].size - math.prod(limits.opt)) for name, limits in self.job.profile.items()
            )

        return self.pool.call(
            tasks.time_engine, self.job, candidate, min(sorted(self.active), key=distance), engine
        )

    def collect(self, candidate: Candidate, samples: Sequence[int]) -> Sequence[Tensors]:
        """Build with exposed tensors and return them. It counts as a build, but is no trial."""
        builds = self._needs_build(candidate)
        self.ledger.require_budget(builds)
        self.ledger.builds += builds
        self.ledger.progress(
            f"{'Building' if builds else 'Running'} with {len(candidate.exposed)} tensors marked"
        )
        stored = self.store.engine(candidate)
        engine, results = self.pool.call(tasks.expose, self.job, candidate, samples, stored)
        if engine and builds and self.store.is_lasting:
            self.store.save(candidate, {}, engine)
        return results

    def remedies(self, options: BuildOptions) -> Mapping[str, BuildOptions]:
        return self.pool.call(tasks.remedies, self.job, options)

    def _needs_build(self, candidate: Candidate) -> bool:
        return not (self.emulated or self.store.has_engine(candidate))

    def _cancel(self, candidates: set[Candidate]) -> None:
        """Withdraw those that have not begun."""
        for candidate in candidates:
            if self._running[candidate].cancel():
                del self._running[candidate]
                self.ledger.builds -= self._needs_build(candidate)

    def _measurements(self, candidate: Candidate) -> dict[int, Measurement]:
        if candidate not in self._known:
            target = self.job.target
            # Nothing tells whether a callback is the one that an earlier run had.
            stored = {} if target.has_callbacks else self.store.measurements(candidate)
            self._known[candidate] = {index: m for index, m in stored.items() if target.can_judge(m)}
        return self._known[candidate]

    def _stops_early(self, whole: bool) -> bool:
        return self.emulated and not whole and self.job.target.stops_early

    def _deciding(self, candidate: Candidate, whole: bool) -> list[int]:
        """The samples that the verdict rests on: with an early stop, up to the first known to fail."""
        if self._stops_early(whole):
            known = self._measurements(candidate)
            for place, index in enumerate(self.active):
                if index in known and not self.verdict(candidate, [index]).met:
                    return self.active[: place + 1]
        return self.active

    def _is_settled(self, candidate: Candidate, whole: bool) -> bool:
        return self._measurements(candidate).keys() >= set(self._deciding(candidate, whole))

    def _start(self, candidate: Candidate, samples: Sequence[int], whole: bool) -> "Future[float]":
        known, builds = self._measurements(candidate), self._needs_build(candidate)
        self.ledger.builds += builds
        if self.emulated:
            order = [index for index in samples if index not in known]
        else:
            # Runs are cheap beside a build, and two builds must not share one verdict.
            order, known = list(range(len(self.job.samples))), {}

        def work() -> float:
            stored = None if builds or self.emulated else self.store.engine(candidate)
            measured: tasks.Measured = self.pool.run(
                tasks.measure, self.job, candidate, order, self._stops_early(whole), stored
            )
            self._known[candidate] = known | measured.by_sample
            keep = builds and (candidate in self._wanted or self.verdict(candidate).met)
            self.store.save(candidate, self._known[candidate], measured.engine if keep else None)
            return measured.seconds

        return self.pool.start(work)

    def _record(self, outcome: Outcome, purpose: str, seconds: float, cached: bool) -> None:
        verdict = outcome.verdict
        self.ledger.record(
            TrialRecord(
                backend=self.job.environment.backend,
                purpose=purpose,
                pinned=len(outcome.candidate.pins),
                outcome="failed" if verdict is None else "met" if verdict.met else "missed",
                error=verdict.error if verdict else None,
                seconds=seconds,
                cached=cached,
                message=outcome.failure,
            )
        )
