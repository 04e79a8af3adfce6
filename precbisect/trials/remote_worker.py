"""What runs in an executor's worker, which shares no files with the pool that calls it."""

import threading
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from precbisect.common.files import scratch_folder
from precbisect.errors import BuildError
from precbisect.trials.problem import Problem
from precbisect.trials.serving import BackendSpec, Call, Server

# A pool whose process was killed never releases its backends, and they hold GPU memory.
IDLE_SECONDS = 600.0
# Only calls that were already on their way come after a release, so a long-lived worker can forget old ones.
_REMEMBERED_RELEASES = 1000


class ProblemUnknown(Exception):
    """The answer of a worker that has not been sent the model yet."""


@dataclass
class _Client:
    """What a worker keeps for one pool."""

    server: Server
    problem: Problem | None = None
    busy: int = 0
    expiry: threading.Timer | None = None


class Clients:
    """The pools that one worker serves, by their ids."""

    def __init__(self) -> None:
        self._open: dict[str, _Client] = {}
        self._released: deque[str] = deque(maxlen=_REMEMBERED_RELEASES)
        self._lock = threading.Lock()

    def pools(self) -> list[str]:
        with self._lock:
            return list(self._open)

    @contextmanager
    def serving(
        self, pool: str, spec: BackendSpec, problem: Problem | None
    ) -> Iterator[tuple[Server, Problem | None]]:
        """The pool's backends and the latest problem that it sent. Neither expires during the block."""
        with self._lock:
            if pool in self._released:
                raise BuildError("The run was stopped.")
            client = self._open.setdefault(pool, _Client(Server(spec)))
            client.busy += 1
            if client.expiry:
                client.expiry.cancel()
            # The emulator keeps its tensors only while it is given the very same model.
            if problem and not (client.problem and client.problem.key == problem.key):
                client.problem = problem
            problem = client.problem
        try:
            yield client.server, problem
        finally:
            with self._lock:
                client.busy -= 1
                if not client.busy and pool in self._open:
                    client.expiry = threading.Timer(IDLE_SECONDS, self._expire, [pool])
                    client.expiry.daemon = True
                    client.expiry.start()

    def release(self, pool: str) -> None:
        """Close the pool's backends, even in mid-build, and refuse its later calls."""
        with self._lock:
            if pool not in self._released:
                self._released.append(pool)
            client = self._open.pop(pool, None)
        if client:
            if client.expiry:
                client.expiry.cancel()
            client.server.close()

    def _expire(self, pool: str) -> None:
        with self._lock:
            if pool in self._open and not self._open[pool].busy:
                self._open.pop(pool).server.close()


# An Executor sends lone function calls and gives them no object that outlasts one, so this has to be the
# module's. Without it, every trial would send the model and start a runtime again, and nothing could stop a
# build. A run without an executor never touches it.
CLIENTS = Clients()


def serve(
    pool: str, spec: BackendSpec, call: Call, key: str | None, engine: bytes | None, problem: Problem | None
) -> tuple[Any, bytes | None] | Exception:
    """Give a call's answer, and any engine that it built. `key` is that of the problem that it needs.

    A failure is returned, to tell it from the executor's own.
    """
    try:
        with CLIENTS.serving(pool, spec, problem) as (server, known):
            if key and not (known and known.key == key):
                return ProblemUnknown()
            with scratch_folder(None) as folder:
                path = Path(folder, "model.engine")
                if engine:
                    path.write_bytes(engine)
                answer = server.run(call, known, path)
                return answer, path.read_bytes() if path.exists() and not engine else None
    except Exception as error:
        return error


def release(pool: str) -> None:
    """A function, since a bound method would carry the caller's own `CLIENTS` to the worker."""
    CLIENTS.release(pool)
