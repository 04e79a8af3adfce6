"""The exit status of the commands that hand a plan on without measuring it."""

from pathlib import Path

from typer import Exit

from precbisect.cli.console import say
from precbisect.plan.schema import Plan


def exit_if_missed(path: Path, rewrites: bool) -> None:
    """A plan that was edited or written by hand has no proofs of its own, and so has missed nothing."""
    plan = Plan.load(path)
    is_missed = bool(plan.own_proofs()) and not plan.target_met
    if not rewrites and (of_pins := plan.own_proofs(pin_form=True)):
        is_missed = not of_pins[-1].target_met
    if is_missed:
        say(
            f"The plan '{path}' was measured, and is not proved to meet its target. The files were written "
            "all the same. Run `precbisect find` again, and follow its last step.",
            style="bold red",
        )
        raise Exit(1)
