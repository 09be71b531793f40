"""SIGKILL at seeded random moments. LRSEARCH_KILLS=100 runs the full set."""

import contextlib
import os
import random
import signal
import time

import optuna
import pytest
import torch
from optuna.storages.journal import JournalFileBackend

import lrsearch
from tests import tiny
from tests.engine import victims

pytestmark = [pytest.mark.slow, pytest.mark.skipif(os.name == "nt", reason="needs SIGKILL")]

KILLS = int(os.environ.get("LRSEARCH_KILLS", "8"))
SHARES = {name: 0.04 if name == "parallel workers" else 0.24 for name in victims.STUDIES}


def kill_after(name, folder, delay):
    """Whether the search was still going when the kill came."""
    context = victims.processes()
    began = context.Event()
    victim = context.Process(target=victims.search_in_own_group, args=(name, folder, began))
    victim.start()
    assert began.wait(120)
    if name == "parallel workers":  # wait for them to start: that takes longer than the search
        rounds = folder / "rounds.jsonl"
        size = rounds.stat().st_size if rounds.exists() else 0
        while victim.is_alive() and not (rounds.exists() and rounds.stat().st_size > size):
            time.sleep(0.01)
    victim.join(delay)
    with contextlib.suppress(ProcessLookupError):
        os.killpg(victim.pid, signal.SIGKILL)
    victim.join()
    assert victim.exitcode in (0, -signal.SIGKILL)
    return victim.exitcode != 0


@pytest.mark.parametrize("name", victims.STUDIES)
def test_a_killed_run_resumes_to_the_same_history_and_weights(name, tmp_path):
    whole = victims.search(name, tmp_path / "whole")
    seconds = sum(round.seconds for round in whole._stored.rounds[1:])
    moments, left = random.Random(name), max(1, round(KILLS * SHARES[name]))
    for attempt in range(1000):
        folder = tmp_path / f"run-{attempt}"
        while left and kill_after(name, folder, moments.uniform(0, 0.7 * seconds)):
            left -= 1
            if (folder / "run.json").exists():
                assert lrsearch.load(folder).summary["status"] in ("interrupted", "finished")
        result = victims.search(name, folder)
        tiny.assert_same_run(result, whole)
        assert tiny.same_weights(torch.load(folder / "best.pt"), whole.state_dict())
        storage = optuna.storages.JournalStorage(JournalFileBackend(str(folder / "optuna.journal")))
        trials = optuna.load_study(study_name=None, storage=storage).trials
        assert len(trials) == result.summary["branches"]
        assert all(trial.state.is_finished() for trial in trials)
        if not left:
            break
    assert not left
