"""The options that travel together."""

import re
from collections.abc import Callable, Sequence
from concurrent.futures import Executor
from dataclasses import dataclass

from precbisect.common.files import StrPath
from precbisect.errors import OptionError

Progress = Callable[[str], None]
_HOST = re.compile(r"(?!-|.*[@/]-)[\w.@:%+/\[\]-]+")


def _require_positive(owner: object, *names: str) -> None:
    for name in names:
        value = getattr(owner, name)
        if value is not None and not value > 0:
            raise OptionError(f"{name} is {value}. Give a number above zero.")


@dataclass(frozen=True, kw_only=True)
class Limits:
    """When to stop. A search that meets a limit returns the best plan that it has proved."""

    max_trials: int = 1000
    max_builds: int = 40
    max_seconds: float | None = None
    # For one build or run. A builder that takes longer is killed, which costs one trial.
    build_seconds: float = 4 * 3600
    # For the tensors that a trace holds at once, and for those that the emulator keeps between trials.
    memory_mib: int = 1024

    def __post_init__(self) -> None:
        _require_positive(self, "max_trials", "max_builds", "max_seconds", "build_seconds", "memory_mib")


@dataclass(frozen=True, kw_only=True)
class Plugins:
    """Operators from outside the ONNX standard."""

    # Shared libraries of TensorRT plugins, and of ONNX Runtime custom ops.
    tensorrt: Sequence[StrPath] = ()
    onnxruntime: Sequence[StrPath] = ()
    # Local functions that stand for plugins, and so must not be inlined.
    functions: Sequence[str] = ()

    def __post_init__(self) -> None:
        for name in ("tensorrt", "onnxruntime", "functions"):
            if isinstance(getattr(self, name), str) or not isinstance(getattr(self, name), Sequence):
                raise OptionError(f"Plugins.{name} is a single value. Give a list.")


@dataclass(frozen=True, kw_only=True)
class Trtexec:
    """Where the backend `trtexec` finds its program."""

    # On each host, if there are any. The default is the one on PATH, or else JetPack's.
    path: StrPath | None = None
    # As ssh takes them: USER@HOST, or an alias from its configuration. With none, trtexec runs here.
    hosts: Sequence[str] = ()

    def __post_init__(self) -> None:
        if isinstance(self.hosts, str) or not isinstance(self.hosts, Sequence):
            raise OptionError("Trtexec.hosts is a single value. Give a list.")
        for number, host in enumerate(self.hosts):
            require_host(host)
            if host in self.hosts[:number]:
                raise OptionError(f"The host '{host}' is given twice. Give it once.")


def require_host(host: str) -> None:
    """ssh would take a leading dash for an option, and a ProxyCommand hands the name to a shell."""
    if not isinstance(host, str) or not _HOST.fullmatch(host):
        raise OptionError(
            f"{host!r} is no host name. Give USER@HOST or an alias from your SSH configuration, with no "
            "leading dash, spaces or shell characters."
        )


@dataclass(frozen=True, kw_only=True)
class Workers:
    """Where trials run."""

    # How many run side by side. The default is one for each device, or for each of a cluster's threads.
    jobs: int | None = None
    devices: Sequence[int] = ()
    executor: Executor | None = None
    # The address of a Dask scheduler.
    scheduler: str | None = None

    def __post_init__(self) -> None:
        _require_positive(self, "jobs")
        if self.executor is not None and self.scheduler is not None:
            raise OptionError("Both an executor and a scheduler were given. Give one of them.")
