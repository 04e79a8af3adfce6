"""Judging candidates on one backend, each at most once."""

import math
from collections.abc import Iterable, Mapping, Sequence
from concurrent.futures import Future
from dataclasses import dataclass

from precbisect.errors import BuildError
from precbisect.findings import TrialRecord
from precbisect.plan import BuildOptions
from precbisect.signature import Tensors
from precbisect.targets import Measurement, Verdict
from precbisect.trials import tasks
from precbisect.trials.ledger import Ledger
from precbisect.trials.pool import Pool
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
    def __init__(self, job: Job, pool: Pool, store: Store, ledger: Ledger) -> None:
        self.job, self.pool, self.store, self.ledger = job, pool, store, ledger
        self.emulated = job.environment.route == "emulated"
        # The samples that count, worst first.
        self.active: list[int] = list(range(len(job.samples)))
        self._known: dict[Candidate, dict[int, Measurement]] = {}
        self._judged: set[Candidate] = set()
        self._running: dict[Candidate, Future[float]] = {}
        self._wanted: set[Candidate] = set()

    def judge(
        self, candidate: Candidate, purpose: str, *, whole: bool = False, always: bool = False
    ) -> Outcome:
        """`whole` measures every active sample and keeps the engine. `always` ignores the limits."""
        if whole:
            self._wanted.add(candidate)
        ahead = self._running.get(candidate)
        cached = ahead is None and self._is_settled(candidate, whole)
        if candidate in self._judged and (cached or self.emulated):
            # Finishing the samples that an early stop skipped is no new trial.
            if not cached:
                self._start(candidate, self.active, whole).result()
                self._put_worst_first(candidate)
            return Outcome(candidate, self.verdict(candidate))
        if not always:
            self.ledger.require_budget(builds=not (self.emulated or cached or ahead))
        seconds = 0.0
        try:
            if ahead:
                seconds = self._running.pop(candidate).result()
            if not self._is_settled(candidate, whole):
                seconds += self._start(candidate, self.active, whole).result()
            outcome = Outcome(candidate, self.verdict(candidate))
            self._judged.add(candidate)
            self._put_worst_first(candidate)
        except BuildError as error:
            outcome = Outcome(candidate, None, str(error))
        self._record(outcome, purpose, seconds, cached)
        return outcome

    def prefetch(self, candidates: Iterable[Candidate], *, whole: bool = False) -> None:
        """Start on candidates that may be asked about soon. No answer depends on this."""
        for candidate in candidates:
            if whole:
                self._wanted.add(candidate)
            is_new = candidate not in self._running and not self._is_settled(candidate, whole)
            if is_new and not self.ledger.limit_reached(builds=not self.emulated):
                self._running[candidate] = self._start(candidate, self.active, whole)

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

    def check(self, candidate: Candidate, samples: Sequence[int], purpose: str) -> Verdict:
        """Measure a candidate that was judged before on samples that are not active."""
        if missing := [index for index in samples if index not in self._measurements(candidate)]:
            seconds = self._start(candidate, missing, whole=True).result()
            self._record(Outcome(candidate, self.verdict(candidate, samples)), purpose, seconds, cached=False)
        return self.verdict(candidate, samples)

    def engine(self, candidate: Candidate) -> bytes | None:
        """The very engine that was measured. If it was not kept, the candidate is built and judged anew."""
        if self.job.environment.backend == "tensorrt" and self.store.engine(candidate) is None:
            self._known[candidate] = {}
            if failure := self.judge(candidate, "rebuild", whole=True, always=True).failure:
                raise BuildError(failure)
        return self.store.engine(candidate)

    def latency(self, candidate: Candidate) -> float | None:
        """The median time on the sample nearest the profile's optimum, with no trial under way."""
        engine = self.engine(candidate)
        self._drain()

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
        self.ledger.require_budget(builds=not self.emulated)
        self.ledger.builds += not self.emulated
        self.ledger.progress(f"Building with {len(candidate.exposed)} tensors marked")
        return self.pool.call(tasks.collect, self.job, candidate, samples)

    def remedies(self, options: BuildOptions) -> Mapping[str, BuildOptions]:
        return self.pool.call(tasks.remedies, self.job, options)

    def _drain(self) -> None:
        self.pool.drain()
        for candidate in [candidate for candidate, future in self._running.items() if future.cancelled()]:
            del self._running[candidate]
            self.ledger.builds -= not self.emulated and self.store.engine(candidate) is None

    def _measurements(self, candidate: Candidate) -> dict[int, Measurement]:
        if candidate not in self._known:
            target = self.job.target
            # Nothing tells whether a callback is the one that an earlier run had.
            stored = {} if target.has_callbacks else self.store.measurements(candidate)
            self._known[candidate] = {index: m for index, m in stored.items() if target.can_judge(m)}
        return self._known[candidate]

    def _is_settled(self, candidate: Candidate, whole: bool) -> bool:
        known = self._measurements(candidate).keys() & set(self.active)
        if len(known) == len(self.active):
            return True
        return bool(known) and not whole and self.job.target.stops_early and not self.verdict(candidate).met

    def _start(self, candidate: Candidate, samples: Sequence[int], whole: bool) -> "Future[float]":
        known = self._measurements(candidate)
        engine = None if self.emulated else self.store.engine(candidate)
        if self.emulated:
            order = [index for index in samples if index not in known]
        else:
            # Runs are cheap beside a build, and two builds must not share one verdict.
            order, known = list(range(len(self.job.samples))), {}
            self.ledger.builds += engine is None
        stop_early = self.emulated and not whole and self.job.target.stops_early

        def work() -> float:
            measured: tasks.Measured = self.pool.run(
                tasks.measure, self.job, candidate, order, stop_early, engine
            )
            self._known[candidate] = known | measured.by_sample
            worth_keeping = (
                engine is None
                and measured.engine
                and (candidate in self._wanted or self.verdict(candidate).met)
            )
            self.store.save(candidate, self._known[candidate], measured.engine if worth_keeping else None)
            return measured.seconds

        return self.pool.start(work)

    def _put_worst_first(self, candidate: Candidate) -> None:
        known, target = self._known[candidate], self.job.target
        ratios = {index: target.judge([known[index]]).ratio for index in self.active if index in known}
        self.active = sorted(self.active, key=lambda index: -ratios.get(index, 0.0))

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
