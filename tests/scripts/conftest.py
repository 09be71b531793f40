import os
import sys
from pathlib import Path

import pytest

from benchmarks.scripts.forked import forking


@pytest.fixture
def forks():
    """`python` is a fork of this process, so that a launch does not wait for torch's import."""
    if sys.platform != "linux":
        pytest.skip("forks a process that has threads")
    with forking():
        yield


@pytest.fixture(autouse=True)
def _this_python(monkeypatch):
    monkeypatch.setenv("PATH", str(Path(sys.executable).parent), prepend=os.pathsep)
