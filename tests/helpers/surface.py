"""The public surface as lines of text, so that a release's can be kept and compared."""

import dataclasses
import inspect
import typing

import typer.main
from pydantic import BaseModel

import precbisect
from precbisect import errors
from precbisect.cli import app

_LITERALS = (type(None), bool, int, float, str, tuple)


def _arguments(name, function):
    for place, given in enumerate(inspect.signature(function).parameters.values()):
        if given.name.startswith("_"):
            continue
        where = "keyword" if given.kind is given.KEYWORD_ONLY else f"at {place}"
        default = f" = {given.default!r}" if isinstance(given.default, _LITERALS) else ""
        required = " required" if given.default is given.empty else ""
        yield f"{name}({given.name}) {where}{default}{required}"


def _attributes(path, annotation):
    """Every attribute that can be reached from a value of this type."""
    for inner in typing.get_args(annotation):
        yield from _attributes(path, inner)
    if inspect.isclass(annotation) and not typing.get_args(annotation):
        if issubclass(annotation, BaseModel):
            fields = {name: field.annotation for name, field in annotation.model_fields.items()}
        else:
            fields = typing.get_type_hints(annotation) if dataclasses.is_dataclass(annotation) else {}
        for name, kind in fields.items():
            if not name.startswith("_"):
                yield f"{path}.{name}"
                yield from _attributes(f"{path}.{name}", kind)


def _python():
    for name in precbisect.__all__:
        value = getattr(precbisect, name)
        yield name
        if inspect.isfunction(value):
            yield from _arguments(name, value)
            returned = typing.get_type_hints(value)["return"]
            yield from _attributes(f"{name}()", returned)
    for name in ("BuildOptions", "Limits", "Metric", "Plugins", "Workers"):
        yield from _arguments(name, getattr(precbisect, name))
    for name in ("save_onnx", "save_engine", "save_report"):
        yield from _arguments(f"Result.{name}", getattr(precbisect.Result, name))
    for name in ("load", "save"):
        yield from _arguments(f"Plan.{name}", getattr(precbisect.Plan, name))
    yield from (f"Result.{name}" for name in dir(precbisect.Result) if not name.startswith("_"))
    for name, kind in vars(errors).items():
        if inspect.isclass(kind):
            yield from (f"errors.{name} is a {base.__name__}" for base in kind.__mro__[1:-2])


def _command_line():
    root = typer.main.get_command(app)
    for name, command in {"precbisect": root, **root.commands}.items():
        for place, given in enumerate(command.params):
            if given.param_type_name == "argument":
                yield f"$ {name} {given.name} at {place}"
                continue
            takes = "" if given.is_flag else " VALUE..." if given.multiple else " VALUE"
            required = " required" if given.required else ""
            yield from (f"$ {name} {flag}{takes}{required}" for flag in (*given.opts, *given.secondary_opts))


def surface():
    return {*_python(), *_command_line()}
