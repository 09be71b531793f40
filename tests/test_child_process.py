import multiprocessing
import os
import random
import subprocess
from contextlib import closing

import psutil
import pytest

from lrsearch.child_process import IsolatedFunction
from tests.child_functions import perform
from tests.execution.stage import is_gone, python, wait_until


def test_an_isolated_function_has_its_own_generators_and_dies_when_it_hangs(capfd):
    state, isolated = random.getstate(), IsolatedFunction(perform, timeout=30)
    child = isolated("draw", int)
    assert child != os.getpid() and random.getstate() == state
    with pytest.raises(RuntimeError, match="KeyError: 'fail'"):
        isolated("fail", int)
    assert isolated("draw", int) == child
    isolated.timeout = 0.1
    with pytest.raises(TimeoutError):
        isolated("hang", int)
    assert not psutil.pid_exists(child)
    isolated.timeout = 30
    with pytest.raises(RuntimeError, match="its process ended"):
        isolated("die", int)
    assert "a library may print" not in "".join(capfd.readouterr())


def test_a_daemon_may_have_a_child_and_stays_a_daemon(monkeypatch):
    monkeypatch.setattr(multiprocessing.current_process(), "daemon", True)
    with closing(IsolatedFunction(perform, timeout=30)) as isolated:
        assert isolated("draw", int) != os.getpid()
    assert multiprocessing.current_process().daemon


def test_a_silent_transfer_is_given_its_time_and_counts_as_progress():
    with closing(IsolatedFunction(perform, timeout=30)) as isolated:
        isolated("draw", int)
        isolated.timeout, signs = 0.01, []
        isolated("pause", lambda: signs.append(1), busy_for=30)
    assert signs
    with pytest.raises(RuntimeError, match="has ended"):
        isolated("draw", int)


SCRIPT = """
import time
from lrsearch.child_process import IsolatedFunction
from tests.child_functions import perform

open("starts", "a").write("started")
print(IsolatedFunction(perform, timeout=60)("draw", int), flush=True)
time.sleep(60)
"""


@pytest.mark.slow
def test_a_script_needs_no_guard_and_its_child_dies_with_it(tmp_path):
    (tmp_path / "script.py").write_text(SCRIPT)
    with python("script.py", stdout=subprocess.PIPE) as process:
        child = psutil.Process(int(process.stdout.readline()))
        process.kill()
    wait_until(lambda: is_gone(child), seconds=30)
    assert (tmp_path / "starts").read_text() == "started"
