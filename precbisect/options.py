"""The options that travel together."""

from collections.abc import Callable, Sequence
from concurrent.futures import Executor
from dataclasses import dataclass

from precbisect.errors import OptionError
from precbisect.files import StrPath

Progress = Callable[[str], None]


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
