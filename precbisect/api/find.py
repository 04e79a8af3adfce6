"""The main job: trace, pin, prove, deliver."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from precbisect.api.bench import Bench, Facilities, open_bench
from precbisect.api.conclude import Conclusion, conclude
from precbisect.api.result import Result
from precbisect.api.subject import PlanLike, ShapesLike, Subject, load_planned, load_subject
from precbisect.api.surveying import admit, begin
from precbisect.errors import OptionError
from precbisect.files import StrPath
from precbisect.findings import Figures, HeldOut
from precbisect.graph.selection import select
from precbisect.options import Limits, Plugins, Progress, Workers
from precbisect.plan import BuildOptions
from precbisect.search.context import Context
from precbisect.search.prove import prove
from precbisect.search.rehearse import rehearse
from precbisect.search.speed import compare_engines
from precbisect.targets import TargetLike
from precbisect.trials.tasks import Candidate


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
    build: BuildOptions | None = None,
    limits: Limits | None = None,
    plugins: Plugins | None = None,
    workers: Workers | None = None,
    work_dir: StrPath | None = None,
    progress: Progress | None = None,
) -> Result:
    """Find the nodes that break a model in FP16, and pin them to FP32 until the target is met.

    `onnx_path` is a path, an `onnx.ModelProto` or a `gs.Graph`. Without `inputs`, the samples are
    synthetic. The default target is a relative L2 error of at most 1e-2 on every float output of every
    sample. With a `work_dir`, an interrupted search resumes. docs/python-api.md has every argument.
    """
    planned = load_planned(onnx_path, from_plan, accept_retrained, build, plugins)
    subject = load_subject(planned, inputs, target, (min_shapes, opt_shapes, max_shapes))
    start, forced = _starting_point(subject, force_fp32, force_fp16)
    facilities = Facilities(backend, limits, plugins, workers, work_dir, progress)
    with open_bench(subject, facilities, split_samples=True) as bench:
        unseen, held_out = subject.samples.held_out, None
        context = begin(bench, start)
        best, figures = _search(bench, context, measure_latency, spare_trials=1 + bool(unseen))
        if unseen:
            verdict = bench.judge.check(best, unseen, "held-out samples")
            held_out = HeldOut(len(unseen), verdict.error, joined=not verdict.met)
            if held_out.joined:
                admit(bench, context, unseen, best.pins)
                best, figures = _search(bench, context, measure_latency, spare_trials=1)
        return conclude(subject, bench, context, Conclusion(best, forced, figures, held_out, plugins))


def _search(
    bench: Bench, context: Context, measure_latency: bool, spare_trials: int
) -> tuple[Candidate, dict[str, Figures]]:
    judge, ledger = bench.judge, bench.judge.ledger
    timed = context.lightens = measure_latency and not judge.emulated
    with ledger.reserving(spare_trials):
        if timed:
            # The builder has nothing else to do while the emulator works.
            judge.prefetch([context.plain_fp16], whole=True)
        best = rehearse(context, bench.rehearsal)
    if judge.emulated:
        judge.insist(best, "proof")
        return best, {}
    if ledger.builds and ledger.limit_reached(builds=True) and context.earlier_pins:
        # No build is left for new pins, so the earlier round's engine stands.
        best = replace(best, pins=context.earlier_pins)
    # And the trace under these pins can be made while they are built.
    judge.prefetch([best], whole=True)
    context.errors_under(best)
    best = prove(context, judge, bench.rehearsal, best)
    return compare_engines(context, judge, best) if timed else (best, {})


def _starting_point(
    subject: Subject, force_fp32: Sequence[str], force_fp16: Sequence[str]
) -> tuple[Candidate, frozenset[str]]:
    """What is forced now overrides an earlier plan."""
    high, low = select(subject.model, force_fp32, low=False), select(subject.model, force_fp16, low=True)
    if both := high & low:
        raise OptionError(f"'{min(both)}' is forced to both FP32 and FP16. Narrow one of the patterns.")
    earlier = subject.candidate
    return replace(
        earlier, pins=(earlier.pins | high) - low, forced_low=(earlier.forced_low | low) - high
    ), high
