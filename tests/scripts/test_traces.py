"""Trials leave the user's files as they were, whoever writes them and however the trial ends."""

import os
import shutil
import signal
import sqlite3
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import psutil
import pytest
from hypothesis import given
from hypothesis import strategies as st

from lrsearch import InputError
from lrsearch.execution.scripts.traces import journal, syscalls
from lrsearch.execution.scripts.traces.journal import Journal, paths_changed_by
from tests.scripts.tools import files, launcher_of, run_whole, write

needs_the_kernel = pytest.mark.skipif(not syscalls.is_available(), reason="needs seccomp")


@pytest.fixture(params=[pytest.param("kernel", marks=needs_the_kernel), "announced"])
def either_way(request, monkeypatch):
    """Linux holds a trial at its system calls. Elsewhere, Python announces its changes."""
    if request.param == "announced":
        monkeypatch.setattr(syscalls, "is_available", lambda: False)


@pytest.fixture
def project(tmp_path, monkeypatch):
    for name in ("project/old/deep", "outside"):
        (tmp_path / name).mkdir(parents=True)
    monkeypatch.chdir(tmp_path / "project")
    for name in ("log.txt", "model.pt", "gone.txt", "old/deep/a.txt", "../outside/log.txt"):
        Path(name).write_text(f"the user's {name}")
    return tmp_path


def wait_for(condition):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


@pytest.mark.slow
def test_what_python_does_is_undone(project, either_way):
    write(
        "train.py",
        """
        import os, pathlib, shutil, sqlite3, subprocess, sys
        for name in ("log.txt", "../outside/log.txt", "../outside/new é.txt"):
            open(name, "a").write("trial")
        pathlib.Path("draft").write_text("trial")
        os.replace("draft", "model.pt")
        os.remove("gone.txt")
        os.chmod("train.py", 0o400)
        os.rename("old", "moved")
        shutil.copytree("moved", "new/copy")
        shutil.rmtree("moved")
        for name in ("scores.db", "new.db"):
            base = sqlite3.connect(name)
            base.executescript("pragma journal_mode=wal; create table more (x)")
        os.chdir("new")
        subprocess.run([sys.executable, "-c", "open('../log.txt', 'w')"], env={}, check=True)
        os._exit(0)
        """,
    )
    base = sqlite3.connect("scores.db")
    base.execute("create table scores (x)")
    base.close()
    before, written = files(project), Path("model.pt").stat().st_mtime_ns
    run_whole()
    assert files(project) == before
    assert Path("model.pt").stat().st_mtime_ns == written


@pytest.mark.slow
def test_what_compiled_libraries_write_is_undone(project, either_way, forks):
    write(
        "train.py",
        """
        import sys
        sys.modules.pop("safetensors.torch", None)  # the forked process may have had it already
        import h5py, numpy, pyarrow.parquet, safetensors.torch, torch
        torch.save(torch.ones(2), "model.pt")
        safetensors.torch.save_file({"a": torch.ones(2)}, "gone.txt")
        with h5py.File("log.txt", "w") as file:
            file["a"] = [1, 2]
        numpy.ones(2).tofile("old/deep/a.txt")
        pyarrow.parquet.write_table(pyarrow.table({"a": [1]}), "../outside/log.txt")
        """,
    )
    before = files(project)
    run_whole()
    assert files(project) == before


SHELL = (
    "echo trial >> log.txt; echo trial | tee ../outside/new > /dev/stderr; rm -r old; mkdir -p a/b"
)


@needs_the_kernel
def test_what_a_shell_or_c_does_is_undone(project):
    write("train.py", "import ctypes; ctypes.CDLL(None).fopen(b'model.pt', b'w')")
    before = files(project)
    run_whole(
        "sh", "-ec", f"{SHELL}; ln gone.txt twin; echo x > twin; ln -s a old; python train.py"
    )
    assert files(project) == before


def test_elsewhere_a_shells_change_is_named_and_then_refused(project, monkeypatch, caplog):
    monkeypatch.setattr(syscalls, "is_available", lambda: False)
    with launcher_of("sh", "-c", "echo trial >> log.txt") as launcher:
        with launcher.trial({}, factor=1) as trial:
            trial.wait(60)
        assert "log.txt has changed during a trial" in caplog.text
        with pytest.raises(InputError, match=r"log\.txt"), launcher.trial({}, factor=1) as trial:
            trial.wait(60)


WAITING = """
import time
open("log.txt", "a").write(" and the trial's")
open("model.pt", "w").write("the trial's")
import os; os.mkdir("out"); open("out/trial.txt", "w").close()
time.sleep(600)
"""


def test_what_the_user_does_meanwhile_stays(project, either_way):
    write("train.py", WAITING)
    expected = files(project)
    with launcher_of() as launcher, launcher.trial({}, factor=1):
        wait_for(Path("out/trial.txt").exists)
        Path("old/deep/a.txt").write_text("edited")
        Path("out/notes.txt").write_text("new")
        Path("gone.txt").unlink()
    found = files(project)
    changed = {name for name in found.keys() | expected if found.get(name) != expected.get(name)}
    names = ("old/deep/a.txt", "out", "out/notes.txt", "gone.txt")
    assert changed == {f"project/{name}" for name in names}


@needs_the_kernel
def test_a_file_that_both_have_written_is_kept_and_named(project, monkeypatch):
    write("train.py", WAITING)
    settled = []
    settle = Journal._settle
    monkeypatch.setattr(Journal, "_settle", lambda *a: (settle(*a), settled.append(1)))
    with (
        pytest.raises(InputError, match=r"model\.pt, and so has somebody else"),
        launcher_of() as launcher,
        launcher.trial({}, factor=1),
    ):
        wait_for(Path("out/trial.txt").exists)
        settled.clear()
        wait_for(lambda: len(settled) >= 3)
        Path("model.pt").write_text("a better one")
    assert Path("model.pt").read_text() == "a better one"
    assert [each.read_text() for each in Path().glob("model.pt.*")] == ["the user's model.pt"]
    assert Path("log.txt").read_text() == "the user's log.txt"


def test_a_file_that_another_program_is_writing_stops_the_trial(project, either_way):
    write("train.py", WAITING)
    before = files(project)
    with Path("model.pt").open("a"), pytest.raises(InputError, match=r"model\.pt, which another"):
        run_whole()
    assert files(project) == before


@pytest.mark.slow
def test_a_file_too_large_to_keep_stops_the_trial_unless_allowed(project, either_way, monkeypatch):
    write("train.py", "open('model.pt', 'w').write('new')")
    full = shutil.disk_usage(".")._replace(free=10)
    monkeypatch.setattr(journal.shutil, "disk_usage", lambda _: full)
    with pytest.raises(InputError, match=r"no room for a copy.*--allow .*model\.pt"):
        run_whole()
    assert Path("model.pt").read_text() == "the user's model.pt"
    run_whole(allow="model.pt")
    assert Path("model.pt").read_text() == "new"


def start_a_trial():
    """An lrsearch in a process of its own, once its trial has written. Gives all its processes."""
    write(
        "train.py",
        f"import subprocess; subprocess.Popen(['sleep', '600'], start_new_session=True)\n{WAITING}",
    )
    code = """if True:
        import signal
        signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job ignores it
        from pathlib import Path
        from lrsearch.config.source import StudySource
        from lrsearch.execution.scripts.trial import open_launcher
        study = StudySource({"command": "python train.py"}, Path.cwd()).validate()
        with open_launcher(study, Path.cwd()) as launcher, launcher.trial({}, factor=1) as trial:
            trial.wait(600)
    """
    before = files()
    env = os.environ | {"PYTHONPATH": str(Path(__file__).parents[2])}
    main = subprocess.Popen([sys.executable, "-c", code], env=env, stderr=subprocess.DEVNULL)
    wait_for(lambda: Path("out/trial.txt").exists() or main.poll() is not None)
    return main, psutil.Process(main.pid).children(recursive=True), before


def have_ended(processes):
    def is_alive(process):
        with suppress(psutil.Error):
            return process.status() != psutil.STATUS_ZOMBIE

    return not any(map(is_alive, processes))


@pytest.mark.slow
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL])
def test_ctrl_c_or_a_kill_ends_the_trial_and_undoes_it(project, number):
    main, children, before = start_a_trial()
    main.send_signal(number)
    main.wait()
    assert len(children) == 3  # the guard, the script and its daemon
    wait_for(lambda: have_ended(children))
    assert files() == before


def test_if_the_guard_is_killed_too_the_next_start_undoes_only_the_trial(project):
    main, children, before = start_a_trial()
    [guard] = [child for child in children if "guard" in " ".join(child.cmdline())]
    guard.kill()
    main.kill()
    main.wait()
    Path("model.pt").write_text("from a run by hand, a minute later")
    os.utime("model.pt", (time.time() + 60,) * 2)
    with pytest.raises(InputError, match=r"model\.pt, and so has somebody else"), launcher_of():
        pass
    assert have_ended(children)
    assert Path("model.pt").read_text() == "from a run by hand, a minute later"
    [copy] = Path().glob("model.pt.before-trial-*")
    copy.replace("model.pt")
    assert files() == before


def test_two_searches_do_not_share_a_folder(monkeypatch):
    monkeypatch.setattr("lrsearch.execution.scripts.guard._LOCK_SECONDS", 0)
    with launcher_of(), pytest.raises(InputError, match="Another lrsearch"), launcher_of():
        pass


NAMES = st.sampled_from(["a", "b", "d", "d/a", "d/e", "d/e/a", "n", "n/a", "link", "link/a"])
ACTIONS = {
    "append": ("write", lambda path, _: Path(path).open("a").write("x")),  # noqa: SIM115
    "delete": ("change", lambda path, _: Path(path).unlink()),
    "mkdir": ("change", lambda path, _: Path(path).mkdir()),
    "rmdir": ("change", lambda path, _: Path(path).rmdir()),
    "rename": ("move", lambda path, other: Path(path).replace(other)),
    "symlink": ("change", lambda path, other: Path(path).symlink_to(other)),
    "hardlink": ("change", lambda path, other: os.link(path, other, follow_symlinks=False)),
}


@given(
    st.lists(st.tuples(st.sampled_from(list(ACTIONS)), NAMES, NAMES), max_size=12), st.booleans()
)
def test_any_changes_are_undone_also_by_a_later_process(actions, is_later):
    with tempfile.TemporaryDirectory() as scratch:
        root, folder = Path(scratch, "root").resolve(), Path(scratch, "journal")
        (root / "d/e").mkdir(parents=True)
        folder.mkdir()
        for name in ("a", "b", "d/a", "d/e/a"):
            (root / name).write_text(name)
        (root / "link").symlink_to(root / "d")
        before, kept = files(root), Journal(folder)
        for action, *names in actions:
            how, act = ACTIONS[action]
            paths = [str(root / name) for name in names]
            for path in paths_changed_by(
                how, paths if action in ("rename", "hardlink") else paths[:1]
            ):
                kept.note(path)
            with suppress(OSError):
                act(*paths)
        (Journal(folder) if is_later else kept).undo()
        assert files(root) == before
