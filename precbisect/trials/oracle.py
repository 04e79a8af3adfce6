"""Verdicts on mixes. The emulator and an engine are the same kind of oracle, at different prices."""

import math
from collections.abc import Iterable, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

from precbisect.errors import BuildError
from precbisect.plan import builds_engines
from precbisect.problem import Problem
from precbisect.results import TrialRecord
from precbisect.spelling import counted
from precbisect.targets import Verdict
from precbisect.trials import tasks
from precbisect.trials.budget import Budget
from precbisect.trials.cache import Cache, WorkFolder
from precbisect.trials.mix import Mix
from precbisect.trials.pool import Pool, result_of
from precbisect.trials.runner import Runner


@dataclass(frozen=True)
class Trial:
    mix: Mix
    # None if the build failed, which says nothing about accuracy.
    verdict: Verdict | None
    failure: str = ""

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
        self._judged: dict[Mix, None] = {}
        # Those whose engines are kept even if they miss the target.
        self._wanted: set[Mix] = set()
        self._on_edges: set[Mix] = set()

    def on(self, problem: Problem) -> "Oracle":
        """The same backend and budget, for a cut of the model."""
        return Oracle(problem, self.runner.pool, self._folder, self.budget)

    def trial(self, mix: Mix, purpose: str, *, whole: bool = False, always: bool = False) -> Trial:
        """`whole` measures every active sample and keeps the engine. `always` ignores the limits."""
        runner = self.runner
        if whole:
            self._wanted.add(mix)
        cached = mix not in runner.ahead and self._is_settled(mix, whole)
        # Finishing the samples that an early stop skipped is no new trial.
        is_new = mix not in self._judged or (runner.builds and not cached)
        if is_new and not always:
            is_unbuilt = mix not in runner.ahead and runner.needs_build(mix)
            # An engine that is wanted, and was begun in time or kept, is not thrown away for being late.
            is_paid_for = whole and runner.builds and not is_unbuilt
            self.budget.require(builds=is_unbuilt and not cached, takes_time=not is_paid_for)
        seconds, is_build = 0.0, runner.needs_build(mix)
        try:
            if mix in runner.ahead:
                seconds = runner.wait(runner.ahead.pop(mix), purpose, is_build)
            if not self._is_settled(mix, whole):
                if is_build:
                    self.budget.require_time()
                seconds += runner.wait(self._start(mix, self._deciding(mix, whole), whole), purpose, is_build)
        except BuildError as error:
            trial = Trial(mix, None, str(error))
        else:
            deciding = self._deciding(mix, whole)
            trial = Trial(mix, self.verdict(mix, deciding))
            self._judged[mix] = None
            ratios = {index: self.verdict(mix, [index]).ratio for index in deciding}
            self.active = sorted(self.active, key=lambda index: -ratios.get(index, 0.0))
        if is_new or trial.failure:
            self._record(trial, purpose, seconds, cached)
        return trial

    def insist(self, mix: Mix, purpose: str) -> Verdict:
        """Judge a mix that the run cannot do without, on all active samples, whatever the limits."""
        trial = self.trial(mix, purpose, whole=True, always=True)
        if trial.verdict is None:
            raise BuildError(f"The trial '{purpose}' could not be run. {trial.failure}")
        return trial.verdict

    def prefetch(self, mixes: Iterable[Mix], *, whole: bool = False) -> None:
        """Start on mixes that will be asked about, or without `whole`, that may be."""
        upcoming, runner = list(mixes), self.runner
        if whole:
            self._wanted.update(upcoming)
        runner.cancel(keep={*self._wanted, *upcoming})
        for mix in upcoming:
            if mix in runner.ahead or self._is_settled(mix, whole):
                continue
            builds = runner.needs_build(mix)
            if not self.budget.limit_reached(builds) and (whole or not builds or self.budget.may_guess):
                runner.ahead[mix] = self._start(mix, self._deciding(mix, whole), whole)

    def verdict(self, mix: Mix, samples: Sequence[int] | None = None) -> Verdict:
        """The verdict on those of the samples that have been measured."""
        known = self._cache.measurements(mix)
        return self.problem.target.judge([known[i] for i in sorted(samples or self.active) if i in known])

    def measured(self, mix: Mix) -> Verdict | None:
        """The verdict on a mix, if this run has judged it on every active sample."""
        if mix not in self._judged or not self._is_settled(mix, whole=True):
            return None
        return self.verdict(mix, list({*self.active, *(self.edges if mix in self._on_edges else ())}))

    def judged(self, like: Mix) -> list[Trial]:
        """This run's trials that only add pins to that mix, each on the samples that decided it."""
        mixes = (
            mix for mix in self._judged if mix.pins >= like.pins and replace(mix, pins=like.pins) == like
        )
        return [Trial(mix, self.verdict(mix, self._deciding(mix, whole=False))) for mix in mixes]

    def passed(self) -> list[Trial]:
        """The mixes that this run has seen meet the target on every active sample."""
        return [Trial(mix, seen) for mix in self._judged if (seen := self.measured(mix)) and seen.met]

    def check(self, mix: Mix, samples: Sequence[int], purpose: str) -> Verdict:
        """Measure a mix on these samples, whether or not they count, and whatever the limits."""
        if not self._cache.measurements(mix).keys() >= set(samples):
            seconds = result_of(self._start(mix, samples, whole=True))
            self._record(Trial(mix, self.verdict(mix, samples)), purpose, seconds, cached=False)
        return self.verdict(mix, samples)

    def check_held_out(self, mix: Mix) -> Verdict:
        return self.check(mix, self.problem.held_out, "held-out samples")

    def edge_misses(self, mix: Mix) -> list[int]:
        """The edge samples on which a mix misses, the worst first. From now on they are in its verdict."""
        if not self._cache.measurements(mix).keys() >= set(self.edges):
            self.budget.progress(f"Trying {counted(len(self.edges), 'edge sample')}")
            result_of(self._start(mix, self.edges, whole=True))
        self._on_edges.add(mix)
        ratios = {index: self.verdict(mix, [index]).ratio for index in self.edges}
        return sorted((index for index in ratios if ratios[index] > 1), key=lambda index: -ratios[index])

    def admit(self, samples: Iterable[int]) -> None:
        self.active = list(dict.fromkeys([*samples, *self.active]))

    @cached_property
    def missing_ops(self) -> frozenset[str]:
        return self.runner.pool.call(tasks.missing_ops, self.problem, None)

    def engine(self, mix: Mix) -> Path | None:
        """The very engine that was measured. If it was not kept, the mix is built and judged anew."""
        if not builds_engines(self.environment.backend):
            return None
        if self.runner.needs_build(mix):
            self._wanted.add(mix)
            seconds = result_of(self._start(mix, self.active, whole=True))
            self._record(Trial(mix, self.verdict(mix)), "rebuild", seconds, cached=False)
        return self._cache.load_engine(mix)

    def latency(self, mix: Mix) -> float | None:
        """On the sample nearest the profile's optimum."""

        def distance(index: int) -> int:
            sample, profile = self.problem.samples[index], self.problem.profile
            return sum(abs(sample[name].size - math.prod(limits.opt)) for name, limits in profile.items())

        self.engine(mix)
        return self.runner.latency(mix, min(sorted(set(self.active) - set(self.edges)), key=distance))

    def _stops_early(self, whole: bool) -> bool:
        return not (whole or self.runner.builds) and self.problem.target.stops_early

    def _deciding(self, mix: Mix, whole: bool) -> list[int]:
        """The samples that the verdict rests on: with an early stop, up to the first known to fail."""
        if self._stops_early(whole):
            known = self._cache.measurements(mix)
            for place, index in enumerate(self.active):
                if index in known and not self.verdict(mix, [index]).met:
                    return self.active[: place + 1]
        return self.active

    def _is_settled(self, mix: Mix, whole: bool) -> bool:
        return self._cache.measurements(mix).keys() >= set(self._deciding(mix, whole))

    def _start(self, mix: Mix, samples: Sequence[int], whole: bool) -> "Future[float]":
        return self.runner.start(
            mix, samples, self._stops_early(whole), lambda: mix in self._wanted or self.verdict(mix).met
        )

    def _record(self, trial: Trial, purpose: str, seconds: float, cached: bool) -> None:
        record = TrialRecord(
            self.environment.backend,
            purpose,
            len(trial.mix.pins),
            "failed",
            None,
            seconds,
            cached,
            trial.failure,
        )
        if verdict := trial.verdict:
            record = replace(
                record,
                outcome="met" if verdict.met else "missed",
                error=verdict.error,
                tightest=verdict.tightest,
            )
        self.budget.record(record)
