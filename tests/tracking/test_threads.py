"""No tracker ends, stalls or changes a run."""

import logging
import os
import signal
import threading
import time

import pytest

from lrsearch.tracking import threads
from lrsearch.tracking.threads import Destination, TrackerThreads
from tests.tiny import assert_same_run
from tests.tracking.helpers import SECRET, run, wait_until


@pytest.fixture
def track(monkeypatch):
    """Give runs a tracker of the test's own."""

    def install(tracker, urls=()):
        def build(study, base, mirror, signal):
            return [TrackerThreads([Destination("Mine", tracker, urls)], signal)]

        monkeypatch.setattr("lrsearch.engine.launch.build_trackers", build)

    return install


@pytest.fixture
def hung():
    release = threading.Event()
    yield lambda state, alive: release.wait()
    release.set()


def test_an_outage_warns_once_without_its_secret_and_is_made_up_for(track, monkeypatch, capfd):
    monkeypatch.setenv("KEY", SECRET)
    calls = []

    def flaky(state, alive):
        calls.append(state)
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
    monkeypatch.setattr(threads, "END_TIMEOUT", 0.1)
    track(hung)
    assert run("run").summary["status"] == "finished"
    assert "Mine is incomplete" in capfd.readouterr().err


def test_a_slow_tracker_is_waited_for_while_it_advances(track, monkeypatch):
    monkeypatch.setattr(threads, "END_TIMEOUT", 0.4)
    done = []

    def slow(state, alive):
        for _ in range(25 if state.summary else 0):
            time.sleep(0.02)
            alive()
        done.append(state.summary)

    track(slow)
    run("run", epochs=1)
    assert done[-1]["status"] == "finished"


def test_ctrl_c_does_not_wait_for_a_hung_tracker(track, hung, monkeypatch):
    monkeypatch.setattr(threads, "END_TIMEOUT_AFTER_SIGNAL", 0.1)
    track(hung)
    began = time.monotonic()
    with pytest.raises(KeyboardInterrupt):
        run("run", lambda count: count == 30 and signal.raise_signal(signal.SIGINT))
    assert time.monotonic() - began < threads.END_TIMEOUT / 2


def test_trackers_change_no_bit():
    assert_same_run(run("plain"), run("tracked", tensorboard=True, mirror="copy"))


def test_a_tracked_run_leaves_loggers_and_the_environment_as_they_were():
    def look():
        loggers = map(logging.getLogger, ("", "lrsearch", "optuna", "apprise"))
        return dict(os.environ), [
            (log.level, log.disabled, [(each, list(each.filters)) for each in log.handlers])
            for log in loggers
        ]

    settings = {"tensorboard": True, "mirror": "copy", "epochs": 1}
    run("first", epochs=1, tensorboard=True)  # what libraries do when imported is theirs
    before = look()
    run("second", **settings)
    assert look() == before
    assert not any(handler.filters for handler in logging.getLogger("optuna").handlers)
