"""Running tasks on backends, side by side: in this process's threads, or on an executor's workers."""

import itertools
import queue
import threading
import uuid
from collections.abc import Callable
from concurrent import futures
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

from precbisect.common.files import write_file
from precbisect.plan.schema import Environment
from precbisect.trials.problem import Problem
from precbisect.trials.remote import Remote
from precbisect.trials.remote_worker import ProblemUnknown, release, serve
from precbisect.trials.serving import BackendSpec, Call, Server

T = TypeVar("T")
# Takes a task, its problem, its engine file and its other arguments, and returns the task's result.
RunTask = Callable[..., Any]
_POLL_SECONDS = 0.2
# For the plan's engine and the two that it is timed against. A builder can take as long to start as to build.
_STARTED_AT_ONCE = 3


def result_of(future: "futures.Future[T]", meanwhile: Callable[[], None] = lambda: None) -> T:
    """On Windows, Ctrl-C cannot interrupt a wait that has no timeout."""
    while not future.done():
        meanwhile()
        futures.wait([future], _POLL_SECONDS)
    return future.result()


@dataclass(frozen=True)
class _TaskGroup:
    """What an abort ends. A task keeps the one in which it was started."""

    server: Server
    # Remote workers keep their backends under this name.
    name: str = field(default_factory=lambda: uuid.uuid4().hex)
    stopped: "futures.Future[None]" = field(default_factory=futures.Future)


class Pool:
    environment: Environment

    def __init__(
        self, spec: BackendSpec, jobs: int, remote: Remote | None = None, are_spare: bool = False
    ) -> None:
        """`are_spare` says that the user did not ask for the jobs."""
        self.jobs, self._are_spare = jobs, are_spare
        self._remote = remote
        # No shared file system is assumed, so another machine uses its own place for temporary files.
        self._spec = replace(spec, setup=replace(spec.setup, scratch=None)) if remote else spec
        self._group = _TaskGroup(Server(spec))
        self._threads = futures.ThreadPoolExecutor(jobs, thread_name_prefix="precbisect")
        self._has_sent = False
        # Set once the latest task has its backend, or is over.
        self._assigned = threading.Event()
        self._assigned.set()
        # One entry for each job. The last one back goes out first, so successive timings share a GPU.
        self._devices: queue.LifoQueue[int | None] = queue.LifoQueue()
        for device in reversed(list(itertools.islice(itertools.cycle(spec.devices or [None]), jobs))):
            self._devices.put(device)

    @property
    def jobs_for_guesses(self) -> int:
        """A new builder takes so much longer than a warm one that waiting for its guess would lose time."""
        return self._group.server.warm_and_idle if self._are_spare else self.jobs

    def describe(self) -> Environment:
        """Check that the backend works. This comes before any task."""
        count = 1 if self._remote else min(self.jobs, _STARTED_AT_ONCE)
        starts = [self.start(lambda run: run(None, None, None)) for _ in range(count)]
        # All are waited for, or a task would start yet another builder.
        for start in starts:
            with suppress(Exception):
                result_of(start)
        if self._are_spare and 0 < len(working := [each for each in starts if not each.exception()]) < count:
            # A GPU may be short of memory, or admit one process at a time.
            starts = working
            while self.jobs > len(working):
                self._devices.get()
                self.jobs -= 1
        environment: Environment = starts[0].result()
        self.environment = environment
        return environment

    def start(self, function: Callable[[RunTask], T]) -> "futures.Future[T]":
        """Run `function` on one of the pool's threads.

        Tasks get their backends in the order of these calls, so the most urgent gets the best.
        """
        earlier, assigned = self._assigned, threading.Event()
        future = self._threads.submit(function, partial(self._run, self._group, earlier, assigned))
        future.add_done_callback(lambda _: assigned.set())
        self._assigned = assigned
        return future

    def call(self, task: Callable[..., T], problem: Problem, engine: Path | None, *arguments: Any) -> T:
        result: T = result_of(self.start(lambda run: run(task, problem, engine, *arguments)))
        return result

    def _run(
        self,
        group: _TaskGroup,
        earlier: threading.Event,
        assigned: threading.Event,
        task: Callable[..., Any] | None,
        problem: Problem | None,
        engine: Path | None,
        *arguments: Any,
    ) -> Any:
        if not self._remote:
            earlier.wait()
        call = Call(task, arguments, self._devices.get(), self.environment if task else None)
        try:
            if self._remote:
                return self._send(self._remote, group, call, problem, engine)
            return group.server.run(call, problem, engine, assigned.set)
        finally:
            self._devices.put(call.device)

    def _send(
        self, remote: Remote, group: _TaskGroup, call: Call, problem: Problem | None, engine: Path | None
    ) -> Any:
        self._has_sent = True
        stored = engine.read_bytes() if engine and engine.exists() else None
        request = partial(serve, group.name, self._spec, call, problem.key if problem else None, stored)
        # The model travels only to a worker that lacks it.
        answer = remote.call(partial(request, None), group.stopped)
        if isinstance(answer, ProblemUnknown):
            answer = remote.call(partial(request, problem), group.stopped)
        if isinstance(answer, Exception):
            raise answer
        result, built = answer
        if engine and built:
            write_file(engine, built)
        return result

    def renew(self) -> None:
        """Let the next task have a new local backend, if this one has done more than describe itself."""
        if self._group.server.is_used:
            self._group.server.close()
            self._group = replace(self._group, server=Server(self._spec))

    def abort(self) -> None:
        """End the tasks that are under way. Later ones get new backends."""
        group, self._group = self._group, _TaskGroup(Server(self._spec))
        group.stopped.set_result(None)
        group.server.close()
        if self._remote:
            self._remote.broadcast(partial(release, group.name))

    def close(self) -> None:
        """End whatever is under way. Once this returns, no thread of the pool writes anything."""
        self._threads.shutdown(wait=False, cancel_futures=True)
        try:
            self._group.stopped.set_result(None)
        except futures.InvalidStateError:
            return
        self._group.server.close()
        self._threads.shutdown()
        if self._remote and self._has_sent:
            self._remote.broadcast(partial(release, self._group.name))
