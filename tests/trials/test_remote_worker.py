"""What an executor's worker keeps between calls."""

import pytest

from precbisect import BuildOptions
from precbisect.backends.base import Setup
from precbisect.backends.emulator.backend import Emulator
from precbisect.errors import BuildError
from precbisect.trials.remote_worker import Clients
from precbisect.trials.serving import BackendSpec


def test_a_pool_keeps_its_backends_until_it_is_released_and_a_late_call_opens_none():
    clients, spec = Clients(), BackendSpec(Emulator, Setup(), BuildOptions())

    def server_of(pool):
        with clients.serving(pool, spec, None) as (server, _):
            return server

    assert server_of("a") is server_of("a") is not server_of("b")
    clients.release("a")
    with pytest.raises(BuildError, match="stopped"):
        server_of("a")
    assert clients.pools() == ["b"]
    clients.release("b")
