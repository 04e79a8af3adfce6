"""`precbisect trace` and `precbisect verify`."""

import json
import math
from pathlib import Path
from typing import Annotated, Any

from pydantic import TypeAdapter
from typer import Exit, Option

from precbisect.api.trace import trace_layers
from precbisect.api.verify import Verification, verify_plan
from precbisect.cli import flags
from precbisect.cli.console import progress_display, say, show
from precbisect.common.files import protect, require_writable, write_file
from precbisect.common.spelling import number
from precbisect.explain import phrases
from precbisect.report import trace_csv, trace_table
from precbisect.samples.sources import sample_files

_ROWS = 200
# A decoder has two outputs for each layer, whose checks would push the verdict off the screen.
_CHECKS = 8


@flags.taking(flags.ShapeFlags, flags.BuilderFlags, flags.ResourceFlags, flags.PluginFlags)
def trace(
    model: flags.ModelPath,
    inputs: flags.Inputs = None,
    backend: flags.Backend = "auto",
    plan: Annotated[
        Path | None, Option("--plan", metavar="PLAN", help="Trace this plan, not plain FP16.")
    ] = None,
    csv: Annotated[Path | None, Option(metavar="FILE", help="Also write every layer as CSV.")] = None,
    every: Annotated[
        bool, flags.switch("--all", help=f"Print every layer, not only the {_ROWS} most suspect.")
    ] = False,
    quiet: flags.Quiet = False,
    **options: Any,
) -> None:
    """Compare FP16 with FP32, layer by layer."""
    if csv:
        require_writable(csv.parent)
        protect([model, plan, *sample_files(inputs)], [csv])
    with progress_display(quiet) as progress:
        found = trace_layers(model, inputs or None, backend=backend, plan=plan, progress=progress, **options)
    if csv:
        write_file(csv, trace_csv(found))
    show(trace_table(found, limit=None if every else _ROWS))


@flags.taking(
    flags.ShapeFlags, flags.TrtexecFlags, flags.BuilderFlags, flags.ResourceFlags, flags.PluginFlags
)
def verify(
    model: flags.ModelPath,
    plan: flags.PlanPath,
    inputs: flags.Inputs = None,
    target: flags.Targets = None,
    backend: flags.Backend = "auto",
    engine: Annotated[
        Path | None, Option(metavar="FILE", help="Test this engine instead of building one.")
    ] = None,
    runs: Annotated[
        int,
        Option(
            help="Run each engine this often, and report how far the runs differ.", callback=flags.above_zero
        ),
    ] = 1,
    builds: Annotated[
        int,
        Option(help="Build this many engines, and report how far they differ.", callback=flags.above_zero),
    ] = 1,
    rewrites: flags.Rewrites = True,
    edges: flags.Edges = None,
    state: flags.StatePairs = None,
    accept_retrained: flags.Retrained = False,
    record: Annotated[bool, flags.switch("--record", help="Save this measurement in the plan file.")] = False,
    as_json: Annotated[bool, flags.switch("--json", help="Print one JSON object.")] = False,
    quiet: flags.Quiet = False,
    **options: Any,
) -> None:
    """Test a plan, or an engine file, against the target. Exits with 1 if it misses."""
    if record and plan.is_file():
        require_writable(plan.resolve().parent)
    with progress_display(quiet or as_json) as progress:
        found = verify_plan(
            model,
            plan,
            inputs or None,
            target=target,
            backend=backend,
            engine=engine,
            runs=runs,
            builds=builds,
            rewrites=rewrites,
            edges=edges or None,
            state=flags.state_of(state),
            accept_retrained=accept_retrained,
            progress=progress,
            **options,
        )
    if record:
        found.plan.save(plan)
    if as_json:
        print(
            json.dumps(TypeAdapter(Verification).dump_python(found, mode="json", exclude={"plan"}), indent=2)
        )
    else:
        _describe(found)
    raise Exit(0 if found.target_met else 1)


def _describe(found: Verification) -> None:
    say(found.verdict, style="bold green" if found.target_met else "bold red")
    for check in found.checks[:_CHECKS]:
        say(f"Target check: {check}")
    if rest := found.checks[_CHECKS:]:
        say(f"Those are the tightest checks. --json also lists the other {len(rest):,}.")
    if found.beyond:
        say(phrases.beyond(found.beyond))
    if found.target_met:
        say(f"Margin: {found.margin:.0%} of what the target allows is left, on the tightest check.")
    elif math.isfinite(found.margin):
        say(f"Margin: none. The worst check is {1 - found.margin:.3g} times what the target allows.")
    if found.run_spread is not None:
        say(f"Run-to-run spread: the outputs differ by up to {number(found.run_spread)}.")
    if found.build_spread is not None:
        errors = ", ".join(map(number, found.build_errors))
        say(f"Build-to-build spread: {number(found.build_spread)}; the builds' errors are {errors}.")
    for note in found.notes:
        say(f"Note: {note}")
    for warning in found.warnings:
        say(f"Warning: {warning}", style="yellow", stderr=True)
    if not found.target_met:
        say("To mend the plan, run `precbisect find` with these samples, and give the plan to --from-plan.")
