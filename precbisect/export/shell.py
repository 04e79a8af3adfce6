"""One command as a POSIX shell script."""

import shlex
from collections.abc import Iterable


class Verbatim(str):
    """A word that the shell may expand. It never holds text from a model or a plan."""


def beside(name: str, prefix: str = "") -> Verbatim:
    """A file in the script's folder, so that the folder can be copied to another machine."""
    return Verbatim(f'{prefix}"$here/{name}"')


def script(comment: str, program: str, words: Iterable[str], no_paths: Iterable[str]) -> str:
    """The variable named after `program` can hold its path. The script's own arguments are passed on.

    Git Bash rewrites an argument that begins with a slash, unless it begins with one of `no_paths`.
    """
    quoted = [word if isinstance(word, Verbatim) else shlex.quote(word) for word in words]
    command = " \\\n  ".join([f'exec "${{{program.upper()}:-{program}}}"', *quoted, '"$@"'])
    spared = f"export MSYS2_ARG_CONV_EXCL={shlex.quote(';'.join(no_paths))}"
    return f'#!/bin/sh\n# {comment}\nhere=$(dirname -- "$0")\n{spared}\n{command}\n'
