import pytest

from lrsearch.tracking import threads


@pytest.fixture(autouse=True)
def local_trackers(monkeypatch):
    """Trackers are called often, and reach loopback servers without a proxy."""
    monkeypatch.setattr(threads, "INTERVAL", 0.01)
    monkeypatch.setattr(threads, "MAX_INTERVAL", 0.2)
    monkeypatch.setenv("no_proxy", "127.0.0.1")
