"""The layer-by-layer comparison alone."""

from dataclasses import replace
from typing import Any

from precbisect.api.arguments import PlanLike, ShapesLike, load_arguments, load_planned
from precbisect.explain import notes
from precbisect.explain.warnings import MARKS_BLOCK_FUSION, about_trace
from precbisect.options import Limits, Plugins, Progress
from precbisect.plan import BuildOptions
from precbisect.results import Trace
from precbisect.trace.engine import trace_engine
from precbisect.trace.survey import Survey, take_survey
from precbisect.trace.table import build_trace
from precbisect.trials.run import RunOptions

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
    planned = load_planned(model, plan, False, build, plugins).rewritten()
    # The target only puts the worst samples first, and the plan's may need a callback.
    untargeted = replace(planned, plan=planned.plan and planned.plan.model_copy(update={"target": ()}))
    given = load_arguments(untargeted, inputs, None, (min_shapes, opt_shapes, max_shapes))
    limits = replace(limits or Limits(), max_builds=_ANY_NUMBER_OF_WINDOWS, max_seconds=None)
    with given.open(RunOptions(backend, limits, plugins, progress=progress)) as run:
        emulator, mix = run.emulator, given.candidate.mix
        if not emulator.runner.builds and len(emulator.active) > _COMPARED_SAMPLES:
            emulator.trial(mix, "ordering the samples", whole=True)
        samples, typing = list(map(run.problem.feed, emulator.active)), mix.typing(given.model)
        survey = take_survey(Survey(run.interpreter), samples, typing, run.budget.progress, _COMPARED_SAMPLES)
        accumulated, local = survey.accumulated, survey.local
        warnings = [*given.samples.warnings, *notes.remarks(run.notes)]
        if run.engine.runner.builds:
            compared = emulator.active[:_COMPARED_SAMPLES]
            errors = trace_engine(
                survey,
                samples[:_COMPARED_SAMPLES],
                lambda marked: run.engine.runner.collect(replace(mix, exposed=marked), compared),
                limits.memory_mib << 20,
            )
            accumulated, local = errors.accumulated, errors.local
            warnings.append(MARKS_BLOCK_FUSION)
        trace = build_trace(survey, run.engine.environment, (accumulated, local, None), typing.pinned)
        return replace(trace, warnings=(*warnings, *about_trace(survey)))
