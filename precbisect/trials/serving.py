"""The backends that one process keeps open for a pool, on this machine or another."""

import threading
import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

from precbisect.backends.base import Backend, Opener, Setup, environment_of
from precbisect.common.files import scratch_folder
from precbisect.errors import BuildError, OptionError
from precbisect.plan.schema import BuildOptions, Environment
from precbisect.trials.problem import Problem

# Of the longest time that a builder has worked. An FP32 build takes less than this share of one in FP16.
_WARM_SHARE = 0.5


@dataclass(frozen=True)
class BackendSpec:
    """How to open backends, on whichever machine."""

    opener: Opener
    setup: Setup
    options: BuildOptions
    devices: Sequence[int] = ()


@dataclass(frozen=True)
class Call:
    """One task. With none, the backend only describes itself."""

    task: Callable[..., Any] | None
    arguments: Sequence[Any]
    device: int | None
    # What the backend must be.
    environment: Environment | None


class _Opened(NamedTuple):
    backend: Backend
    environment: Environment


class Server:
    """Each backend serves one task at a time, and of those that are idle the one that has worked longest.

    A builder compiles each kernel once, so its first build of a kind can take many times as long as its next.
    """

    def __init__(self, spec: BackendSpec) -> None:
        self.is_used = False
        self._spec = spec
        self._lock = threading.Lock()
        self._opened: list[Backend] = []
        self._idle: defaultdict[int | None, list[_Opened]] = defaultdict(list)
        self._seconds_worked: defaultdict[int, float] = defaultdict(float)
        self._closed = False

    @property
    def warm_and_idle(self) -> int:
        """How many idle backends have worked long enough to have compiled what the best one has."""
        with self._lock:
            least = _WARM_SHARE * max(self._seconds_worked.values(), default=0)
            idle = (each for entries in self._idle.values() for each in entries)
            return sum(self._seconds_worked[id(each.backend)] >= least for each in idle)

    def run(
        self,
        call: Call,
        problem: Problem | None,
        engine: Path | None,
        on_assigned: Callable[[], None] = lambda: None,
    ) -> Any:
        """With no `engine`, the one that is built is thrown away."""
        backend, found = entry = self._borrow(call.device, on_assigned)
        start = time.monotonic()
        try:
            if call.task is None or (wanted := call.environment) is None:
                return found
            if found != wanted:
                raise OptionError(
                    f"The workers differ: one has {wanted.gpu} with {wanted.versions}, "
                    f"another {found.gpu} with {found.versions}. A proof holds for one kind, so "
                    "search on one kind at a time, and carry the plan over with --from-plan."
                )
            self.is_used = True
            with scratch_folder(self._spec.setup.scratch) as folder:
                return call.task(backend, problem, engine or Path(folder, "model.engine"), *call.arguments)
        finally:
            with self._lock:
                self._seconds_worked[id(backend)] += time.monotonic() - start
                self._idle[call.device].append(entry)
                self._idle[call.device].sort(key=lambda each: self._seconds_worked[id(each.backend)])

    def _borrow(self, device: int | None, on_assigned: Callable[[], None]) -> _Opened:
        with self._lock:
            on_assigned()
            if self._closed:
                raise BuildError("The run was stopped.")
            if self._idle[device]:
                return self._idle[device].pop()
            self._opened.append(backend := self._spec.opener(replace(self._spec.setup, device=device)))
        return _Opened(backend, environment_of(backend, self._spec.options))

    def close(self) -> None:
        with self._lock:
            self._closed = True
        for backend in self._opened:
            backend.close()
