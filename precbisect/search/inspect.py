"""Looking inside a real engine that misses the target."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from precbisect.errors import BuildError
from precbisect.graph.model import Model
from precbisect.search import parts
from precbisect.search.context import Context
from precbisect.search.core import Oracle
from precbisect.search.costs import pin_costs, repeats
from precbisect.search.hollow import HollowPasses
from precbisect.search.mend import Inquiry
from precbisect.signature import Tensors
from precbisect.trace.engine import EngineErrors, trace_engine
from precbisect.trials.judge import Judge, Outcome
from precbisect.trials.ledger import Spent
from precbisect.trials.tasks import Candidate


@dataclass(frozen=True)
class Inspection:
    errors: EngineErrors
    # If marking tensors as outputs mends the engine, a few that suffice.
    mending_marks: frozenset[str] = frozenset()


def inspect_engine(
    context: Context, judge: Judge, candidate: Candidate, watch: HollowPasses | None = None
) -> Inspection:
    """Trace the engine on its worst sample."""
    job, index = judge.job, judge.active[0]
    mending: list[tuple[str, ...]] = []

    def expose(marked: tuple[str, ...]) -> Sequence[Tensors]:
        traced = replace(candidate, exposed=marked)
        results = judge.collect(traced, [index])
        outcome = Outcome(traced, job.target.judge([job.measure(results[0], index)]))
        if outcome.met and not (watch and watch.check(outcome)):
            mending.append(marked)
        return results

    if not context.survey.peak:
        return Inspection(EngineErrors())
    try:
        errors = trace_engine(
            context.interpreter, context.survey, [context.samples[index]], expose, context.trace_bytes
        )
    except BuildError as error:
        context.warnings.append(f"The engine could not be traced: {error}")
        return Inspection(EngineErrors())
    try:
        marks = _narrow(context, judge, candidate, mending[0], watch) if mending else frozenset()
    except Spent:
        context.notes.append(
            "Fusion fault: the error vanishes when the engine's tensors are marked as outputs. The search "
            "ended before it found which of them matter."
        )
        return Inspection(errors)
    if marks:
        context.notes.append(_about_marks(job.model, [name for name in mending[0] if name in marks]))
    return Inspection(errors, marks)


def _about_marks(model: Model, marks: Sequence[str]) -> str:
    names = ", ".join(f"'{name}'" for name in marks)
    if len(marks) == 1:
        return (
            f"Fusion fault: the error vanishes when {names} (from '{model.producer[marks[0]].id}') is marked "
            "as an output, which stops the builder from fusing across it."
        )
    return (
        f"Fusion fault: the error vanishes when {len(marks)} tensors are marked as outputs, which stops the "
        f"builder from fusing across them: {names}."
    )


def _narrow(
    context: Context, judge: Judge, candidate: Candidate, marked: tuple[str, ...], watch: HollowPasses | None
) -> frozenset[str]:
    model = context.model
    groups = repeats(model, {model.producer[name].id for name in marked}, pin_costs(model, context.survey))
    alike = [[name for name in marked if model.producer[name].id in group] for group in groups]

    def search(passes: Oracle[str]) -> frozenset[str] | None:
        kept = parts.passing_parts(list(map(frozenset, alike)), passes, inquiry.void, first=len(alike))
        if kept is None or kept in inquiry.void:
            return None
        needed = [names for names in alike if names[0] in kept]
        return parts.trim(needed, lambda names: passes(names) and names not in inquiry.void)

    inquiry = Inquiry(judge, lambda names: replace(candidate, exposed=tuple(sorted(names))), 1.0, watch)
    return inquiry.run(search, "marked tensors") or frozenset()
