"""The command that a summary ends with, made of the user's own files and options so that it can be pasted."""

import os
import re
import shlex
import shutil
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from typer import Context

from precbisect.api.result import Result
from precbisect.cli.outputs import PLAN, engine_files

# These are about the search that has just ended, and not about the model.
_ONLY_FOR_FIND = ("--out", "--accept-retrained", "--max-trials", "--max-builds", "--max-seconds")
_PLAIN_ON_WINDOWS = re.compile(r"[\w.:/\\=+-]+")
# No quoting keeps these as text in both cmd and PowerShell.
_ACTIVE_ON_WINDOWS = re.compile('["$%`\u201c-\u201e]')


def after_find(context: Context, result: Result, model: Path, out: Path) -> str:
    """`context` is that of the `find` command which gave the result."""
    if (command := result.next_command) is None:
        return ""
    root: Any = context.find_root().command
    accepted = {each.name for each in root.commands[command.name].params}
    is_find, plan = command.name == "find", str(out / PLAN)
    replaced = {*command.added, *command.dropped, *(() if is_find else _ONLY_FOR_FIND)}
    words = [command.name, str(model), *[plan] * (command.name in ("verify", "export"))]
    for option in context.command.params:
        is_kept = option.name in accepted and replaced.isdisjoint((*option.opts, *option.secondary_opts))
        if is_kept and option.param_type_name == "option":
            value = context.params[option.name or ""]
            # Only `find` takes several hosts.
            words += _as_given(
                option, value[:1] if value and option.name == "host" and not is_find else value
            )
    if command.name == "verify":
        words += ["--engine", str(out / next(iter(engine_files(result))))]
    elif command.name == "export":
        words += ["--out", str(out / "export")]
    elif command.name == "reduce":
        words += [*["--plan", plan] * ("--fp32" not in command.added), "--out", str(out / "reduced")]
    return typed([*words, *command.added])


def _as_given(option: Any, value: Any) -> Iterator[str]:
    if value in (None, option.default, str(option.default)):
        return
    if option.is_flag:
        yield (option.opts if value else option.secondary_opts)[0]
        return
    for each in value if option.multiple else [value]:
        yield from (option.opts[0], str(each))


def typed(arguments: Sequence[str]) -> str:
    """With the program as it was started. Empty if the shell would not read a word back as it is."""
    started = sys.argv[0]
    program = [sys.executable, "-m", "precbisect"] if Path(started).name == "__main__.py" else [started]
    name = Path(program[0]).name
    if (found := shutil.which(name)) and Path(found).parent == Path(program[0]).parent:
        program[0] = name
    words = [*program, *arguments]
    if not all(word.isprintable() for word in words):
        return ""
    return _for_windows(words) if os.name == "nt" else shlex.join(words)


def _for_windows(words: Sequence[str]) -> str:
    if any(map(_ACTIVE_ON_WINDOWS.search, words)):
        return ""
    return " ".join(word if _PLAIN_ON_WINDOWS.fullmatch(word) else f'"{word}"' for word in words)
