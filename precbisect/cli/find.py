"""`precbisect find` and `precbisect demo`."""

from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Annotated, Any, NoReturn

import numpy as np
from typer import Context, Exit, Option

from precbisect.api.find import find_culprit_layers
from precbisect.api.result import Result
from precbisect.cli import flags
from precbisect.cli.console import progress_display, say, show
from precbisect.cli.demo import demo_model, demo_samples
from precbisect.cli.next_command import after_find, typed
from precbisect.cli.outputs import WORK_FOLDER, output_folder, write_draft, write_outputs
from precbisect.common.files import staged, write_file
from precbisect.report import summary

_Patterns = list[str] | None


@flags.taking(
    flags.ShapeFlags,
    flags.TrtexecFlags,
    flags.BuilderFlags,
    flags.LimitFlags,
    flags.PluginFlags,
    flags.WorkerFlags,
)
def find(
    context: Context,
    model: flags.ModelPath,
    inputs: flags.Inputs = None,
    target: flags.Targets = None,
    precision: Annotated[
        str | None,
        Option(
            metavar="fp16|int8",
            help="The lowest precision to use. The default is fp16, unless the model or the plan has INT8.",
        ),
    ] = None,
    out: Annotated[
        Path, Option(metavar="DIR", help="The folder for the plan, the engine and the report.")
    ] = Path("precbisect-out"),
    backend: flags.Backend = "auto",
    quiet: flags.Quiet = False,
    force_fp32: Annotated[
        _Patterns,
        flags.search_option(
            metavar="NODES",
            help="Keep these in FP32: a node name, op type, PyTorch module or glob. Repeatable.",
        ),
    ] = None,
    force_fp16: Annotated[
        _Patterns, flags.search_option(metavar="NODES", help="Never put these in FP32. Repeatable.")
    ] = None,
    rewrites: Annotated[
        bool,
        flags.search_option(
            metavar="", help="Allow changes to the graph that leave its FP32 outputs the same."
        ),
    ] = True,
    latency: Annotated[
        bool,
        flags.search_option(
            metavar="",
            help="Time the engine against plain FP16 and FP32, and put slow FP32 nodes back in FP16 if it "
            "passes without them.",
        ),
    ] = True,
    from_plan: Annotated[
        Path | None,
        flags.plan_option(metavar="PLAN", help="Keep this plan's changes, and add what is missing."),
    ] = None,
    accept_retrained: flags.Retrained = False,
    edges: flags.Edges = None,
    state: flags.StatePairs = None,
    _trtexec_precision: flags.TrtexecPrecision = False,
    **options: Any,
) -> None:
    """Find the nodes that break a model in FP16 or INT8, cure them, and test the engine.

    Most runs need only `precbisect find model.onnx --inputs samples.npz`. It exits with 0 if the target is
    met, 1 if it is not, and 2 for bad input.
    """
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
        result = replace(result, command_line=after_find(context, result, model, out))
        say(write_outputs(result, out))
    _finish(result)


def demo(
    out: Annotated[
        Path | None, Option(metavar="DIR", help="Also write the model, samples and results.")
    ] = None,
    backend: flags.Backend = "emulator",
) -> None:
    """Try precbisect on a small model that breaks in FP16. It needs no files and no GPU."""
    model, samples = demo_model(), demo_samples()
    result = find_culprit_layers(model, samples, backend=backend)
    if out is None:
        step = "Write the demo's model, samples, plan and report to a folder."
        _finish(
            _with_step(
                result, step, ["demo", "--out", "demo", *["--backend", backend] * (backend != "emulator")]
            )
        )
    model_file, sample_file = out / "demo.onnx", out / "demo.npy"
    result = _with_step(
        result,
        "Search the same model as you would your own. With a GPU and TensorRT, this builds the engine too.",
        ["find", str(model_file), "--inputs", str(sample_file)],
    )
    with output_folder(out, None):
        write_file(model_file, model.SerializeToString())
        with staged(sample_file) as draft:
            np.save(draft, np.stack([sample["tokens"] for sample in samples]))
        say(f"{write_outputs(result, out)} The model and its samples are demo.onnx and demo.npy.")
    _finish(result)


def _with_step(result: Result, step: str, words: list[str]) -> Result:
    return replace(result, advice=(result.advice[0], step), command_line=typed(words))


def _finish(result: Result) -> NoReturn:
    show(summary(result))
    if result.command_line:
        say(f"  {result.command_line}", style="bold")
    raise Exit(0 if result.target_met else 1)
