"""What each step of the search is given."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from precbisect.cures.base import Cure
from precbisect.cures.candidate import with_cures
from precbisect.diagnose.costs import grouping_by_place, pin_costs
from precbisect.diagnose.stats import TensorStats
from precbisect.precision.assignment import Assignment
from precbisect.precision.typing_rules import as_authored
from precbisect.search.moves import Moves, Names
from precbisect.search.oracles import Oracles
from precbisect.search.state import State, Update
from precbisect.trials.oracle import Oracle, Trial


@dataclass(frozen=True, eq=False)
class Attempt:
    """A state, the trial of its candidate, and the oracles that may be asked about changes to it."""

    state: State
    oracles: Oracles
    trial: Trial

    @property
    def judge(self) -> Oracle:
        return self.oracles.judge

    @property
    def assignment(self) -> Assignment:
        return self.state.assignment

    @property
    def all_pinned(self) -> Assignment:
        """FP32 with the candidate's rewrites."""
        return replace(self.state.fp32, rewrites=self.assignment.rewrites)

    @property
    def unpinned(self) -> Names:
        """The authored nodes that are still there to be pinned."""
        model, given = self.state.stats.model, self.assignment
        fixed = given.pins | given.forced_low | as_authored(model, given.typing_rules)
        return (given.model(model).pinnable & model.pinnable) - fixed

    @cached_property
    def stats(self) -> TensorStats:
        """Of the graph that the candidate runs, which its rewrites may have changed."""
        return self.oracles.stats_under(self.assignment, self.state.stats)

    def by_place(self, order: Sequence[str]) -> Callable[[Names], list[list[str]]]:
        return grouping_by_place(self.stats.model, pin_costs(self.stats), order)

    def trial_with(self, cures: Iterable[Cure], purpose: str, whole: bool = False) -> Trial:
        return self.judge.trial(with_cures(self.assignment, cures), purpose, whole=whole)

    def needed(self, moves: Moves) -> list[Cure]:
        return self.oracles.find_needed(moves, self.assignment)


Step = Callable[[Attempt], Iterable[Update]]
