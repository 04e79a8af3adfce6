"""The `precbisect` command. It exits with 0 if the target is met, 1 if not, and 2 for bad input."""

import io
import sys
import traceback
from typing import Annotated

import typer

from precbisect.cli.build import build
from precbisect.cli.console import say
from precbisect.cli.export import export
from precbisect.cli.find import demo, find
from precbisect.cli.flags import switch
from precbisect.cli.measure import trace, verify
from precbisect.cli.reduce import reduce
from precbisect.errors import PrecbisectError
from precbisect.version import __version__

app = typer.Typer(
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode="markdown",
    context_settings={"help_option_names": ["-h", "--help"]},
)
for _command in (demo, find, verify, export, build, trace, reduce):
    app.command()(_command)


def _print_version(wanted: bool) -> None:
    if wanted:
        say(f"precbisect {__version__}")
        raise typer.Exit


@app.callback()
def _root(
    version: Annotated[bool, switch("--version", callback=_print_version, help="Print the version.")] = False,
) -> None:
    """Find the layers that break an ONNX model in FP16 or INT8, cure them, and test the TensorRT engine.

    Start with `precbisect demo`, and then `precbisect find model.onnx --inputs samples.npz`.
    """


def main() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        # A node's name may be in a script that the console's encoding lacks.
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        app(prog_name="precbisect")
    except PrecbisectError as error:
        say(f"Error: {error}", style="red", stderr=True)
        sys.exit(2)
    except Exception:
        # Python's own status, 1, would read as "target not met".
        traceback.print_exc()
        say(
            "Error: precbisect did not expect this. Report it with the traceback above.",
            style="red",
            stderr=True,
        )
        sys.exit(2)
