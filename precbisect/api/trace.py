"""The layer-by-layer comparison alone."""

from dataclasses import replace
from typing import Any

from precbisect.api.arguments import PlanLike, ShapesLike, load_arguments, load_planned
from precbisect.api.pytorch import as_onnx
from precbisect.common.options import Limits, Plugins, Progress
from precbisect.diagnose.engine import trace_engine
from precbisect.diagnose.stats import TensorStats, collect_stats
from precbisect.diagnose.table import build_trace
from precbisect.explain import notes
from precbisect.explain.warnings import MARKS_BLOCK_FUSION, TRACE_HAS_INT8, about_trace
from precbisect.plan.schema import BuildOptions
from precbisect.results.records import Trace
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
    """Compare FP16, or the assignment that `plan` gives, with FP32 at every node."""
    model, inputs = as_onnx(model, inputs)
    planned = load_planned(model, plan, False, build, plugins).rewritten()
    # The target only puts the worst samples first, and the plan's may need a callback.
    untargeted = replace(planned, plan=planned.plan and planned.plan.model_copy(update={"target": ()}))
    given = load_arguments(untargeted, inputs, None, (min_shapes, opt_shapes, max_shapes))
    limits = replace(limits or Limits(), max_builds=_ANY_NUMBER_OF_WINDOWS, max_seconds=None)
    with given.open(RunOptions(backend, limits, plugins, progress=progress)) as run:
        emulator, assignment = run.emulator, given.candidate.assignment
        if not emulator.runner.builds and len(emulator.active) > _COMPARED_SAMPLES:
            emulator.trial(assignment, "ordering the samples", whole=True)
            emulator.put_worst_first(assignment)
        samples, typing = list(map(run.problem.feed, emulator.active)), assignment.typing(given.model)
        stats = collect_stats(
            TensorStats(run.interpreter), samples, typing, run.budget.progress, _COMPARED_SAMPLES
        )
        accumulated, local = stats.accumulated, stats.local
        warnings = [*given.samples.warnings, *notes.remarks(run.notes)]
        warnings += [TRACE_HAS_INT8] if typing.quantization else []
        if run.engine.runner.builds:
            compared = emulator.active[:_COMPARED_SAMPLES]
            errors = trace_engine(
                stats,
                samples[:_COMPARED_SAMPLES],
                lambda marked: run.engine.runner.collect(replace(assignment, exposed=marked), compared),
                limits.memory_mib << 20,
            )
            accumulated, local = errors.accumulated, errors.local
            warnings.append(MARKS_BLOCK_FUSION)
        trace = build_trace(stats, run.engine.environment, (accumulated, local, None), typing.pinned)
        return replace(trace, warnings=(*warnings, *about_trace(stats)))
