"""Running tasks on backends, side by side: in this process's threads, or on an executor's workers."""

import itertools
import queue
import uuid
from collections.abc import Callable
from concurrent import futures
from dataclasses import replace
from functools import partial
from typing import Any, TypeVar

from precbisect.plan import Environment
from precbisect.trials.remote import Remote
from precbisect.trials.shop import Errand, JobUnknown, Order, Shop, dismiss, serve
from precbisect.trials.tasks import Job

T = TypeVar("T")
_POLL_SECONDS = 0.2


def result_of(future: "futures.Future[T]") -> T:
    """On Windows, Ctrl-C cannot interrupt a wait that has no timeout."""
    while not future.done():
        futures.wait([future], _POLL_SECONDS)
    return future.result()


class Pool:
    def __init__(self, order: Order, jobs: int, remote: Remote | None = None) -> None:
        self.jobs = jobs
        self._id = uuid.uuid4().hex
        self._remote = remote
        # No shared file system is assumed, so another machine uses its own place for temporary files.
        self._order = replace(order, setup=replace(order.setup, scratch=None)) if remote else order
        self._shop = Shop(order)
        self._threads = futures.ThreadPoolExecutor(jobs, thread_name_prefix="precbisect")
        self._stopped: futures.Future[None] = futures.Future()
        self._has_sent = False
        # One entry for each job. The last one back goes out first, so successive timings share a GPU.
        self._devices: queue.LifoQueue[int | None] = queue.LifoQueue()
        for device in reversed(list(itertools.islice(itertools.cycle(order.devices or [None]), jobs))):
            self._devices.put(device)

    def describe(self) -> Environment:
        environment: Environment = result_of(self.start(self.run, None, None))
        return environment

    def start(self, function: Callable[..., T], *arguments: Any) -> "futures.Future[T]":
        """Run `function` on one of the pool's threads. Only from there may `run` be called."""
        return self._threads.submit(function, *arguments)

    def call(self, task: Callable[..., T], job: Job, *arguments: Any) -> T:
        result: T = result_of(self.start(self.run, task, job, *arguments))
        return result

    def run(self, task: Callable[..., Any] | None, job: Job | None, *arguments: Any) -> Any:
        errand = Errand(task, arguments, self._devices.get())
        try:
            return self._send(self._remote, errand, job) if self._remote else self._shop.run(errand, job)
        finally:
            self._devices.put(errand.device)

    def _send(self, remote: Remote, errand: Errand, job: Job | None) -> Any:
        self._has_sent = True
        request = partial(serve, self._id, self._order, errand, job.key if job else None)
        # The model travels only to a worker that lacks it.
        answer = remote.call(partial(request, None), self._stopped)
        if isinstance(answer, JobUnknown):
            answer = remote.call(partial(request, job), self._stopped)
        if isinstance(answer, Exception):
            raise answer
        return answer

    def renew(self) -> None:
        """Let the next task have a new local backend, if this one has done more than describe itself."""
        if self._shop.is_used:
            self._shop.close()
            self._shop = Shop(self._order)

    def close(self) -> None:
        """End whatever is under way. Once this returns, no thread of the pool writes anything."""
        self._threads.shutdown(wait=False, cancel_futures=True)
        try:
            self._stopped.set_result(None)
        except futures.InvalidStateError:
            return
        self._shop.close()
        self._threads.shutdown()
        if self._remote and self._has_sent:
            self._remote.broadcast(partial(dismiss, self._id))
