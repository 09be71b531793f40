import json
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from lrsearch.core.errors import InputError
from lrsearch.store.mirror import lease as lock
from lrsearch.store.mirror.remote import OccupiedError, Remote
from tests.tracking.conftest import local_trackers  # noqa: F401 (an autouse fixture)
from tests.tracking.helpers import run, send

LEFT_BEHIND = Path(f"copy/writer-{'0' * 32}.lock")


@pytest.fixture
def mirror(monkeypatch):
    monkeypatch.setattr(lock, "RENEW_EVERY", 0.02)
    Path("copy").mkdir()
    return Remote.at("copy", Path.cwd())


def locked(mirror):
    return lock.Lease(mirror).held("copy")


def test_a_second_machine_is_refused_while_the_first_runs(mirror):
    def second_machine():
        with locked(mirror):
            pass

    def on_step(count):
        if count == 20:
            with pytest.raises(OccupiedError, match="in use"):
                second_machine()
            refused.append(count)

    refused = []
    run("here", on_step, mirror="copy", epochs=1)
    assert refused and not list(Path("copy").glob("*.lock"))
    with locked(mirror), pytest.raises(InputError, match="is in use: a process on"):
        run("there", mirror="copy", epochs=1)
    assert not Path("there").exists()


def test_of_many_that_come_at_once_no_two_hold_it(mirror):
    barrier, holders = threading.Barrier(4), []

    def contend(_):
        barrier.wait()
        try:
            with locked(mirror):
                holders.append(1)
                time.sleep(0.02)
                count = len(holders)
                holders.pop()
                return count
        except OccupiedError:
            return 0

    with ThreadPoolExecutor(4) as pool:
        assert max(pool.map(contend, range(40))) == 1


@pytest.mark.parametrize("content", ["elsewhere", "damaged"])
def test_a_killed_machines_lock_is_taken_over_after_a_while(content, mirror, monkeypatch):
    monkeypatch.setattr(lock, "DEAD_AFTER", 0.2)
    record = json.dumps({"host": "elsewhere", "process": 1, "time": time.time() + 500})
    LEFT_BEHIND.write_text(record if content == "elsewhere" else record[:9])
    began = time.monotonic()
    with locked(mirror) as held:
        assert time.monotonic() - began >= 0.2 and mirror.names() == {held.name}


@pytest.mark.parametrize("sign", ["its process is gone", "it is old"])
def test_a_lock_that_is_surely_dead_is_taken_at_once(sign, mirror, caplog):
    with locked(mirror) as held:
        record = json.loads(Path("copy", held.name).read_text())
    with subprocess.Popen([sys.executable, "-S", "-c", ""]) as gone:
        change = {"time": 0.0} if sign == "it is old" else {"process": gone.pid}
    LEFT_BEHIND.write_text(json.dumps(record | change))
    with locked(mirror):
        assert not LEFT_BEHIND.exists() and "Waiting" not in caplog.text


def test_a_machine_that_lost_its_lock_uploads_nothing(mirror, monkeypatch):
    def take_over():
        LEFT_BEHIND.write_text('{"host": "elsewhere"}')
        for path in set(Path("copy").iterdir()) - {LEFT_BEHIND}:
            path.unlink()

    monkeypatch.setattr(lock, "RENEW_EVERY", 60)
    with pytest.raises(OccupiedError, match="'elsewhere' is writing"):
        send(run("run", epochs=1).folder, "copy", meanwhile=take_over)
    assert mirror.names() == {LEFT_BEHIND.name}
