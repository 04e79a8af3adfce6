"""`precbisect find` and `precbisect demo`."""

from functools import partial
from pathlib import Path
from typing import Annotated, Any

import numpy as np
from typer import Exit, Option

from precbisect.api.find import find_culprit_layers
from precbisect.api.result import Result
from precbisect.cli import flags
from precbisect.cli.console import progress_display, say, show
from precbisect.cli.demo import demo_model, demo_samples
from precbisect.cli.outputs import WORK_FOLDER, output_folder, write_draft, write_outputs
from precbisect.common.files import staged, write_file
from precbisect.report import summary

_Patterns = list[str] | None


@flags.taking(
    flags.ShapeFlags,
    flags.BuilderFlags,
    flags.LimitFlags,
    flags.PluginFlags,
    flags.WorkerFlags,
    flags.TrtexecFlags,
)
def find(
    model: flags.ModelPath,
    inputs: flags.Inputs = None,
    target: flags.Targets = None,
    precision: Annotated[
        str | None,
        Option(
            metavar="fp16|int8", help="The lowest to use. It is fp16 unless the model or the plan has INT8."
        ),
    ] = None,
    out: Annotated[Path, Option(metavar="DIR", help="Where the results and finished trials go.")] = Path(
        "precbisect-out"
    ),
    backend: flags.Backend = "auto",
    from_plan: Annotated[Path | None, Option(metavar="PLAN", help="Start from this plan's cures.")] = None,
    accept_retrained: flags.Retrained = False,
    force_fp32: Annotated[
        _Patterns, Option(metavar="NODES", help="A node name, op type, PyTorch module or glob. Repeatable.")
    ] = None,
    force_fp16: Annotated[
        _Patterns, Option(metavar="NODES", help="The same, for nodes never to pin.")
    ] = None,
    latency: Annotated[bool, Option(help="Build and time the FP32 and FP16 engines too.")] = True,
    rewrites: flags.Rewrites = True,
    edges: flags.Edges = None,
    state: flags.StatePairs = None,
    quiet: flags.Quiet = False,
    **options: Any,
) -> None:
    """Find the nodes that break a model in FP16 or INT8, cure them, and prove the result."""
    with progress_display(quiet) as progress, output_folder(out, progress, model):
        result = find_culprit_layers(
            model,
            inputs or None,
            target=target,
            precision=precision,
            backend=backend,
            force_fp32=force_fp32 or (),
            force_fp16=force_fp16 or (),
            from_plan=from_plan,
            accept_retrained=accept_retrained,
            measure_latency=latency,
            rewrites=rewrites,
            edges=edges or None,
            state=flags.state_of(state),
            work_dir=out / WORK_FOLDER,
            progress=progress,
            on_draft=partial(write_draft, out=out),
            **options,
        )
        message = write_outputs(result, out)
    _finish(result, message)


def demo(
    out: Annotated[
        Path | None, Option(metavar="DIR", help="Also write the model, samples and results.")
    ] = None,
    backend: flags.Backend = "emulator",
) -> None:
    """Run the real search on a small broken model that is built in code."""
    model, samples = demo_model(), demo_samples()
    result = find_culprit_layers(model, samples, backend=backend)
    message = "Add --out DIR to get the plan, the mixed ONNX and the report."
    if out:
        with output_folder(out, None):
            write_file(out / "demo.onnx", model.SerializeToString())
            with staged(out / "demo.npy") as draft:
                np.save(draft, np.stack([sample["tokens"] for sample in samples]))
            message = f"{write_outputs(result, out)} The model and its samples are demo.onnx and demo.npy."
    _finish(result, message)


def _finish(result: Result, message: str) -> None:
    show(summary(result))
    say(message)
    raise Exit(0 if result.target_met else 1)
