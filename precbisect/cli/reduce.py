"""`precbisect reduce`."""

from pathlib import Path
from typing import Annotated, Any

from typer import Exit, Option

from precbisect.api.reduce import reduce_model
from precbisect.cli import flags
from precbisect.cli.console import progress_display, say
from precbisect.cli.next_command import typed

_NAMES_SHOWN = 12


@flags.taking(flags.BuilderFlags, flags.LimitFlags, flags.PluginFlags, flags.TrtexecFlags)
def reduce(
    model: flags.ModelPath,
    plan: Annotated[
        Path | None, Option("--plan", metavar="PLAN", help="Reduce this plan, not plain FP16.")
    ] = None,
    fp32: Annotated[bool, flags.switch("--fp32", help="Reduce a wrong all-FP32 engine.")] = False,
    inputs: flags.Inputs = None,
    target: flags.Targets = None,
    backend: flags.Backend = "auto",
    out: Annotated[Path, Option(metavar="DIR", help="Where the small model goes.")] = Path("precbisect-out"),
    accept_retrained: flags.Retrained = False,
    quiet: flags.Quiet = False,
    **options: Any,
) -> None:
    """Cut out a small model that still fails, with its real inputs. Exits with 1 if nothing fails."""
    with progress_display(quiet) as progress:
        found = reduce_model(
            model,
            out,
            inputs or None,
            plan=plan,
            fp32=fp32,
            target=target,
            backend=backend,
            accept_retrained=accept_retrained,
            progress=progress,
            **options,
        )
    say(found.verdict, style="bold")
    if found.fails:
        for name in found.nodes[:_NAMES_SHOWN]:
            say(f"  {name}")
        if len(found.nodes) > _NAMES_SHOWN:
            say(f"  and {len(found.nodes) - _NAMES_SHOWN} more")
        saved, samples, assignment = map(str, found.files)
        if command := typed(["verify", saved, assignment, "--inputs", samples, "--backend", backend]):
            say(f"To see it fail, run `{command}`.")
    for note in found.notes:
        say(f"Note: {note}")
    for warning in found.warnings:
        say(f"Warning: {warning}", style="yellow")
    raise Exit(0 if found.fails else 1)
