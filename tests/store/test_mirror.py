import shutil
import zlib
from dataclasses import replace
from pathlib import Path

import fsspec
import pytest
from fsspec.implementations.memory import MemoryFileSystem

import lrsearch
from lrsearch.core.errors import InputError
from lrsearch.store import files, layout
from lrsearch.store.mirror.remote import OccupiedError, Remote
from lrsearch.store.reader import StoredRun
from lrsearch.store.resumable import newest_intact
from tests.tiny import assert_same_run, make_task, search
from tests.tracking.conftest import local_trackers  # noqa: F401 (an autouse fixture)
from tests.tracking.helpers import SECRET, crash, files_with, run, send


def contents(folder):
    paths = (path for path in Path(folder).rglob("*") if path.is_file())
    return {path.relative_to(folder).as_posix(): zlib.crc32(path.read_bytes()) for path in paths}


@pytest.fixture(scope="module")
def whole(tmp_path_factory):
    return run(tmp_path_factory.mktemp("mirror") / "whole")


def test_any_file_system_gets_whole_files_and_no_option_that_its_url_does_not_name(whole):
    class Strict(MemoryFileSystem):
        """Like that for SFTP, which passes all options on to paramiko."""

        def __init__(self):
            super().__init__()

    fsspec.register_implementation("memory", Strict, clobber=True)
    try:
        send(whole.folder, "memory://strict/copy")
        assert_same_run(run("run", mirror="memory://strict/copy"), whole)
        assert not [name for name in Strict().find("strict") if name.endswith(layout.TEMPORARY)]
    finally:
        fsspec.register_implementation("memory", MemoryFileSystem, clobber=True)


def test_another_machine_resumes_with_the_same_command(whole):
    crash("run", mirror="copy")
    shutil.rmtree("run")
    steps = []
    assert_same_run(run("run", steps.append, mirror="copy"), whole)
    assert len(steps) < 36
    assert_same_run(lrsearch.load("copy"), whole)
    assert not list(Path().rglob("*.lrsearch-tmp"))


def test_a_folder_that_is_behind_its_mirror_catches_up(whole):
    crash("here", mirror="copy")
    run("there", mirror="copy")
    steps = []
    assert_same_run(run("here", steps.append, mirror="copy"), whole)
    assert len(steps) < 12


@pytest.mark.slow
def test_the_mirror_resumes_wherever_an_upload_is_cut(whole, monkeypatch):
    crash("run", at=35)
    shutil.copytree("run", "early")
    run("run")
    states = []

    def with_copy_after(operation):
        def wrapper(*arguments):
            operation(*arguments)
            if not arguments[-1].endswith(".lock"):
                states.append(shutil.copytree("copy", f"cut-{len(states)}"))

        return wrapper

    with monkeypatch.context() as patch:
        for name in ("put", "remove"):
            patch.setattr(Remote, name, with_copy_after(getattr(Remote, name)))
        send("early", "copy")
        send("run", "copy")

    runs = [StoredRun.read(Path(state)) for state in states]
    assert all(newest_intact(each) == each for each in runs)
    assert all(each.manifest.initial is None or each.export("initial") for each in runs)
    rounds = [len(each.commits) for each in runs]
    assert rounds == sorted(rounds) and set(rounds) == {0, 1, 3}
    for count in (0, 1, 3):
        state = states[rounds.index(count)]
        assert_same_run(run(f"resumed-{count}", mirror=state), whole)


def test_the_mirror_stays_small_and_keeps_what_others_put_there():
    mine = [Path("copy/notes.txt"), Path("copy/checkpoints/mine.pt")]
    mine[1].parent.mkdir(parents=True)
    for path in mine:
        path.write_text("mine")
    run("run", mirror="copy", epochs=4)
    assert all(path.read_text() == "mine" for path in mine)
    assert contents("copy/checkpoints").keys() - contents("run/checkpoints").keys() == {"mine.pt"}
    assert contents("copy")["best.pt"] == contents("run")["best.pt"]


def test_a_commit_that_waits_for_its_upload_outlives_its_files(whole):
    folder = shutil.copytree(whole.folder, Path("run"))
    send(folder, "copy", meanwhile=lambda: shutil.rmtree(folder / "checkpoints"))
    assert_same_run(lrsearch.load("copy"), whole)


def test_another_runs_mirror_is_never_overwritten(whole):
    send(whole.folder, "copy")
    before = contents("copy")
    run("other", epochs=1)
    with pytest.raises(InputError, match="is taken: it holds a different run"):
        run("other", mirror="copy")
    with pytest.raises(InputError, match="is taken: it holds a different run"):
        run("new", mirror="copy", resume=False)
    with pytest.raises(InputError, match=r"seed: was 0, is now 1"):
        run("new", mirror="copy", seed=1)
    with pytest.raises(OccupiedError):
        send("other", "copy")
    assert contents("copy") == before and not Path("new").exists()


def test_a_replay_leaves_the_mirror_of_its_run_alone():
    result = search(make_task, strategy="fixed", epochs=1, output="run", mirror="copy")
    before = contents("copy")
    assert lrsearch.replay(result, task=make_task, quiet=True).summary["status"] == "finished"
    assert contents("copy") == before


def test_files_in_the_way_are_refused_on_both_sides(whole):
    for folder in ("copy", "run"):
        Path(folder).mkdir()
        Path(folder, "best.pt").write_text("mine")
    with pytest.raises(InputError, match=r"would overwrite its best\.pt"):
        run("new", mirror="copy")
    send(whole.folder, "good")
    with pytest.raises(InputError, match=r"would overwrite its best\.pt"):
        run("run", mirror="good")
    with pytest.raises(InputError, match="is the run folder itself"):
        run("good", mirror="good")
    assert Path("copy/best.pt").read_text() == Path("run/best.pt").read_text() == "mine"


def test_a_restore_writes_nothing_outside_the_folder(whole):
    send(whole.folder, "far/copy")
    Path("far/stray.pt").write_text("stray")
    stored = StoredRun.read(Path("far/copy"))
    odd = replace(stored.commits[-1], checksums={"../../stray.pt": zlib.crc32(b"stray")})
    records = map(files.sealed_line, (*stored.commits[:-1], odd))
    Path("far/copy/rounds.jsonl").write_bytes(b"".join(records))
    with pytest.raises(InputError):
        run("near/run", mirror="far/copy")
    assert list(Path().rglob("stray.pt")) == [Path("far/stray.pt")]


def test_a_damaged_mirror_is_refused_and_not_started_over(whole):
    send(whole.folder, "copy")
    Path("copy/checkpoints/initial.pt").write_text("damaged")
    with pytest.raises(InputError, match="cannot be restored"):
        run("run", mirror="copy")
    assert not Path("run/run.json").exists()


def test_a_mirror_that_cannot_be_written_warns_and_is_completed_later(capfd):
    Path("file").touch()
    assert run("run", mirror="file/copy", epochs=1).summary["status"] == "finished"
    assert "warning: The mirror is incomplete" in capfd.readouterr().err
    Path("file").unlink()
    assert_same_run(run("run", mirror="file/copy", epochs=1), lrsearch.load("file/copy"))


def test_folds_are_mirrored_and_restored():
    study = {
        "epochs": 1,
        "data": {"name": "digits", "limit": 60},
        "model": "mlp",
        "search": {"strategy": "fixed"},
    }
    first, again = (
        lrsearch.run(study, folds=2, output=output, mirror="copy", quiet=True)
        for output in ("here", "there")
    )
    assert again.summary == first.summary == lrsearch.load("copy").summary
    with pytest.raises(InputError, match=r"folds\.json"):
        lrsearch.run(study, output="unfolded", mirror="copy", quiet=True)


@pytest.mark.slow
def test_a_run_moves_between_machines_through_s3(whole, monkeypatch, tmp_path, capfd):
    import boto3
    from moto.server import ThreadedMotoServer

    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
    monkeypatch.setenv("AWS_ACCESS_KEY_ID", "testing")
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", SECRET)
    monkeypatch.setenv("AWS_DEFAULT_REGION", "us-east-1")
    for name in ("AWS_CONFIG_FILE", "AWS_SHARED_CREDENTIALS_FILE"):
        monkeypatch.setenv(name, str(tmp_path / "absent"))
    server = ThreadedMotoServer("127.0.0.1", 0, verbose=False)
    server.start()
    try:
        endpoint = f"http://127.0.0.1:{server.get_host_and_port()[1]}"
        for name in ("AWS_ENDPOINT_URL", "AWS_ENDPOINT_URL_S3", "FSSPEC_S3_ENDPOINT_URL"):
            monkeypatch.setenv(name, endpoint)
        client = boto3.client("s3", endpoint_url=endpoint)
        client.create_bucket(Bucket="bucket")
        crash("here", mirror="s3://bucket/runs/tiny")
        steps = []
        assert_same_run(run("there", steps.append, mirror="s3://bucket/runs/tiny"), whole)
        keys = {item["Key"] for item in client.list_objects_v2(Bucket="bucket")["Contents"]}
        status = client.get_object(Bucket="bucket", Key="runs/tiny/status.json")["Body"].read()
    finally:
        server.stop()
    assert len(steps) < 36 and b"finished" in status
    assert {key.removeprefix("runs/tiny/") for key in keys} <= contents("there").keys()
    assert "warning" not in capfd.readouterr().err
    assert not files_with(SECRET, tmp_path)
