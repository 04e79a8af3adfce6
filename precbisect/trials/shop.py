"""The backends that one process keeps open for a pool, on this machine or another."""

import threading
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

from precbisect.backends.base import Backend, Opener, Setup
from precbisect.errors import BuildError, OptionError
from precbisect.plan import BuildOptions, Environment
from precbisect.trials.tasks import Job

# A client that was killed says no farewell, and its backends hold GPU memory.
IDLE_SECONDS = 600.0


@dataclass(frozen=True)
class Order:
    """How to open backends, on whichever machine."""

    opener: Opener
    setup: Setup
    options: BuildOptions
    devices: Sequence[int] = ()


@dataclass(frozen=True)
class Errand:
    """One task. With none, the backend only describes itself."""

    task: Callable[..., Any] | None
    arguments: Sequence[Any]
    device: int | None


class Shop:
    """Each backend serves one task at a time."""

    def __init__(self, order: Order) -> None:
        self.is_used = False
        self._order = order
        self._lock = threading.Lock()
        self._opened: list[Backend] = []
        self._idle: defaultdict[int | None, list[tuple[Backend, Environment]]] = defaultdict(list)
        self._closed = False

    def run(self, errand: Errand, job: Job | None) -> Any:
        backend, environment = station = self._borrow(errand.device)
        try:
            if errand.task is None or job is None:
                return environment
            if environment != job.environment:
                raise OptionError(
                    f"The workers differ: one has {job.environment.gpu} with {job.environment.versions}, "
                    f"another {environment.gpu} with {environment.versions}. A proof holds for one kind, so "
                    "search on one kind at a time, and carry the plan over with --from-plan."
                )
            self.is_used = True
            return errand.task(backend, job, *errand.arguments)
        finally:
            with self._lock:
                self._idle[errand.device].append(station)

    def _borrow(self, device: int | None) -> tuple[Backend, Environment]:
        with self._lock:
            if self._closed:
                raise BuildError("The run was stopped.")
            if self._idle[device]:
                return self._idle[device].pop()
            backend = self._order.opener(replace(self._order.setup, device=device))
            self._opened.append(backend)
        return backend, backend.describe(self._order.options)

    def close(self) -> None:
        with self._lock:
            self._closed = True
        for backend in self._opened:
            backend.close()


class JobUnknown(Exception):
    """The answer of a worker that has not been sent the model yet."""


@dataclass
class _Account:
    """What an executor's worker keeps for one pool."""

    shop: Shop
    job: Job | None = None
    busy: int = 0
    expiry: threading.Timer | None = None


_ACCOUNTS: dict[str, _Account] = {}
# An errand that was on its way can arrive after the farewell.
_DISMISSED: set[str] = set()
_ACCOUNTS_LOCK = threading.Lock()


def serve(pool: str, order: Order, errand: Errand, key: str | None, job: Job | None) -> Any:
    """Run an errand in an executor's worker. A failure is returned, to tell it from the executor's own."""
    with _ACCOUNTS_LOCK:
        if pool in _DISMISSED:
            return BuildError("The run was stopped.")
        account = _ACCOUNTS.setdefault(pool, _Account(Shop(order)))
        account.busy += 1
        if account.expiry:
            account.expiry.cancel()
        if job and not (account.job and account.job.key == key):
            account.job = job
        job = account.job
    try:
        return JobUnknown() if key and not (job and job.key == key) else account.shop.run(errand, job)
    except Exception as error:
        return error
    finally:
        with _ACCOUNTS_LOCK:
            account.busy -= 1
            if not account.busy and pool in _ACCOUNTS:
                account.expiry = threading.Timer(IDLE_SECONDS, _expire, [pool])
                account.expiry.daemon = True
                account.expiry.start()


def _expire(pool: str) -> None:
    with _ACCOUNTS_LOCK:
        if pool in _ACCOUNTS and not _ACCOUNTS[pool].busy:
            _ACCOUNTS.pop(pool).shop.close()


def dismiss(pool: str) -> None:
    with _ACCOUNTS_LOCK:
        _DISMISSED.add(pool)
        account = _ACCOUNTS.pop(pool, None)
    if account:
        if account.expiry:
            account.expiry.cancel()
        account.shop.close()
