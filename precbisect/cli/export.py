"""`precbisect export`."""

from pathlib import Path
from typing import Annotated, Any

from typer import Option

from precbisect.api.export import FORMATS, export_plan
from precbisect.cli import flags
from precbisect.cli.console import say
from precbisect.cli.status import exit_if_missed
from precbisect.export.recipe import MIXED_ONNX


@flags.taking(flags.ShapeFlags)
def export(
    model: flags.ModelPath,
    plan: flags.PlanPath,
    out: Annotated[Path, Option(metavar="DIR", help="Where the files go.")] = Path("precbisect-export"),
    formats: Annotated[
        list[str] | None,
        Option("--format", metavar="NAME", help="onnx, trtexec or polygraphy. Repeatable; all by default."),
    ] = None,
    rewrites: flags.Rewrites = True,
    accept_retrained: flags.Retrained = False,
    **options: Any,
) -> None:
    """Write a plan as files for your own build: ONNX models, and scripts for trtexec and Polygraphy.

    Exits with 1 if the plan is known to miss its target.
    """
    exported = export_plan(
        model,
        plan,
        out,
        formats=formats or FORMATS,
        rewrites=rewrites,
        accept_retrained=accept_retrained,
        **options,
    )
    names = [file.name for file in exported.files]
    say(f"Wrote {', '.join(names)} to {out}.")
    if MIXED_ONNX in names:
        say(f"{MIXED_ONNX}: {exported.verdict}")
    if names != [MIXED_ONNX]:
        say("Two builds can differ, so test the engine from these scripts with `precbisect verify --engine`.")
    for warning in exported.warnings:
        say(f"Warning: {warning}", style="yellow", stderr=True)
    exit_if_missed(plan, rewrites)
