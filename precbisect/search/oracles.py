"""Running the one search on an oracle: the emulator, a block's engine or the whole engine."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace

from precbisect.cures.base import Cure
from precbisect.cures.candidate import Candidate, with_cures
from precbisect.diagnose.measures import FP32_NOISE, severity
from precbisect.diagnose.stats import TensorStats, collect_stats
from precbisect.graph.model import Model
from precbisect.precision.assignment import Assignment
from precbisect.search import core, policy
from precbisect.search.core import Answer, Ask
from precbisect.search.moves import Moves, Names, ranked
from precbisect.search.state import State
from precbisect.targets import Verdict
from precbisect.trials.oracle import Oracle, Trial


def stayed_in_fp32(real: Verdict, emulated: Verdict) -> bool:
    """An engine this close to the reference, where the emulator is far from it, did not compute in FP16."""
    return real.error < min(policy.FP32_LIKE * severity(emulated.error), FP32_NOISE)


@dataclass(frozen=True)
class Oracles:
    """The oracle that a search asks, and the emulator that shows what strict typing would give."""

    judge: Oracle
    emulator: Oracle
    # Whether builds may be spent on a plan that has passed, to make it cheaper.
    minimizes_latency: bool = False
    # Whether the graph may be changed.
    rewrites: bool = True
    # Is told of a state that has passed and of the likely answer, whose build can then begin while the
    # emulator still checks it.
    on_likely: Callable[[State, Candidate], None] = lambda *_: None
    # What FP16 sums in these products do to this sample. No plan changes it.
    with_sums: dict[tuple[Names, int], Verdict] = field(default_factory=dict)
    _traces: dict[Model, TensorStats] = field(default_factory=dict)

    def stats_under(self, assignment: Assignment, authored: TensorStats) -> TensorStats:
        """Of the assignment's graph. A rewritten one is traced once, on the judge's worst sample."""
        model, oracle = assignment.model(authored.model), self.judge
        if model is not authored.model and authored.peak and model not in self._traces:
            empty, sample = TensorStats(authored.interpreter.on(model)), oracle.problem.feed(oracle.active[0])
            typing = assignment.typing(authored.model)
            self._traces[model] = collect_stats(empty, [sample], typing, oracle.budget.progress)
        return self._traces.get(model, authored)

    def passed_in_fp32(self, trial: Trial) -> bool:
        """A weakly typed builder may answer a pin or a mark with an FP32 engine. That shows nothing."""
        real, is_fp32 = trial.verdict, trial.assignment.pins >= self.judge.problem.model.pinnable
        if self.judge is self.emulator or is_fp32 or not (real and real.met and real.error < FP32_NOISE):
            return False
        emulated = self.emulator.trial(
            replace(trial.assignment, exposed=()), "strict typing", always=True
        ).verdict
        return emulated is not None and stayed_in_fp32(real, emulated)

    def exceeds_rounding_error(self, trial: Trial) -> bool:
        """Whether an engine errs far more than rounding and FP16 sums could make it."""
        emulated = (
            trial.verdict and self.emulator.trial(trial.assignment, "strict typing", always=True).verdict
        )
        if not (trial.verdict and emulated):
            return False
        return severity(trial.verdict.error) > max(
            policy.GROSS_FACTOR * severity(emulated.error), policy.GROSS_ERROR
        )

    def answer(self, trial: Trial, goal: float = 1.0) -> Answer:
        if trial.verdict is None or self.passed_in_fp32(trial):
            return Answer.UNRESOLVED
        holds = trial.met and trial.verdict.has_margin(goal)
        return Answer.of(holds and not self._passes_despite_large_error(trial))

    def _passes_despite_large_error(self, trial: Trial) -> bool:
        """A count of right answers can come out right while the outputs are still garbage."""
        verdict = trial.verdict
        is_garbage = verdict is not None and bool(verdict.unchecked or verdict.error > policy.GROSS_ERROR)
        return is_garbage and self.judge.problem.target.is_coarse

    def find_needed(self, moves: Moves, base: Assignment) -> list[Cure]:
        """What must be added to `base`, which has missed. Empty if nothing passed, or a limit intervened."""
        answers, oracle = {Names(): Answer.FAIL}, self.judge
        cures = {name: cure for move in moves.moves for name, cure in move.cures.items()}
        order = [Names(move.cures) for move in ranked(moves.moves)]
        most = policy.MOST_SINGLE_BUILDS if oracle.runner.builds else policy.MOST_SINGLE_TRIALS
        # A failed build may be an accident, so it is tried again, until one has failed twice.
        retries, is_cut_short = oracle.runner.builds, False

        def adding(names: Names) -> Assignment:
            return with_cures(base, (cures[name] for name in sorted(names)))

        def run(ask: Ask[str]) -> Names | None:
            return core.search(order, ask, first=moves.first, group=moves.group, most_singles=most)

        def ask(names: Names) -> Answer:
            nonlocal retries, is_cut_short
            if names not in answers and not is_cut_short:
                if (jobs := oracle.runner.pool.jobs_for_guesses) > 1:
                    oracle.prefetch(adding(each) for each in core.upcoming(run, answers, jobs))
                trial = oracle.trial(adding(names), moves.purpose)
                if trial.failure and retries:
                    trial = oracle.trial(adding(names), moves.purpose)
                    retries = not trial.failure
                answers[names], is_cut_short = self.answer(trial, moves.goal), trial.limit is not None
            return answers.get(names, Answer.UNRESOLVED)

        needed = run(ask)
        # Nothing then shows that each of these is needed. The search keeps the cheapest set that passed.
        return [] if is_cut_short and moves.group else [cures[name] for name in sorted(needed or ())]
