"""Adding pins to a failing candidate until it passes, then dropping those that it does not need."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

from precbisect.search import core
from precbisect.search.core import Oracle
from precbisect.search.costs import repeats, total_cost
from precbisect.trials.judge import Judge, Outcome
from precbisect.trials.ledger import Spent
from precbisect.trials.tasks import Candidate

# A plan that only just passes fails on the next sample or GPU, so the search aims below the target.
MARGIN = 0.8
# Above this many pins the error is spread thinly. Trying each alone would be slow and would fit the
# samples' noise, so only repeats and the dearest pins are tried.
_MOST_SINGLE_TRIALS = 48
MOST_SINGLE_BUILDS = 8
_DEAR_SHARE = 0.02


class Inquiry:
    """Runs a search over sets of names against a judge, with the pool's workers running ahead."""

    def __init__(self, judge: Judge, candidate: Callable[[frozenset[str]], Candidate], goal: float) -> None:
        self.outcomes: dict[frozenset[str], Outcome] = {}
        self._judge, self._candidate, self._goal = judge, candidate, goal

    def run(
        self, search: Callable[[Oracle[str]], frozenset[str] | None], purpose: str
    ) -> frozenset[str] | None:
        # The caller has seen the empty set fail.
        answers: dict[frozenset[str], bool] = {frozenset(): False}

        def passes(names: frozenset[str]) -> bool:
            if names not in answers:
                if (jobs := self._judge.pool.jobs) > 1:
                    self._judge.prefetch(map(self._candidate, core.upcoming(search, answers, jobs)))
                outcome = self.outcomes[names] = self._judge.judge(self._candidate(names), purpose)
                answers[names] = outcome.met and outcome.ratio <= self._goal
            return answers[names]

        return search(passes)


def mend(judge: Judge, base: Candidate, ranked: Sequence[str], costs: Mapping[str, float]) -> Candidate:
    """The cheapest passing candidate that was found, or `base` if even all of `ranked` does not pass."""
    model = judge.job.model

    def candidate(extra: frozenset[str]) -> Candidate:
        return replace(base, pins=base.pins | extra)

    def search(passes: Oracle[str]) -> frozenset[str] | None:
        kept = core.passing_prefix(ranked, passes, first=4 if judge.emulated else 1)
        if kept is None:
            return None
        kept = core.drop_groups(kept, repeats(model, kept, costs), passes)
        least_suspect_first = [name for name in reversed(ranked) if name in kept]
        dearest_first = sorted(least_suspect_first, key=costs.__getitem__, reverse=True)
        most = _MOST_SINGLE_TRIALS if judge.emulated else MOST_SINGLE_BUILDS
        if len(kept) > most:
            floor = _DEAR_SHARE * total_cost(costs, kept)
            dear = [frozenset([name]) for name in dearest_first[:most] if costs[name] >= floor]
            kept = core.drop_groups(kept, dear, passes)
        return kept if len(kept) > most else core.prune([n for n in dearest_first if n in kept], passes)

    everything = frozenset(ranked)
    inquiry = None
    try:
        best = judge.judge(candidate(everything), "everything pinned")
        if best.verdict and not best.met:
            return base
        inquiry = Inquiry(judge, candidate, MARGIN if best.ratio <= MARGIN / 2 or best.failure else 1.0)
        inquiry.outcomes[everything] = best
        if (found := inquiry.run(search, "bisect")) is not None:
            return candidate(found)
    except Spent:
        pass
    passing = [names for names, outcome in inquiry.outcomes.items() if outcome.met] if inquiry else []
    return candidate(min(passing, key=lambda names: total_cost(costs, names))) if passing else base
