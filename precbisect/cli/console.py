"""Printing. Results go to standard output; progress, warnings and errors go to standard error."""

import time
from collections.abc import Iterator
from contextlib import contextmanager

from rich.console import Console, RenderableType
from rich.text import Text

from precbisect.common.options import Progress
from precbisect.report import printable
from precbisect.results.progress import WarningLine


def show(renderable: RenderableType) -> None:
    Console().print(renderable)


def say(message: str, *, style: str = "", stderr: bool = False) -> None:
    Console(stderr=stderr).print(Text(printable(message), style), soft_wrap=True)


@contextmanager
def progress_display(quiet: bool) -> Iterator[Progress | None]:
    """One live line on a terminal; a line for each step in a log."""
    console, start = Console(stderr=True), time.monotonic()

    def line(message: str) -> str:
        return f"[{time.monotonic() - start:5.1f} s] {message}"

    if quiet:
        yield None
    elif console.is_terminal:
        with console.status("Loading") as status:

            def update(message: str) -> None:
                text = Text(printable(line(message)))
                (console.print if isinstance(message, WarningLine) else status.update)(text)

            yield update
    else:
        yield lambda message: say(line(message), stderr=True)
