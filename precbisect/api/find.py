"""The main job: trace, pin, prove, deliver."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from precbisect.api.arguments import Arguments, PlanLike, ShapesLike, load_arguments, load_planned
from precbisect.api.beyond import FOR_INT8, KINDS, EdgesLike, with_edges
from precbisect.api.hosts import on_every_host
from precbisect.api.pytorch import as_onnx
from precbisect.api.result import Result, deliver
from precbisect.common.files import StrPath
from precbisect.common.notes import Event, note
from precbisect.common.options import Limits, Plugins, Progress, Trtexec, Workers
from precbisect.explain.result import explain
from precbisect.plan.schema import BuildOptions, Plan
from precbisect.search import stages
from precbisect.search.state import State
from precbisect.targets import TargetLike
from precbisect.trials.run import RunOptions


def find_culprit_layers(
    onnx_path: Any,
    inputs: Any = None,
    *,
    target: TargetLike = None,
    precision: str | None = None,
    backend: str = "auto",
    min_shapes: ShapesLike = None,
    opt_shapes: ShapesLike = None,
    max_shapes: ShapesLike = None,
    edges: EdgesLike = None,
    state: Mapping[str, str] | None = None,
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
    on_draft: Callable[[Result], None] | None = None,
) -> Result:
    """Find the nodes that break a model in FP16 or INT8, and cure them until the target is met.

    `onnx_path` is a path, an `onnx.ModelProto`, a `gs.Graph` or a `torch.nn.Module`.
    Without `inputs`, the samples are synthetic.
    With a `work_dir`, an interrupted search resumes. docs/python-api.md has every argument.
    """
    source, inputs = as_onnx(onnx_path, inputs)
    planned = load_planned(source, from_plan, accept_retrained, build, plugins, rewrites, to_search=True)
    options = RunOptions(backend, limits, plugins, workers, work_dir, progress, trtexec, is_search=True)
    int8 = planned.wants_int8(precision)
    options = with_edges(
        options, planned.model, planned.plan, edges, state, default=FOR_INT8 if int8 else KINDS
    )
    shapes = min_shapes, opt_shapes, max_shapes
    given = load_arguments(
        planned, inputs, target, shapes, with_room="shapes" in options.edges, for_int8=int8
    )
    given = replace(given, candidate=planned.forcing(force_fp32, force_fp16))
    search = stages.SearchOptions(measure_latency, rewrites, int8)
    if not (trtexec and trtexec.hosts[1:]):
        return _find(given, options, search, on_draft)

    def find_on(host: str, plan: Plan | None) -> Result:
        # Once INT8 has lost on one host, the others must not bring it back.
        own = replace(search, int8=int8 and (plan is None or plan.int8 is not None))
        return _find(
            given.on_host(host, plan), replace(options, trtexec=replace(trtexec, hosts=[host])), own, None
        )

    return on_every_host(find_on, trtexec.hosts)


def _find(
    given: Arguments,
    options: RunOptions,
    search: stages.SearchOptions,
    on_draft: Callable[[Result], None] | None,
) -> Result:
    def result(state: State) -> Result:
        outcome = stages.conclude(run, state)
        return deliver(explain(outcome, given.plan, given.samples.warnings), outcome, given.plugins)

    with given.open(options, hold_out=True) as run:
        traced = stages.trace_plain_fp16(run, given.candidate)
        chosen = stages.search_on_emulator(run, traced, search)
        if on_draft and run.is_on_gpu:
            on_draft(result(replace(chosen, unproved=note(Event.NOT_BUILT_YET))))
        proved = stages.prove_on_engine(run, chosen, search)
        proved = stages.try_int8(run, proved, given.candidate, search)
        proved = stages.check_held_out(run, proved, search)
        if on_draft and stages.will_time(run, proved, search):
            on_draft(result(proved))
        try:
            return result(stages.time_engines(run, proved, search))
        except KeyboardInterrupt:
            if not stages.will_time(run, proved, search):
                raise
            return result(proved.after([note(Event.INTERRUPTED)]))
