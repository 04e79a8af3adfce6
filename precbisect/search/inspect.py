"""Looking inside a real engine that misses the target."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from precbisect.errors import BuildError
from precbisect.search import core
from precbisect.search.context import Context
from precbisect.search.core import Oracle
from precbisect.search.mend import Inquiry
from precbisect.signature import Tensors
from precbisect.trace.engine import EngineErrors, trace_engine
from precbisect.trials.judge import Judge
from precbisect.trials.tasks import Candidate


@dataclass(frozen=True)
class Inspection:
    errors: EngineErrors
    # If marking tensors as outputs mends the engine, a few that suffice.
    mending_marks: frozenset[str] = frozenset()


def inspect_engine(context: Context, judge: Judge, candidate: Candidate) -> Inspection:
    """Trace the engine on its worst sample."""
    job, index = judge.job, judge.active[0]
    mending: list[tuple[str, ...]] = []

    def expose(marked: tuple[str, ...]) -> Sequence[Tensors]:
        results = judge.collect(replace(candidate, exposed=marked), [index])
        if job.target.judge([job.measure(results[0], index)]).met:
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
    marks = _narrow(judge, candidate, mending[0]) if mending else None
    if marks:
        names = ", ".join(f"'{name}' (from '{job.model.producer[name].id}')" for name in sorted(marks))
        context.notes.append(
            f"Fusion fault: the error vanishes when {names} is marked as an output, which stops the builder "
            "from fusing across it."
        )
    return Inspection(errors, marks or frozenset())


def _narrow(judge: Judge, candidate: Candidate, marked: tuple[str, ...]) -> frozenset[str] | None:
    def search(passes: Oracle[str]) -> frozenset[str] | None:
        prefix = core.passing_prefix(marked, passes, first=len(marked))
        if prefix is None:
            return None
        # The tensor that tipped the prefix is often enough alone.
        last = frozenset([marked[len(prefix) - 1]])
        return last if passes(last) else core.prune(marked[: len(prefix)], passes)

    inquiry = Inquiry(judge, lambda names: replace(candidate, exposed=tuple(sorted(names))), goal=1.0)
    return inquiry.run(search, "marked tensors")
