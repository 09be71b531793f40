import os
import shutil
import subprocess
import tempfile
from pathlib import Path

import optuna
import pytest
from optuna.storages import JournalStorage
from optuna.storages.journal import JournalFileBackend

from tests.tiny import search
from tests.tracking.helpers import SECRET, crash, files_with, free_port, run, wait_until

STATES = {"won": "COMPLETE", "lost": "COMPLETE", "pruned": "PRUNED", "skipped": "PRUNED"}


def trials_in(storage):
    return optuna.load_study(study_name=None, storage=storage).trials


def journal(folder):
    return JournalStorage(JournalFileBackend(f"{folder}/optuna.journal"))


def assert_mirrors(trials, result):
    branches = result.history.groupby("branch").last()
    assert [trial.user_attrs["branch"] for trial in trials] == list(branches.index)
    assert [trial.params["lr"] for trial in trials] == list(branches.lr)
    assert [trial.state.name for trial in trials] == [STATES.get(s, "FAIL") for s in branches.state]


def test_each_branch_is_a_trial_in_the_journal():
    result = search(output="run", epochs=4)
    assert_mirrors(trials_in(journal("run")), result)


def test_a_torn_journal_is_complete_after_a_resume():
    crash("run")
    assert [trial.state.name for trial in trials_in(journal("run"))] == ["COMPLETE"] * 4
    with Path("run/optuna.journal").open("ab") as file:
        file.write(b'{"op_co')
    result = run("run")
    trials = trials_in(journal("run"))
    assert_mirrors(trials, result)
    assert [trial.value for trial in trials] == list(result.history.valid_loss)


class Postgres:
    """A server of the test's own. It refuses to run as root, so there it runs as `nobody`."""

    def __init__(self, programs, folder):
        self._programs, self._folder, self.port = programs, folder, free_port()
        self._user = "nobody" if os.geteuid() == 0 else None
        (folder / "password").write_text(SECRET)
        if self._user:
            for path in (folder, folder / "password"):
                shutil.chown(path, self._user)
        self._call("initdb", "-U", "tester", "-A", "scram-sha-256", "--pwfile=password", "-N")

    def start(self):
        options = f"-h 127.0.0.1 -p {self.port} -k '' -F"
        self._call("pg_ctl", "start", "-w", "-l", "log", "-o", options)

    def stop(self, check=True):
        self._call("pg_ctl", "stop", "-w", "-m", "fast", check=check)

    def _call(self, program, *words, check=True):
        command = [self._programs / program, "-D", "data", *words]
        subprocess.run(command, cwd=self._folder, user=self._user, check=check, capture_output=True)


@pytest.fixture
def postgres():
    found = [*sorted(Path("/usr/lib/postgresql").glob("*/bin/initdb")), shutil.which("initdb")]
    if os.name == "nt" or not found[0]:
        pytest.skip("PostgreSQL is not installed")
    with tempfile.TemporaryDirectory() as folder:  # pytest's own is closed to other users
        server = Postgres(Path(found[0]).parent, Path(folder))
        server.start()
        try:
            yield server
        finally:
            server.stop(check=False)


@pytest.mark.slow
def test_postgresql_catches_up_after_an_outage_and_a_resume(postgres, monkeypatch, capfd):
    import psycopg

    monkeypatch.setenv("PASSWORD", SECRET)
    template = f"postgresql://tester:${{PASSWORD}}@127.0.0.1:{postgres.port}/postgres"
    url = template.replace("${PASSWORD}", SECRET)

    def count():
        try:
            with psycopg.connect(url) as connection:
                return connection.execute("select count(*) from trials").fetchone()[0]
        except psycopg.errors.UndefinedTable:
            return 0

    def upset(step):
        if step == 36:
            wait_until(lambda: count() == 2)
            postgres.stop()
        elif step == 84:
            wait_until(lambda: "will catch up" in Path("run/run.log").read_text())
            postgres.start()
            wait_until(lambda: count() == 6)
        elif step == 108:
            raise ZeroDivisionError

    with pytest.raises(ZeroDivisionError):
        run("run", upset, storage=template, epochs=6)
    result = run("run", storage=template, epochs=6)
    assert_mirrors(trials_in(url.replace("postgresql", "postgresql+psycopg", 1)), result)
    printed = "".join(capfd.readouterr())
    assert printed.count("warning") == 1 and SECRET not in printed
    assert not files_with(SECRET, Path("run"))
