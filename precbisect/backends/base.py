"""What every backend offers."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, ClassVar, Protocol

import numpy as np

from precbisect.common.files import StrPath
from precbisect.common.options import Limits, Plugins, Progress, require_host
from precbisect.common.signature import Array, Profile, Tensors
from precbisect.errors import BackendError, BuildError
from precbisect.graph.model import Model
from precbisect.plan.schema import BuildOptions, Environment
from precbisect.precision.typing_rules import Typing


class EmulationFailed(Exception):
    """Rounding led to a bad index or an endless loop. Unlike a failed build, this is a verdict."""


class OneOff(dict[str, Array]):
    """A feed that will not be run again, so that nothing is kept for it."""


class NotInstalled(BackendError):
    """The runtime is absent. The remedy stands apart, since another backend may serve instead."""

    def __init__(self, message: str, remedy: str = "") -> None:
        super().__init__(message)
        self.remedy = remedy


class PinsUnsupported(BuildError):
    """The runtime cannot set a layer's precision. It can still build a variant that sets none."""


@dataclass(frozen=True)
class Variant:
    """One thing to build."""

    typing: Typing
    options: BuildOptions
    profile: Profile
    # Tensors of the main graph to return as well. They block fusion, so no verdict uses them.
    exposed: tuple[str, ...] = ()
    # The range of values of each small integer input, in case the builder takes it for a shape.
    shape_values: Profile = field(default_factory=dict)


@dataclass(frozen=True)
class Setup:
    """What a backend is opened with."""

    plugins: Plugins = field(default_factory=Plugins)
    limits: Limits = field(default_factory=Limits)
    device: int | None = None
    # Where temporary model files go. None is the system's place for them.
    scratch: Path | None = None
    # For the backend `trtexec`: the program, and the SSH host that it is on.
    trtexec: StrPath | None = None
    host: str | None = None
    # Told of the builder's phases, on the thread that asked for the build.
    progress: Progress | None = field(default=None, compare=False)

    def __post_init__(self) -> None:
        if self.host is not None:
            require_host(self.host)

    def __getstate__(self) -> dict[str, Any]:
        """A callback means nothing on another machine."""
        return vars(self) | {"progress": None}


@dataclass(frozen=True, kw_only=True)
class Capabilities:
    """All that other code may know of a backend. Nothing outside `choice.py` goes by its name or class."""

    # It has `build`, and `prepare` leaves and loads engine files.
    builds_engines: bool
    # What it measures is meant for TensorRT, so ops that TensorRT cannot parse are worth a warning.
    targets_tensorrt: bool = True
    # It stays loaded between calls. One that starts afresh for each would take hours to feed state back.
    feeds_state_back: bool = True
    # A row gives the same numbers in a batch of any size, so an edge sample needs no full batch.
    is_batch_invariant: bool = False
    # It builds on this machine, so this machine's size says how many can work side by side.
    builds_here: bool = False


class Backend(Protocol):
    """Holds one variant at a time. A failure to build or run raises BuildError.

    Opening one starts nothing, so its capabilities can be read on any machine.
    """

    capabilities: ClassVar[Capabilities]

    def describe(self, options: BuildOptions) -> Environment:
        """Check that the backend works here, or raise BackendError."""

    def missing_ops(self) -> frozenset[str]:
        """Those of the ops that rewrites bring in which this runtime cannot build."""

    def remedies(self, options: BuildOptions) -> Mapping[str, BuildOptions]:
        """Other options that could mend a wrong FP32 build. Each key is a `remedies.OptionChange`."""

    def require_builder(self) -> None:
        """Raise BackendError if `build` cannot work here. Building may need less than running does."""
        if not self.capabilities.builds_engines:
            raise BackendError("This backend builds no engines.")

    def build(self, model: Model, variant: Variant, engine: Path) -> None:
        """Write the variant's engine, and do not run it."""
        raise BackendError("This backend builds no engines.")

    def prepare(self, model: Model, variant: Variant, engine: Path) -> None:
        """Load `engine` if that file exists. If not, build the variant, and leave any engine of it there."""

    def run(self, sample: Tensors) -> dict[str, Array]: ...

    def latency(self, sample: Tensors) -> float | None:
        """The median time of one run in milliseconds, or None where time means nothing."""

    def close(self) -> None: ...


# It must be picklable to reach another machine.
Opener = Callable[[Setup], Backend]


def environment_of(backend: Backend, options: BuildOptions) -> Environment:
    """Its description, with those of its capabilities that a saved proof has to tell."""
    can = backend.capabilities
    facts = {"on_engine": can.builds_engines, "feeds_state_back": can.feeds_state_back}
    return backend.describe(options).model_copy(update=facts)


def as_array(value: Any) -> Array:
    """A graph output as one array. A sequence is flattened."""
    if isinstance(value, list):
        return np.concatenate([np.ravel(item) for item in value]) if value else np.empty(0, np.float32)
    return np.asarray(value)
