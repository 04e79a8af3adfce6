"""The backends that one process keeps open for a pool, on this machine or another."""

import threading
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from precbisect.backends.base import Backend, Opener, Setup, environment_of
from precbisect.common.files import scratch_folder
from precbisect.errors import BuildError, OptionError
from precbisect.plan.schema import BuildOptions, Environment
from precbisect.trials.problem import Problem

# A client that was killed says no farewell, and its backends hold GPU memory.
IDLE_SECONDS = 600.0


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


class Server:
    """Each backend serves one task at a time."""

    def __init__(self, spec: BackendSpec) -> None:
        self.is_used = False
        self._spec = spec
        self._lock = threading.Lock()
        self._opened: list[Backend] = []
        self._idle: defaultdict[int | None, list[tuple[Backend, Environment]]] = defaultdict(list)
        self._closed = False

    def run(self, call: Call, problem: Problem | None, engine: Path | None) -> Any:
        """With no `engine`, the one that is built is thrown away."""
        backend, found = entry = self._borrow(call.device)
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
                self._idle[call.device].append(entry)

    def _borrow(self, device: int | None) -> tuple[Backend, Environment]:
        with self._lock:
            if self._closed:
                raise BuildError("The run was stopped.")
            if self._idle[device]:
                return self._idle[device].pop()
            backend = self._spec.opener(replace(self._spec.setup, device=device))
            self._opened.append(backend)
        return backend, environment_of(backend, self._spec.options)

    def close(self) -> None:
        with self._lock:
            self._closed = True
        for backend in self._opened:
            backend.close()


class ProblemUnknown(Exception):
    """The answer of a worker that has not been sent the model yet."""


@dataclass
class _Client:
    """What an executor's worker keeps for one pool."""

    server: Server
    problem: Problem | None = None
    busy: int = 0
    expiry: threading.Timer | None = None


_CLIENTS: dict[str, _Client] = {}
# A call that was on its way can arrive after the farewell.
_DISMISSED: set[str] = set()
_CLIENTS_LOCK = threading.Lock()


def serve(
    pool: str, spec: BackendSpec, call: Call, key: str | None, engine: bytes | None, problem: Problem | None
) -> tuple[Any, bytes | None] | Exception:
    """Run a call in an executor's worker, which shares no files: give its answer, and any engine it built.

    A failure is returned, to tell it from the executor's own.
    """
    with _CLIENTS_LOCK:
        if pool in _DISMISSED:
            return BuildError("The run was stopped.")
        client = _CLIENTS.setdefault(pool, _Client(Server(spec)))
        client.busy += 1
        if client.expiry:
            client.expiry.cancel()
        if problem and not (client.problem and client.problem.key == key):
            client.problem = problem
        problem = client.problem
    try:
        if key and not (problem and problem.key == key):
            return ProblemUnknown()
        with scratch_folder(None) as folder:
            path = Path(folder, "model.engine")
            if engine:
                path.write_bytes(engine)
            answer = client.server.run(call, problem, path)
            return answer, path.read_bytes() if path.exists() and not engine else None
    except Exception as error:
        return error
    finally:
        with _CLIENTS_LOCK:
            client.busy -= 1
            if not client.busy and pool in _CLIENTS:
                client.expiry = threading.Timer(IDLE_SECONDS, _expire, [pool])
                client.expiry.daemon = True
                client.expiry.start()


def _expire(pool: str) -> None:
    with _CLIENTS_LOCK:
        if pool in _CLIENTS and not _CLIENTS[pool].busy:
            _CLIENTS.pop(pool).server.close()


def dismiss(pool: str) -> None:
    with _CLIENTS_LOCK:
        _DISMISSED.add(pool)
        client = _CLIENTS.pop(pool, None)
    if client:
        if client.expiry:
            client.expiry.cancel()
        client.server.close()
