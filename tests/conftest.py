from functools import partial

import pytest

from precbisect import find_culprit_layers
from precbisect.backends.tensorrt.backend import RTX

# Before they are imported, so that a failed assertion in them shows its values.
pytest.register_assert_rewrite("tests.helpers")

from tests.helpers import faulty  # noqa: E402
from tests.helpers.commands import run_cli  # noqa: E402


@pytest.fixture
def no_pin_is_free(monkeypatch):
    """Lets a small model stand in for a large one, in which no pin is taken only to widen the margin."""
    monkeypatch.setattr("precbisect.search.policy.FREE_WORK", 0)
    monkeypatch.setattr("precbisect.search.policy.FREE_SHARE", 0)


@pytest.fixture
def find_on_engine(monkeypatch):
    """Search a case (a model and its samples) on a stand-in engine that has these `faulty.Faults`."""

    def run(case, faults, **options):
        faulty.install(monkeypatch, **faults)
        return find_culprit_layers(*case, backend="faulty", **options)

    return run


@pytest.fixture
def cli(monkeypatch, capsys):
    return partial(run_cli, monkeypatch, capsys)


@pytest.fixture(scope="session")
def trt():
    """TensorRT-RTX, whose parser and builder need no GPU."""
    return pytest.importorskip(RTX)
