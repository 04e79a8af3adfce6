"""`precbisect build`."""

import warnings
from pathlib import Path
from typing import Annotated, Any

from typer import Option

from precbisect.api.build import NotRunWarning, build_engine
from precbisect.cli import flags
from precbisect.cli.console import progress_display, say
from precbisect.cli.status import exit_if_missed


@flags.taking(flags.ShapeFlags, flags.TrtexecFlags, flags.BuilderFlags, flags.PluginFlags)
def build(
    model: flags.ModelPath,
    plan: flags.PlanPath,
    out: Annotated[
        Path, Option(metavar="PATH", help="The engine file, or a folder for model.engine.")
    ] = Path("model.engine"),
    inputs: Annotated[
        list[str] | None,
        Option(metavar="PATH", help="Samples, for a model with an input that holds a shape."),
    ] = None,
    backend: Annotated[str, Option(metavar="NAME", help="auto, tensorrt or trtexec.")] = "auto",
    rewrites: flags.Rewrites = True,
    accept_retrained: flags.Retrained = False,
    quiet: flags.Quiet = False,
    **options: Any,
) -> None:
    """Build an engine from a plan, without testing it.

    Exits with 1 if the plan is known to miss its target.
    """
    path = out / "model.engine" if out.is_dir() or not out.suffix else out
    with progress_display(quiet) as progress, warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("ignore")
        warnings.simplefilter("always", NotRunWarning)
        if progress:
            progress("Building the engine")
        build_engine(
            model,
            plan,
            path,
            inputs=inputs or None,
            backend=backend,
            rewrites=rewrites,
            progress=progress,
            accept_retrained=accept_retrained,
            **options,
        )
    for warning in caught:
        say(str(warning.message))
    exit_if_missed(plan, rewrites)
