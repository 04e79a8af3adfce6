"""Running tasks on backends, side by side: in this process's threads, or through any Executor."""

import concurrent.futures as futures
import contextlib
import dataclasses
import itertools
import threading
import uuid
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

from precbisect.backends.base import Backend, Opener, Setup
from precbisect.errors import BuildError, OptionError, PrecbisectError
from precbisect.plan import BuildOptions, Environment
from precbisect.trials.tasks import Job

T = TypeVar("T")
_FAREWELL_SECONDS = 5


@dataclasses.dataclass(frozen=True)
class Order:
    """How to open backends, on whichever machine."""

    opener: Opener
    setup: Setup
    options: BuildOptions
    devices: Sequence[int] = ()


class _Shop:
    """One process's backends for one pool. Each serves one task at a time."""

    def __init__(self, order: Order) -> None:
        self.job: Job | None = None
        self.is_used = False
        self._order = order
        self._devices = itertools.cycle(order.devices or [None])
        self._lock = threading.Lock()
        self._opened: list[Backend] = []
        self._idle: list[tuple[Backend, Environment]] = []
        self._closed = False

    @contextlib.contextmanager
    def _borrow(self) -> Iterator[tuple[Backend, Environment]]:
        with self._lock:
            if self._closed:
                raise BuildError("The run was stopped.")
            station = self._idle.pop() if self._idle else None
            if station is None:
                backend = self._order.opener(
                    dataclasses.replace(self._order.setup, device=next(self._devices))
                )
                self._opened.append(backend)
        station = station or (backend, backend.describe(self._order.options))
        try:
            yield station
        finally:
            self._idle.append(station)

    def run(self, task: Callable[..., Any] | None, job: Job | None, arguments: Sequence[Any]) -> Any:
        with self._borrow() as (backend, environment):
            if task is None or job is None:
                return environment
            if environment != job.environment:
                raise OptionError(
                    f"The workers differ: one has {job.environment.gpu} with {job.environment.versions}, another "
                    f"{environment.gpu} with {environment.versions}. A proof holds for one kind, so search on one "
                    "kind at a time, and carry the plan over with --from-plan."
                )
            self.is_used = True
            return task(backend, job, *arguments)

    def close(self) -> None:
        with self._lock:
            self._closed = True
        for backend in self._opened:
            backend.close()


# The shop of each pool that has sent work to this process.
_SHOPS: dict[str, _Shop] = {}


class _JobUnknown:
    """The answer of a worker that has not been sent the model yet."""


def _serve(
    pool: str, order: Order, task: Any, key: str | None, job: Job | None, arguments: Sequence[Any]
) -> Any:
    shop = _SHOPS.setdefault(pool, _Shop(order))
    job = shop.job if shop.job and shop.job.key == key else job
    if key and job is None:
        return _JobUnknown()
    shop.job = job or shop.job
    try:
        return shop.run(task, job, arguments)
    except PrecbisectError as error:
        # Returned, so that the cluster does not log it as a fault of its own.
        return error


def _dismiss(pool: str) -> None:
    if shop := _SHOPS.pop(pool, None):
        shop.close()


class Pool:
    def __init__(self, order: Order, jobs: int, executor: futures.Executor | None = None) -> None:
        self.jobs = jobs
        self._id = uuid.uuid4().hex
        self._executor = executor
        # No shared file system is assumed, so another machine uses its own place for temporary files.
        self._order = (
            dataclasses.replace(order, setup=dataclasses.replace(order.setup, scratch=None))
            if executor
            else order
        )
        self._shop = _Shop(order)
        self._threads = futures.ThreadPoolExecutor(jobs, thread_name_prefix="precbisect")
        self._started: list[futures.Future[Any]] = []

    def describe(self) -> Environment:
        environment: Environment = self.start(self.run, None, None).result()
        return environment

    def start(self, function: Callable[..., T], *arguments: Any) -> "futures.Future[T]":
        """Run `function` on one of the pool's threads. Only from there may `run` be called."""
        self._started = [future for future in self._started if not future.done()]
        self._started.append(self._threads.submit(function, *arguments))
        return self._started[-1]

    def call(self, task: Callable[..., T], job: Job, *arguments: Any) -> T:
        result: T = self.start(self.run, task, job, *arguments).result()
        return result

    def run(self, task: Callable[..., Any] | None, job: Job | None, *arguments: Any) -> Any:
        if self._executor is None:
            return self._shop.run(task, job, arguments)
        # The model travels only to a worker that lacks it.
        for payload in (None, job):
            try:
                key = job.key if job else None
                answer = self._executor.submit(
                    _serve, self._id, self._order, task, key, payload, arguments
                ).result()
            except Exception as error:
                raise BuildError(f"The executor lost a task: {type(error).__name__}: {error}") from error
            if isinstance(answer, PrecbisectError):
                raise answer
            if not isinstance(answer, _JobUnknown):
                break
        return answer

    def renew(self) -> None:
        """Let the next task have a new local backend, if this one has done more than describe itself."""
        if self._shop.is_used:
            self._shop.close()
            self._shop = _Shop(self._order)

    def drain(self) -> None:
        """Wait until nothing runs."""
        futures.wait([future for future in self._started if not future.cancel()])

    def close(self) -> None:
        self._threads.shutdown(wait=False, cancel_futures=True)
        self._shop.close()
        if self._executor:
            # An Executor cannot address a worker. One that is missed keeps its backends until it exits.
            with contextlib.suppress(Exception):
                farewells = [self._executor.submit(_dismiss, self._id) for _ in range(4 * self.jobs)]
                futures.wait(farewells, _FAREWELL_SECONDS)
        else:
            self.drain()
