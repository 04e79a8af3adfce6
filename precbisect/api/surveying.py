"""Starting a search or a trace: plain FP16 on every sample, then the survey."""

from precbisect.api.bench import Bench
from precbisect.errors import ModelError
from precbisect.graph.precision import decide
from precbisect.search.context import Context
from precbisect.trace.survey import Survey, take_survey
from precbisect.trials.tasks import Candidate


def begin(bench: Bench, start: Candidate) -> Context:
    judge, model = bench.rehearsal, bench.interpreter.model
    context = Context(model, bench.interpreter, bench.samples, Survey(), start, bench.trace_bytes)
    # This also puts the worst samples first.
    judge.judge(context.plain_fp16, "plain FP16", whole=True, always=True)
    samples = [bench.samples[index] for index in judge.active]
    try:
        context.survey = take_survey(bench.interpreter, samples, decide(model, ()), judge.ledger.progress)
    except ModelError as error:
        if judge.emulated:
            raise
        context.warnings.append(f"There is no trace, so the search is blind and slow. {error}")
    return context
