"""Calling a function on other workers: those of any Executor, or of a Dask cluster."""

import uuid
from collections.abc import Callable, Iterator
from concurrent import futures
from contextlib import contextmanager, suppress
from typing import Any

from precbisect.errors import BackendError, BuildError

CONNECT_SECONDS = 15
_BROADCAST_SECONDS = 5


class Remote:
    def __init__(self, executor: futures.Executor, jobs: int) -> None:
        self.jobs = jobs
        self._executor = executor

    def call(self, function: Callable[[], Any], stopped: "futures.Future[None]") -> Any:
        """The function's result, unless `stopped` is done first."""
        if stopped.done():
            raise BuildError("The run was stopped.")
        try:
            future = self._submit(function)
            futures.wait([future, stopped], return_when=futures.FIRST_COMPLETED)
            if not stopped.done():
                return future.result()
        except Exception as error:
            # Dask tries a lost task on other workers, and says this if they die of it too.
            if type(error).__name__ == "KilledWorker":
                raise BuildError(f"The trial killed every worker that tried it: {error}") from error
            raise BackendError(
                f"The executor cannot run trials: {type(error).__name__}: {error}. Its workers must be "
                "alive and have this release of precbisect, and it must be able to pickle any metric."
            ) from error
        future.cancel()
        raise BuildError("The run was stopped.")

    def broadcast(self, function: Callable[[], None]) -> None:
        """An Executor cannot address a worker, so this may miss some."""
        with suppress(Exception):
            futures.wait([self._submit(function) for _ in range(4 * self.jobs)], _BROADCAST_SECONDS)

    def _submit(self, function: Callable[[], Any]) -> "futures.Future[Any]":
        return self._executor.submit(_invoke, function, uuid.uuid4().hex)


def _invoke(function: Callable[[], Any], nonce: str) -> Any:
    """Dask would answer a repeated call from memory, and builds are not pure. The nonce sets each apart."""
    return function()


class _Cluster(Remote):
    def __init__(self, client: Any, jobs: int | None) -> None:
        super().__init__(client.get_executor(pure=False), jobs or sum(client.nthreads().values()))
        self._client = client

    def broadcast(self, function: Callable[[], None]) -> None:
        # This reaches busy workers too, and so ends their builds.
        with suppress(Exception):
            self._client.run(function, on_error="ignore")


@contextmanager
def connect(address: str, jobs: int | None) -> Iterator[Remote]:
    """The jobs default to the number of the cluster's threads."""
    try:
        from distributed import Client
    except ImportError as error:
        raise BackendError("A scheduler needs Dask. Run `pip install 'dask[distributed]'`.") from error
    try:
        client = Client(address, timeout=CONNECT_SECONDS, set_as_default=False)
    except (OSError, ValueError) as error:
        raise BackendError(
            f"Cannot reach a Dask scheduler at '{address}': {error}. Check the address."
        ) from error
    with client:
        try:
            client.wait_for_workers(1, timeout=CONNECT_SECONDS)
        except TimeoutError as error:
            raise BackendError(f"The Dask scheduler at '{address}' has no workers. Start one.") from error
        yield _Cluster(client, jobs)
