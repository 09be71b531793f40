import json
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from itertools import pairwise
from pathlib import Path

import pytest

from lrsearch.core.errors import InputError
from lrsearch.store.mirror import lease as lock
from lrsearch.store.mirror.remote import Mirror, OccupiedError
from lrsearch.store.mirror.upload import Uploader
from lrsearch.store.reader import StoredRun
from tests.tracking.conftest import local_trackers  # noqa: F401 (an autouse fixture)
from tests.tracking.helpers import nothing, run

LEFT_BEHIND = Path(f"copy/writer-{'0' * 32}.lock")


@pytest.fixture
def mirror(monkeypatch):
    monkeypatch.setattr(lock, "RENEW_EVERY", 0.02)
    Path("copy").mkdir()
    return Mirror(str(Path("copy").absolute()))


def test_a_second_machine_is_refused_while_the_first_runs(mirror):
    def second_machine():
        with lock.locked(mirror, "copy"):
            pass

    def on_step(count):
        if count == 20:
            with pytest.raises(OccupiedError, match="in use"):
                second_machine()
            refused.append(count)

    refused = []
    run("here", on_step, mirror="copy", epochs=1)
    assert refused and not list(Path("copy").glob("*.lock"))
    with lock.locked(mirror, "copy"), pytest.raises(InputError, match="is in use: a process on"):
        run("there", mirror="copy", epochs=1)
    assert not Path("there").exists()


def test_of_many_that_come_at_once_no_two_hold_it(mirror):
    barrier, holders = threading.Barrier(4), []

    def contend(_):
        barrier.wait()
        try:
            with lock.locked(mirror, "copy"):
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
    with lock.locked(mirror, "copy") as held:
        assert time.monotonic() - began >= 0.2 and mirror.names() == {held.lock}


@pytest.mark.parametrize("sign", ["its process is gone", "it is old"])
def test_a_lock_that_is_surely_dead_is_taken_at_once(sign, mirror, caplog):
    with lock.locked(mirror, "copy") as held:
        record = json.loads(Path("copy", held.lock).read_text())
    with subprocess.Popen([sys.executable, "-S", "-c", ""]) as gone:
        change = {"time": 0.0} if sign == "it is old" else {"process": gone.pid}
    LEFT_BEHIND.write_text(json.dumps(record | change))
    with lock.locked(mirror, "copy"):
        assert not LEFT_BEHIND.exists() and "Waiting" not in caplog.text


def test_a_machine_that_lost_its_lock_uploads_nothing(mirror):
    stored = StoredRun.read(run("run", epochs=1).folder)
    with lock.locked(mirror, "copy") as held:
        LEFT_BEHIND.write_text('{"host": "elsewhere"}')
        Path("copy", held.lock).unlink(missing_ok=True)
        with pytest.raises(OccupiedError, match="'elsewhere' is writing"):
            Uploader(held).send(stored, nothing)
    assert mirror.names() == {LEFT_BEHIND.name}


@pytest.mark.slow
def test_a_slow_upload_to_s3_shows_that_it_is_alive(monkeypatch, tmp_path):
    class SlowBucket(BaseHTTPRequestHandler):
        protocol_version = "HTTP/1.1"

        def do_PUT(self):
            for _ in range(10):
                self.rfile.read(100_000)
                time.sleep(0.3)
            self.send_response(200)
            self.send_header("Content-Length", "0")
            self.end_headers()
            signs.append(time.monotonic())

    Path("weights").write_bytes(bytes(1_000_000))
    with ThreadingHTTPServer(("127.0.0.1", 0), SlowBucket) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        endpoint = f"http://127.0.0.1:{server.server_port}"
        settings = {"EC2_METADATA_DISABLED": "true", "DEFAULT_REGION": "us-east-1"}
        settings |= dict.fromkeys(["ACCESS_KEY_ID", "SECRET_ACCESS_KEY"], "testing")
        settings |= dict.fromkeys(["CONFIG_FILE", "SHARED_CREDENTIALS_FILE"], str(tmp_path / "no"))
        settings |= dict.fromkeys(["ENDPOINT_URL", "ENDPOINT_URL_S3"], endpoint)
        for name, value in settings.items():
            monkeypatch.setenv(f"AWS_{name}", value)
        signs, s3 = [], Mirror("s3://bucket/run")
        monkeypatch.setattr("s3fs.S3FileSystem.cachable", False)  # another test's has its address
        s3.put(Path("weights"), "best.pt", lambda: signs.append(time.monotonic()))
        server.shutdown()
    assert signs[-1] - signs[0] > 3 and max(b - a for a, b in pairwise(signs)) < 2
