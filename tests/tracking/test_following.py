"""No tracker ends, stalls or changes a run."""

import os
import random
import signal
import threading
import time

import psutil
import pytest

from lrsearch.child_process import Isolated
from lrsearch.tracking import following
from lrsearch.tracking.following import Follower, Followers
from tests.tiny import assert_same_run
from tests.tracking import errands
from tests.tracking.helpers import SECRET, run, wait_until


@pytest.fixture
def track(monkeypatch):
    """Give runs a tracker of the test's own."""

    def install(tracker, urls=()):
        def build(study, base, fold, signal):
            return [Followers([Follower("Mine", tracker, urls)], signal)]

        monkeypatch.setattr("lrsearch.tracking.trackers.build_trackers", build)

    return install


@pytest.fixture
def hung():
    release = threading.Event()
    yield lambda story, alive: release.wait()
    release.set()


def test_an_outage_warns_once_without_its_secret_and_is_made_up_for(track, monkeypatch, capfd):
    monkeypatch.setenv("KEY", SECRET)
    calls = []

    def flaky(story, alive):
        calls.append(story)
        if len(calls) <= 3:
            raise OSError(f"{SECRET} was refused")

    track(flaky, ["db://${KEY}@host"])
    run("run", lambda count: count == 30 and wait_until(lambda: len(calls) > 3))
    warnings = [line for line in capfd.readouterr().err.splitlines() if "warning" in line]
    assert warnings == [
        "warning: Mine failed, and will catch up when it can: OSError: *** was refused"
    ]
    assert len(calls[-1].rounds) == 3 and calls[-1].summary["status"] == "finished"


def test_a_hung_tracker_is_left_behind(track, hung, monkeypatch, capfd):
    monkeypatch.setattr(following, "PATIENCE", 0.1)
    track(hung)
    assert run("run").summary["status"] == "finished"
    assert "Mine is incomplete" in capfd.readouterr().err


def test_a_slow_tracker_is_waited_for_while_it_advances(track, monkeypatch):
    monkeypatch.setattr(following, "PATIENCE", 0.4)
    done = []

    def slow(story, alive):
        for _ in range(40 if story.summary else 0):
            time.sleep(0.02)
            alive()
        done.append(story.summary)

    track(slow)
    run("run", epochs=1)
    assert done[-1]["status"] == "finished"


def test_ctrl_c_does_not_wait_for_a_hung_tracker(track, hung, monkeypatch):
    monkeypatch.setattr(following, "PATIENCE_AFTER_SIGNAL", 0.1)
    track(hung)
    began = time.monotonic()
    with pytest.raises(KeyboardInterrupt):
        run("run", lambda count: count == 30 and signal.raise_signal(signal.SIGINT))
    assert time.monotonic() - began < following.PATIENCE / 2


def test_trackers_change_no_bit():
    assert_same_run(run("plain"), run("tracked", tensorboard=True, mirror="copy"))


def test_an_isolated_function_has_its_own_generators_and_dies_when_it_hangs():
    state, isolated = random.getstate(), Isolated(errands.obey, patience=30)
    child = isolated("draw")
    assert child != os.getpid() and random.getstate() == state
    with pytest.raises(RuntimeError, match="KeyError: 'fail'"):
        isolated("fail")
    assert isolated("draw") == child
    isolated._patience = 0.1
    with pytest.raises(TimeoutError):
        isolated("hang")
    assert not psutil.pid_exists(child)
    isolated._patience = 30
    with pytest.raises(RuntimeError, match="its process ended"):
        isolated("die")
