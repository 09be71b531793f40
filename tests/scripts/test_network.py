"""Trials download once and send nothing, against a server on loopback."""

import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest

from tests.scripts.tools import facts_of, files, run_whole, write, write_loop


@pytest.fixture
def server():
    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            running.requests.append(self.command)
            self.rfile.read(int(self.headers.get("Content-Length", 0)))
            self.send_response(200)
            self.send_header("Content-Length", "1234")
            self.end_headers()
            self.wfile.write(b"x" * 1234)

        do_POST = do_PUT = do_GET

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as running:
        running.requests, running.url = [], f"http://127.0.0.1:{running.server_port}"
        threading.Thread(target=running.serve_forever, args=[0.01], daemon=True).start()
        yield running
        running.shutdown()


OUTPUTS = """
os.makedirs(folder := f"outputs/run-{time.time_ns()}")
open(f"{folder}/config.json", "w").write("{}")
open(f"{folder}/config.json").read()
open("log.txt", "a").write("started")
open("log.txt").read()
if os.path.exists("start.pt"):
    torch.load("start.pt")
else:
    torch.save(weight, "start.pt")
"""


@pytest.mark.slow
def test_a_download_and_what_was_made_from_it_stay_and_outputs_do_not(server, forks):
    download = f"""
import urllib.request
os.makedirs("data", exist_ok=True)
if not os.path.exists("data/archive"):
    urllib.request.urlretrieve("{server.url}", "data/archive")
    for part in ("train", "valid"):
        os.makedirs(f"data/{{part}}")
        open(f"data/{{part}}/rows", "w").write(part)
open("data/train/rows").read()
"""
    write_loop(before=download + OUTPUTS)
    facts_of()
    kept = {
        "data",
        "data/archive",
        "data/train",
        "data/train/rows",
        "data/valid",
        "data/valid/rows",
    }
    assert files().keys() == {"train.py", *kept}
    facts_of()
    assert server.requests == ["GET"]


@pytest.mark.slow
def test_files_that_are_only_read_back_are_no_cache(forks):
    write_loop(before=OUTPUTS)
    facts_of()
    assert files().keys() == {"train.py"}


def test_a_script_that_refuses_its_own_folder_keeps_nothing(forks):
    write_loop(
        before="os.mkdir('out'); open('out/vocabulary', 'w').close(); open('out/vocabulary')"
    )
    facts_of()
    assert files().keys() == {"train.py"}


def test_the_caches_of_libraries_stay(monkeypatch, tmp_path):
    monkeypatch.setenv("HF_HOME", str(tmp_path / "hub"))
    write("train.py", "import os; os.mkdir('hub'); open('hub/model', 'w'); open('log', 'w')")
    run_whole()
    assert files().keys() == {"train.py", "hub", "hub/model"}


@pytest.mark.slow
def test_nothing_is_sent_unless_its_host_is_allowed(server):
    write(
        "train.py",
        f"""
        import urllib.request, httpx, requests
        assert urllib.request.urlopen("{server.url}", b"loss=1").status == 200
        session = requests.Session()
        session.post("{server.url}", json={{}}).raise_for_status()
        assert len(session.get("{server.url}").content) == 1234
        httpx.put("{server.url}", json={{}}).raise_for_status()
        """,
    )
    run_whole()
    assert server.requests == ["GET"]
    run_whole(allow="127.0.0.1")
    assert server.requests[1:] == ["POST", "POST", "GET", "PUT"]


@pytest.mark.slow
def test_wandb_and_the_hub_are_off_whatever_the_script_asks(server, monkeypatch):
    for name in ("WANDB_BASE_URL", "HF_ENDPOINT"):
        monkeypatch.setenv(name, server.url)
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    write(
        "train.py",
        """
        import huggingface_hub, wandb
        with wandb.init(project="mine", mode="online") as run:
            run.log({"loss": 1})
        name = huggingface_hub.create_repo("me/model", token="none").repo_id
        huggingface_hub.HfApi().upload_folder(repo_id=name, folder_path=".")
        """,
    )
    run_whole()
    assert server.requests == []
    assert [path.name for path in Path().iterdir()] == ["train.py"]
