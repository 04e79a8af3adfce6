"""Adding pins to a failing candidate until it passes, then dropping those that it does not need."""

import contextlib
from collections.abc import Callable, Container, Mapping
from dataclasses import replace

from precbisect.graph.model import Model
from precbisect.search import core, parts
from precbisect.search.core import Oracle
from precbisect.search.costs import repeats, total_cost
from precbisect.search.hollow import HollowPasses
from precbisect.search.ranking import Suspects
from precbisect.trials.judge import Judge, Outcome
from precbisect.trials.ledger import Spent
from precbisect.trials.tasks import Candidate

# A plan that only just passes fails on the next sample or GPU, so the search aims below the target.
MARGIN = 0.8
# Above this many pins the error is spread thinly. Trying each alone would be slow and would fit the
# samples' noise, so only repeats and the dearest pins are tried.
_MOST_SINGLE_TRIALS = 48
_DEAR_SHARE = 0.02


class Inquiry:
    """Runs a search over sets of names against a judge, with the pool's workers running ahead."""

    def __init__(
        self,
        judge: Judge,
        candidate: Callable[[frozenset[str]], Candidate],
        goal: float,
        watch: HollowPasses | None = None,
    ) -> None:
        self.outcomes: dict[frozenset[str], Outcome] = {}
        # Failed builds and hollow passes: neither says whether these names mend the fault.
        self.void: set[frozenset[str]] = set()
        self._judge, self._candidate, self._goal, self._watch = judge, candidate, goal, watch
        self._retries = not judge.emulated

    def run(
        self, search: Callable[[Oracle[str]], frozenset[str] | None], purpose: str
    ) -> frozenset[str] | None:
        # The caller has seen the empty set fail.
        answers: dict[frozenset[str], bool] = {frozenset(): False}

        def passes(names: frozenset[str]) -> bool:
            if names not in answers:
                if (jobs := self._judge.pool.jobs) > 1:
                    self._judge.prefetch(map(self._candidate, core.upcoming(search, answers, jobs)))
                outcome = self.outcomes[names] = self._outcome(self._candidate(names), purpose)
                answers[names] = outcome.met and outcome.ratio <= self._goal
                if outcome.failure or (self._watch and self._watch.check(outcome)):
                    self.void.add(names)
            return answers[names]

        return search(passes)

    def _outcome(self, candidate: Candidate, purpose: str) -> Outcome:
        """A failed build may be an accident, so it is tried again, until one has failed twice."""
        outcome = self._judge.judge(candidate, purpose)
        if outcome.failure and self._retries:
            outcome = self._judge.judge(candidate, purpose)
            self._retries = not outcome.failure
        return outcome


def mend(
    judge: Judge,
    base: Candidate,
    suspects: Suspects,
    costs: Mapping[str, float],
    watch: HollowPasses | None = None,
) -> Candidate:
    """The cheapest passing candidate that was found, or `base` if even all the suspects do not pass."""
    model, everything = judge.job.model, frozenset(suspects.ranked)

    def candidate(extra: frozenset[str]) -> Candidate:
        return replace(base, pins=base.pins | extra)

    try:
        best = judge.judge(candidate(everything), "everything pinned")
    except Spent:
        return base
    if best.verdict and not best.met:
        return base
    inquiry = Inquiry(judge, candidate, MARGIN if best.ratio <= MARGIN / 2 or best.failure else 1.0, watch)
    inquiry.outcomes[everything] = best

    def search(passes: Oracle[str]) -> frozenset[str] | None:
        if judge.emulated:
            return _by_nodes(model, suspects, costs, passes)
        return _by_parts(model, suspects, costs, passes, inquiry.void)

    def price(names: frozenset[str]) -> tuple[bool, float]:
        return names == everything or names in inquiry.void, total_cost(costs, names)

    with contextlib.suppress(Spent):
        if (found := inquiry.run(search, "bisect")) is not None:
            return candidate(found)
    passing = [names for names, outcome in inquiry.outcomes.items() if outcome.met]
    return candidate(min(passing, key=price)) if passing else base


def _by_nodes(
    model: Model, suspects: Suspects, costs: Mapping[str, float], passes: Oracle[str]
) -> frozenset[str] | None:
    kept = core.passing_prefix(suspects.ranked, passes, first=4)
    if kept is None:
        return None
    kept = core.drop_groups(kept, repeats(model, kept, costs), passes)
    least_suspect_first = [name for name in reversed(suspects.ranked) if name in kept]
    dearest_first = sorted(least_suspect_first, key=costs.__getitem__, reverse=True)
    most = _MOST_SINGLE_TRIALS
    if len(kept) > most:
        floor = _DEAR_SHARE * total_cost(costs, kept)
        dear = [frozenset([name]) for name in dearest_first[:most] if costs[name] >= floor]
        kept = core.drop_groups(kept, dear, passes)
    return kept if len(kept) > most else core.prune([n for n in dearest_first if n in kept], passes)


def _by_parts(
    model: Model,
    suspects: Suspects,
    costs: Mapping[str, float],
    passes: Oracle[str],
    void: Container[frozenset[str]],
) -> frozenset[str] | None:
    place = {name: at for at, name in enumerate(suspects.ranked)}.__getitem__
    groups = sorted(repeats(model, suspects.ranked, costs), key=lambda group: min(map(place, group)))
    kept = parts.passing_parts([suspects.leading, *groups] if suspects.leading else groups, passes, void)
    if kept is None:
        # The cure may share a part with a node that cannot be built.
        kept = parts.passing_parts([frozenset([name]) for name in suspects.ranked], passes, void)
    if kept is None:
        return None

    def is_as_good(names: frozenset[str]) -> bool:
        return passes(names) and (names not in void or kept in void)

    return parts.trim([sorted(group, key=place) for group in repeats(model, kept, costs)], is_as_good)
