"""The main job: trace, pin, prove, deliver."""

from collections.abc import Sequence
from typing import Any

from precbisect.api.arguments import PlanLike, ShapesLike, load_arguments, load_planned
from precbisect.api.result import Result, deliver
from precbisect.explain.result import explain
from precbisect.files import StrPath
from precbisect.options import Limits, Plugins, Progress, Trtexec, Workers
from precbisect.plan import BuildOptions
from precbisect.search import stages
from precbisect.targets import TargetLike
from precbisect.trials.run import RunOptions


def find_culprit_layers(
    onnx_path: Any,
    inputs: Any = None,
    *,
    target: TargetLike = None,
    backend: str = "auto",
    min_shapes: ShapesLike = None,
    opt_shapes: ShapesLike = None,
    max_shapes: ShapesLike = None,
    force_fp32: Sequence[str] = (),
    force_fp16: Sequence[str] = (),
    from_plan: PlanLike | None = None,
    accept_retrained: bool = False,
    measure_latency: bool = True,
    rewrites: bool = True,
    build: BuildOptions | None = None,
    limits: Limits | None = None,
    plugins: Plugins | None = None,
    workers: Workers | None = None,
    trtexec: Trtexec | None = None,
    work_dir: StrPath | None = None,
    progress: Progress | None = None,
) -> Result:
    """Find the nodes that break a model in FP16, and pin them to FP32 until the target is met.

    `onnx_path` is a path, an `onnx.ModelProto` or a `gs.Graph`. Without `inputs`, the samples are
    synthetic. The default target is a relative L2 error of at most 1e-2 on every float output of every
    sample. With a `work_dir`, an interrupted search resumes. docs/python-api.md has every argument.
    """
    planned = load_planned(onnx_path, from_plan, accept_retrained, build, plugins, rewrites)
    given = load_arguments(planned, inputs, target, (min_shapes, opt_shapes, max_shapes))
    start, wishes = planned.forcing(force_fp32, force_fp16), stages.Wishes(measure_latency, rewrites)
    with given.open(
        RunOptions(backend, limits, plugins, workers, work_dir, progress, trtexec), hold_out=True
    ) as run:
        traced = stages.compare(run, start)
        chosen = stages.think(run, traced, wishes)
        proved = stages.confirm(run, chosen, wishes)
        tested, held_out = stages.test_on_held_out(run, proved, wishes)
        final, latencies = stages.time_engines(run, tested, wishes)
        outcome = stages.conclude(run, final, latencies, held_out)
        return deliver(explain(outcome, given.plan, given.samples.warnings), outcome, plugins)
