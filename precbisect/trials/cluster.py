"""A Dask cluster as an Executor."""

from collections.abc import Iterator
from concurrent.futures import Executor
from contextlib import contextmanager

from precbisect.errors import BackendError

_CONNECT_SECONDS = 15


@contextmanager
def connect(address: str) -> Iterator[tuple[Executor, int]]:
    """Yield the executor, and how many tasks the cluster runs at once."""
    try:
        from distributed import Client
    except ImportError as error:
        raise BackendError("A scheduler needs Dask. Run `pip install 'dask[distributed]'`.") from error
    try:
        client = Client(address, timeout=_CONNECT_SECONDS, set_as_default=False)
    except (OSError, ValueError) as error:
        raise BackendError(
            f"Cannot reach a Dask scheduler at '{address}': {error}. Check the address."
        ) from error
    with client:
        try:
            client.wait_for_workers(1, timeout=_CONNECT_SECONDS)
        except TimeoutError as error:
            raise BackendError(f"The Dask scheduler at '{address}' has no workers. Start one.") from error
        # Dask would answer a repeated pure task from memory, and builds are not pure.
        yield client.get_executor(pure=False), sum(client.nthreads().values())
