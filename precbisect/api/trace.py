"""The layer-by-layer comparison alone."""

from dataclasses import replace
from typing import Any

from precbisect.api.bench import Facilities, open_bench
from precbisect.api.subject import PlanLike, ShapesLike, load_planned, load_subject
from precbisect.findings import Trace
from precbisect.graph.precision import decide
from precbisect.options import Limits, Plugins, Progress
from precbisect.plan import BuildOptions
from precbisect.trace.engine import trace_engine
from precbisect.trace.survey import take_survey
from precbisect.trace.table import build_trace

_COMPARED_SAMPLES = 4
_ANY_NUMBER_OF_WINDOWS = 1 << 30


def trace_layers(
    model: Any,
    inputs: Any = None,
    *,
    backend: str = "auto",
    plan: PlanLike | None = None,
    min_shapes: ShapesLike = None,
    opt_shapes: ShapesLike = None,
    max_shapes: ShapesLike = None,
    build: BuildOptions | None = None,
    limits: Limits | None = None,
    plugins: Plugins | None = None,
    progress: Progress | None = None,
) -> Trace:
    """Compare FP16, or the mix that `plan` gives, with FP32 at every node."""
    planned = load_planned(model, plan, False, build, plugins)
    # The target only puts the worst samples first, and the plan's may need a callback.
    untargeted = replace(planned, plan=planned.plan and planned.plan.model_copy(update={"target": ()}))
    subject = load_subject(untargeted, inputs, None, (min_shapes, opt_shapes, max_shapes))
    limits = replace(limits or Limits(), max_builds=_ANY_NUMBER_OF_WINDOWS, max_seconds=None)
    with open_bench(subject, Facilities(backend, limits, plugins, progress=progress)) as bench:
        rehearsal, candidate = bench.rehearsal, subject.candidate
        if rehearsal.emulated and len(bench.samples) > _COMPARED_SAMPLES:
            rehearsal.judge(candidate, "ordering the samples", whole=True)
        samples = [bench.samples[index] for index in rehearsal.active]
        typing = decide(subject.model, candidate.pins, candidate.forced_low)
        survey = take_survey(bench.interpreter, samples, typing, rehearsal.ledger.progress, _COMPARED_SAMPLES)
        judge = bench.judge
        accumulated, local = survey.accumulated, survey.local
        warnings = [*subject.samples.warnings, *bench.notes]
        if not judge.emulated:
            compared = rehearsal.active[:_COMPARED_SAMPLES]
            errors = trace_engine(
                bench.interpreter,
                survey,
                samples[:_COMPARED_SAMPLES],
                lambda marked: judge.collect(replace(candidate, exposed=marked), compared),
                bench.trace_bytes,
            )
            accumulated, local = errors.accumulated, errors.local
            warnings.append("Marked tensors block fusion, so the plain engine may differ from this trace.")
        trace = build_trace(
            subject.model, survey, judge.job.environment, (accumulated, local, None), typing.pinned
        )
        return replace(trace, warnings=(*warnings, *trace.warnings))
