import pytest

from lrsearch.tracking import following


@pytest.fixture(autouse=True)
def _trackers_hardly_rest(monkeypatch):
    monkeypatch.setattr(following, "REST", 0.01)
    monkeypatch.setattr(following, "LONGEST_REST", 0.2)


@pytest.fixture(autouse=True)
def _loopback_needs_no_proxy(monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
