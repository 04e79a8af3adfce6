"""Starting a round of the search: plain FP16 on every sample, then the survey."""

from collections.abc import Sequence

from precbisect.api.bench import Bench
from precbisect.errors import ModelError
from precbisect.graph.precision import decide
from precbisect.search.context import Context
from precbisect.trace.survey import Survey, take_survey
from precbisect.trials.tasks import Candidate


def begin(bench: Bench, start: Candidate) -> Context:
    context = Context(
        bench.interpreter.model, bench.interpreter, bench.samples, Survey(), start, bench.trace_bytes
    )
    _survey(bench, context, bench.rehearsal.active)
    return context


def admit(bench: Bench, context: Context, joining: Sequence[int], pins: frozenset[str]) -> None:
    """Let held-out samples count, and keep the pins that were found without them."""
    for judge in {bench.judge, bench.rehearsal}:
        judge.active = [*joining, *judge.active]
    context.earlier_pins = pins
    _survey(bench, context, joining)


def _survey(bench: Bench, context: Context, new: Sequence[int]) -> None:
    judge = bench.rehearsal
    # This also puts the worst samples first.
    judge.judge(context.plain_fp16, "plain FP16", whole=True, always=True)
    samples = [bench.samples[index] for index in judge.active if index in new]
    plain = decide(context.model, ())
    try:
        take_survey(bench.interpreter, samples, plain, judge.ledger.progress, survey=context.survey)
    except ModelError as error:
        if judge.emulated:
            raise
        context.survey = Survey()
        context.warnings.append(f"There is no trace, so the search is blind and slow. {error}")
