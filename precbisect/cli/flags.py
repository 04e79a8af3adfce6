"""The command line's options. Each group is declared once and shared by the commands that take it."""

import functools
import inspect
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

from pydantic import ValidationError
from typer import Argument, Option

from precbisect.backends import choice
from precbisect.common.options import Limits, Plugins, Trtexec, Workers
from precbisect.errors import OptionError
from precbisect.plan.schema import BuildOptions, describe_invalid

_BACKENDS = (choice.AUTO, *choice.names())

ModelPath = Annotated[Path, Argument(metavar="MODEL", help="The ONNX model.", show_default=False)]
PlanPath = Annotated[Path, Argument(metavar="PLAN", help="A plan.json for that model.", show_default=False)]
Inputs = Annotated[
    list[str] | None,
    Option(
        metavar="PATH",
        help="A folder, .npy, .npz, .safetensors, .pb, NAME:FILE.bin, JSON or loader. Repeatable.",
    ),
]
Targets = Annotated[
    list[str] | None,
    Option(
        "--target",
        metavar="SPEC",
        help="Such as rel_l2=1e-2, logits:top1=1 or metrics.py:function. Repeatable.",
    ),
]
Backend = Annotated[str, Option(metavar="NAME", help=f"{', '.join(_BACKENDS[:-1])} or {_BACKENDS[-1]}.")]
Retrained = Annotated[
    bool, Option("--accept-retrained", help="Accept other weights, or a new export of the plan's model.")
]
Rewrites = Annotated[bool, Option(help="Allow exact changes to the graph in place of pins.")]
Quiet = Annotated[bool, Option("--quiet", "-q", help="Show no progress.")]


def _in(panel: str) -> Callable[..., Any]:
    return functools.partial(Option, rich_help_panel=panel)


_shape, _builder, _limit, _plugin, _worker = map(_in, ("Shapes", "Builder", "Limits", "Plugins", "Workers"))
_beyond = _in("Beyond the samples")
_trtexec = _in("With --backend trtexec")


@dataclass
class ShapeFlags:
    min_shapes: Annotated[list[str] | None, _shape(metavar="SPEC", help="ids:1x8,mask:1x8 or ids:[1,8].")] = (
        None
    )
    opt_shapes: Annotated[list[str] | None, _shape(metavar="SPEC", help="The shapes to tune for.")] = None
    max_shapes: Annotated[list[str] | None, _shape(metavar="SPEC", help="The largest shapes.")] = None


Edges = Annotated[
    list[str] | None,
    _beyond(
        metavar="KINDS",
        help="The edge samples to try: all, none, or any of zeros, amplitudes, masks, tables, positions, "
        "shapes and state. no-zeros leaves one kind out.",
    ),
]
StatePairs = Annotated[
    list[str] | None,
    _beyond(metavar="INPUT=OUTPUT", help="An output that you feed back as an input. Repeatable."),
]


def state_of(pairs: list[str] | None) -> dict[str, str]:
    for pair in pairs or ():
        if "=" not in pair:
            raise OptionError(f"--state is '{pair}'. Write it as INPUT=OUTPUT, such as --state h=h_next.")
    return dict(pair.split("=", 1) for pair in pairs or ())


@dataclass
class BuilderFlags:
    keyword = "build"
    tf32: Annotated[
        bool | None, _builder("--tf32/--no-tf32", help="Allow TF32. Off unless the plan has it.")
    ] = None
    workspace_mib: Annotated[int | None, _builder(help="The builder's workspace limit.")] = None
    optimization_level: Annotated[int | None, _builder(help="0 to 5.")] = None
    tactic_sources: Annotated[str | None, _builder(metavar="A,B", help="The sources left on, or 'none'.")] = (
        None
    )
    timing_cache: Annotated[str | None, _builder(metavar="FILE", help="Read if it exists, then written.")] = (
        None
    )
    strongly_typed: Annotated[
        bool | None,
        _builder("--strongly-typed/--weakly-typed", help="Build from the mixed ONNX, as TensorRT 11 does."),
    ] = None
    strict_fp16: Annotated[
        bool | None, _builder("--strict-fp16/--free-fp16", help="Hold unpinned layers to FP16.")
    ] = None

    def options(self) -> BuildOptions:
        given = {name: value for name, value in vars(self).items() if value is not None}
        if self.tactic_sources is not None:
            names = (name.strip().upper() for name in self.tactic_sources.split(","))
            given["tactic_sources"] = [name for name in names if name not in ("", "NONE")]
        try:
            return BuildOptions(**given)
        except ValidationError as error:
            raise OptionError(f"A builder option is out of range: {describe_invalid(error)}.") from error


@dataclass
class ResourceFlags:
    keyword = "limits"
    build_seconds: Annotated[float, _limit(help="Kill a build that takes longer.")] = Limits.build_seconds
    memory_mib: Annotated[int, _limit(help="For traced and kept tensors.")] = Limits.memory_mib

    def options(self) -> Limits:
        return Limits(**vars(self))


@dataclass
class LimitFlags(ResourceFlags):
    max_trials: Annotated[int, _limit(help="Candidates to judge.")] = Limits.max_trials
    max_builds: Annotated[int, _limit(help="Engines to build.")] = Limits.max_builds
    max_seconds: Annotated[float | None, _limit(help="Stop after this time, in mid-build too.")] = None


@dataclass
class PluginFlags:
    keyword = "plugins"
    plugin: Annotated[list[Path] | None, _plugin(metavar="LIB", help="A TensorRT plugin library.")] = None
    custom_ops: Annotated[list[Path] | None, _plugin(metavar="LIB", help="An ONNX Runtime op library.")] = (
        None
    )
    plugin_function: Annotated[
        list[str] | None, _plugin(metavar="NAME", help="A local function that stands for a plugin.")
    ] = None

    def options(self) -> Plugins:
        return Plugins(
            tensorrt=self.plugin or (),
            onnxruntime=self.custom_ops or (),
            functions=self.plugin_function or (),
        )


@dataclass
class TrtexecFlags:
    keyword = "trtexec"
    trtexec: Annotated[str | None, _trtexec(metavar="PATH", help="The program, if it is not on PATH.")] = None
    host: Annotated[
        list[str] | None, _trtexec(metavar="USER@HOST", help="Run it there. Repeatable in find.")
    ] = None

    def options(self) -> Trtexec | None:
        return Trtexec(path=self.trtexec, hosts=self.host or ()) if self.trtexec or self.host else None


@dataclass
class WorkerFlags:
    keyword = "workers"
    jobs: Annotated[int | None, _worker(help="Trials to run side by side.")] = None
    devices: Annotated[str, _worker(metavar="0,1", help="The GPUs to use.", show_default=False)] = ""
    scheduler: Annotated[str | None, _worker(metavar="ADDRESS", help="Run trials on this Dask cluster.")] = (
        None
    )

    def options(self) -> Workers:
        numbers = [part.strip() for part in self.devices.split(",") if part.strip()]
        if not all(part.isdecimal() for part in numbers):
            raise OptionError(f"--devices is '{self.devices}'. Give GPU numbers, such as 0,1.")
        return Workers(jobs=self.jobs, devices=[int(part) for part in numbers], scheduler=self.scheduler)


Command = Callable[..., None]


def taking(*groups: type[Any]) -> Callable[[Command], Command]:
    """Show Typer each group's fields as options. The command gets them as the API's keyword arguments."""
    members = {group: inspect.signature(group).parameters for group in groups}

    def decorate(command: Command) -> Command:
        flat = [p for p in inspect.signature(command).parameters.values() if p.kind is not p.VAR_KEYWORD]
        flat += [p for fields in members.values() for p in fields.values()]

        @functools.wraps(command)
        def run(**given: Any) -> None:
            for group, fields in members.items():
                if keyword := getattr(group, "keyword", None):
                    given[keyword] = group(**{field: given.pop(field) for field in fields}).options()
            command(**given)

        run.__signature__ = inspect.Signature([p.replace(kind=p.KEYWORD_ONLY) for p in flat])  # type: ignore[attr-defined]
        run.__annotations__ = {p.name: p.annotation for p in flat}
        return run

    return decorate
