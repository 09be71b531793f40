import multiprocessing
import os
import random
from contextlib import closing

import psutil
import pytest

from lrsearch.child_process import IsolatedFunction
from tests.child_functions import perform


def test_an_isolated_function_has_its_own_generators_and_dies_when_it_hangs(capfd):
    state, isolated = random.getstate(), IsolatedFunction(perform, timeout=30)
    child = isolated("draw")
    assert child != os.getpid() and random.getstate() == state
    with pytest.raises(RuntimeError, match="KeyError: 'fail'"):
        isolated("fail")
    assert isolated("draw") == child
    isolated.timeout = 0.1
    with pytest.raises(TimeoutError):
        isolated("hang")
    assert not psutil.pid_exists(child)
    isolated.timeout = 30
    with pytest.raises(RuntimeError, match="its process ended"):
        isolated("die")
    assert "a library may print" not in "".join(capfd.readouterr())


def test_a_daemon_may_have_a_child_and_stays_a_daemon(monkeypatch):
    monkeypatch.setattr(multiprocessing.current_process(), "daemon", True)
    with closing(IsolatedFunction(perform, timeout=30)) as isolated:
        assert isolated("draw") != os.getpid()
    assert multiprocessing.current_process().daemon
