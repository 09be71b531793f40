import json
from collections import defaultdict

import pytest

from lrsearch.execution import choice
from tests.execution.loopback import dask_cluster, torchrun
from tests.execution.stage import LastingBackend


@pytest.fixture(scope="session")
def backend():
    backend = LastingBackend(["cpu", "cpu"], threads=1)
    yield backend
    backend.end()


@pytest.fixture
def lasting_workers(backend, monkeypatch):
    """`workers=2` takes the two processes that are running already."""
    monkeypatch.setattr(choice, "ProcessBackend", lambda devices, threads: backend)


@pytest.fixture(scope="session")
def client(tmp_path_factory):
    pytest.importorskip("distributed")
    with dask_cluster(tmp_path_factory.mktemp("cluster")) as client:
        yield client


@pytest.fixture(scope="session")
def verdicts(tmp_path_factory):
    """How each check of `on_ranks.py` went, by name."""
    folder = tmp_path_factory.mktemp("ranks")
    with torchrun("-m", "tests.execution.on_ranks", cwd=folder) as process:
        _, printed = process.communicate(timeout=600)
    file = folder / "verdicts.json"
    found = json.loads(file.read_text()) if file.exists() else {}
    return defaultdict(lambda: f"it was never reached: {printed}", found)
