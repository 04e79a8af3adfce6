"""The command line's options. Each group is declared once and shared by the commands that take it."""

import functools
import inspect
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, CallbackParam, Option

from precbisect.backends import choice
from precbisect.common.options import Limits, Plugins, Trtexec, Workers
from precbisect.errors import OptionError
from precbisect.plan.schema import BuildOptions

Command = Callable[..., None]


def _in(panel: str) -> Callable[..., Any]:
    return functools.partial(Option, rich_help_panel=panel)


# The help shows the options that have no panel first, and then the panels in the order of first use.
plan_option, search_option = _in("Starting from an earlier plan"), _in("What the search may change")
_shape, _edge = _in("Dynamic shapes"), _in("Edge cases")
_builder, _limit = _in("TensorRT's builder"), _in("Limits on time and memory")
_plugin, _worker = _in("Plugins and custom ops"), _in("Parallel trials")
_trtexec = _in("Another machine, or a local trtexec")
# Without an empty metavar, the help shows "<bool>", as if the option took a value.
switch = functools.partial(Option, metavar="")


def above_zero(param: CallbackParam, value: float | None) -> float | None:
    """The library checks this too, but its message has Python's name for the option."""
    if value is not None and not value > 0:
        raise OptionError(f"{param.opts[0]} is {value:g}. Give a number above zero.")
    return value


def _point_to_precision(is_given: bool) -> None:
    if is_given:
        raise OptionError(
            "--fp16 and --int8 are trtexec's options. Give --precision fp16 or --precision int8."
        )


_amount = functools.partial(_limit, callback=above_zero)

ModelPath = Annotated[Path, Argument(metavar="MODEL", help="The ONNX model.", show_default=False)]
PlanPath = Annotated[
    Path, Argument(metavar="PLAN", help="The plan.json that `find` wrote for it.", show_default=False)
]
Inputs = Annotated[
    list[str] | None,
    Option(
        metavar="PATH",
        help="Real inputs to test with: an .npz, .npy, .safetensors, .pb or JSON file, NAME:FILE.bin, a "
        "folder, or a loader script. Repeatable. Without it, random inputs are used.",
    ),
]
Targets = Annotated[
    list[str] | None,
    Option(
        "--target",
        metavar="SPEC",
        help="How close to FP32 the outputs must be, such as `rel_l2=1e-2`, `logits:top1=0.99` or "
        "`metrics.py:function`. Repeatable. The default is the plan's, or else 1% relative error in FP16.",
    ),
]
Backend = Annotated[
    str,
    Option(
        metavar="NAME",
        help=f"What runs the model: {', '.join(choice.names())}, or the best that works here. The emulator "
        "needs no GPU.",
    ),
]
Retrained = Annotated[
    bool,
    plan_option(
        "--accept-retrained",
        metavar="",
        help="Use the plan although the model was retrained or exported anew.",
    ),
]
Rewrites = Annotated[
    bool, switch(help="With --no-rewrites the graph stays as it is, and more nodes are kept in FP32 instead.")
]
Quiet = Annotated[bool, switch("--quiet", "-q", help="Show no progress.")]
TrtexecPrecision = Annotated[bool, switch("--fp16", "--int8", hidden=True, callback=_point_to_precision)]
_Shapes = list[str] | None


@dataclass
class ShapeFlags:
    min_shapes: Annotated[
        _Shapes, _shape(metavar="SPEC", help="The smallest input shapes, such as `ids:1x8,mask:1x8`.")
    ] = None
    opt_shapes: Annotated[_Shapes, _shape(metavar="SPEC", help="The shapes to tune the engine for.")] = None
    max_shapes: Annotated[_Shapes, _shape(metavar="SPEC", help="The largest shapes.")] = None


Edges = Annotated[
    list[str] | None,
    _edge(
        metavar="KINDS",
        help="The edge cases to make from your inputs and test too: all, none, or any of zeros, amplitudes, "
        "masks, tables, positions, shapes and state. `no-zeros` leaves one kind out.",
    ),
]
StatePairs = Annotated[
    list[str] | None,
    _edge(metavar="INPUT=OUTPUT", help="An output that you feed back as an input. Repeatable."),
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
        bool | None, _builder("--tf32/--no-tf32", metavar="", help="Allow TF32. Off unless the plan has it.")
    ] = None
    workspace_mib: Annotated[
        int | None, _builder(help="The workspace limit, in MiB.", callback=above_zero)
    ] = None
    optimization_level: Annotated[int | None, _builder(help="The optimization level, from 0 to 5.")] = None
    tactic_sources: Annotated[
        str | None, _builder(metavar="A,B", help="The tactic sources to leave on, or none.")
    ] = None
    timing_cache: Annotated[
        str | None, _builder(metavar="FILE", help="A timing cache to read, if it exists, and to write.")
    ] = None
    strongly_typed: Annotated[
        bool | None,
        _builder(
            "--strongly-typed/--weakly-typed",
            metavar="",
            help="Build from the mixed ONNX, as TensorRT 11 does.",
        ),
    ] = None
    strict_fp16: Annotated[
        bool | None,
        _builder(
            "--strict-fp16/--free-fp16",
            metavar="",
            help="Make the builder use FP16 wherever the plan allows it.",
        ),
    ] = None

    def options(self) -> BuildOptions:
        given = {name: value for name, value in vars(self).items() if value is not None}
        if self.tactic_sources is not None:
            names = (name.strip().upper() for name in self.tactic_sources.split(","))
            given["tactic_sources"] = [name for name in names if name not in ("", "NONE")]
        if self.optimization_level not in (None, *range(6)):
            raise OptionError(f"--optimization-level is {self.optimization_level}. Give 0 to 5.")
        return BuildOptions(**given)


@dataclass
class ResourceFlags:
    keyword = "limits"
    build_seconds: Annotated[float, _amount(help="Give up on one build after this time.")] = (
        Limits.build_seconds
    )
    memory_mib: Annotated[int, _amount(help="The memory for intermediate tensors, in MiB.")] = (
        Limits.memory_mib
    )

    def options(self) -> Limits:
        return Limits(**vars(self))


@dataclass
class LimitFlags(ResourceFlags):
    max_trials: Annotated[int, _amount(help="Stop after testing this many plans.")] = Limits.max_trials
    max_builds: Annotated[int, _amount(help="Stop after building this many engines.")] = Limits.max_builds
    max_seconds: Annotated[float | None, _amount(help="Stop after this time, even during a build.")] = None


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
    trtexec: Annotated[
        str | None, _trtexec(metavar="PATH", help="Where trtexec is, if it is not on PATH.")
    ] = None
    host: Annotated[
        list[str] | None,
        _trtexec(
            metavar="USER@HOST",
            help="Build and run with trtexec on this machine, over SSH. `find` takes several.",
        ),
    ] = None

    def options(self) -> Trtexec | None:
        return Trtexec(path=self.trtexec, hosts=self.host or ()) if self.trtexec or self.host else None


@dataclass
class WorkerFlags:
    keyword = "workers"
    jobs: Annotated[int | None, _worker(help="How many plans to test at once.", callback=above_zero)] = None
    devices: Annotated[str, _worker(metavar="0,1", help="The GPUs to use.", show_default=False)] = ""
    scheduler: Annotated[str | None, _worker(metavar="ADDRESS", help="Run trials on this Dask cluster.")] = (
        None
    )

    def options(self) -> Workers:
        numbers = [part.strip() for part in self.devices.split(",") if part.strip()]
        if not all(part.isdecimal() for part in numbers):
            raise OptionError(f"--devices is '{self.devices}'. Give GPU numbers, such as 0,1.")
        return Workers(jobs=self.jobs, devices=[int(part) for part in numbers], scheduler=self.scheduler)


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
