import pytest


@pytest.fixture
def no_pin_is_free(monkeypatch):
    """Lets a small model stand in for a large one, in which no pin is taken only to widen the margin."""
    monkeypatch.setattr("precbisect.search.policy.FREE_WORK", 0)
    monkeypatch.setattr("precbisect.search.policy.FREE_SHARE", 0)
