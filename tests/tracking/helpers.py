"""Runs to track, and loopback servers to report to."""

import json
import socket
import threading
import time
from contextlib import closing, contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest

from lrsearch.analysis.summary import summarize
from lrsearch.core.protocols import RunStart
from lrsearch.core.trackers import RunState
from lrsearch.store.mirror import Uploader, remote_of
from lrsearch.store.mirror.lease import Lease
from lrsearch.store.reader import StoredRun
from tests.tiny import greedy, make_task

SECRET = "s3cr3t-Of-The-Test"


def nothing():
    pass


def final_state(folder, sample=None):
    """A run's last state, as if one process had played all of it."""
    run = StoredRun.read(folder)
    rounds = tuple(commit.round for commit in run.commits)
    return RunState(RunStart(folder, run.info, run.study, (), sample), rounds, None, summarize(run))


def send(folder, mirror, meanwhile=nothing):
    """Upload a folder as its run would."""
    remote, state = remote_of(mirror, Path.cwd()), final_state(Path(folder))
    with (
        Lease(remote).held(mirror) as lease,
        closing(Uploader(remote, lease, Path(folder))) as uploader,
    ):
        uploader.run_started(state.opening)
        meanwhile()
        uploader(state, nothing)


def watched(on_step):
    """A task that calls `on_step` with the number of training steps that it has been asked for."""
    task = make_task(dropout=0.1)
    count = 0

    def hook(module, _):
        nonlocal count
        if module.training:
            count += 1
            on_step(count)

    task.model.register_forward_pre_hook(hook)
    return task


def run(output, on_step=lambda count: None, **settings):
    """Rounds of 24 steps: two branches, and twelve batches each."""
    defaults = {"gammas": [0.5, 1], "stack": False}
    return greedy(watched(on_step), output=output, **defaults | settings)


def crash(output, at=60, **settings):
    def fail(count):
        if count == at:
            raise ZeroDivisionError("the model broke")

    with pytest.raises(ZeroDivisionError):
        run(output, fail, **settings)


def wait_until(condition, seconds=30):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "waited in vain"
        time.sleep(0.02)


def files_with(secret, folder):
    paths = [path for path in folder.rglob("*") if path.is_file()]
    assert paths
    return [path for path in paths if secret.encode() in path.read_bytes()]


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


@contextmanager
def inbox():
    """A server that keeps what is posted to it, for as long as its `status` is 200."""

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            if server.status == 200:
                server.posts.append((self.path, body))
            self.send_response(server.status)
            self.end_headers()
            self.wfile.write(b'{"ok": true}')

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.posts, server.status = [], 200
        server.address = f"127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()
