"""SIGKILL at seeded random moments of `verify` and of a replay on all the data."""

import contextlib
import os
import random
import shutil
import signal
import time

import pytest

import lrsearch
from tests import tiny
from tests.engine import victims

pytestmark = [pytest.mark.slow, pytest.mark.skipif(os.name == "nt", reason="needs SIGKILL")]

KILLS = int(os.environ.get("LRSEARCH_KILLS", "8")) // 4


def verify(folder):
    return lrsearch.verify(folder, 2, task=victims.make_task(), quiet=True, checkpoint_every=0)


def all_data(folder):
    return lrsearch.replay(folder, all_data=True, task=victims.make_task(), quiet=True)


def last_commit(folder):
    """When a round was last written in this folder or beside it."""
    with contextlib.suppress(FileNotFoundError):  # `verify` deletes its finished runs
        return max(path.stat().st_mtime_ns for path in folder.parent.rglob("rounds.jsonl"))
    return 0


@pytest.mark.parametrize("call", [verify, all_data])
def test_a_killed_call_resumes_to_the_same_result(call, tmp_path):
    tiny.greedy(victims.make_task(), epochs=4, gammas=[2], output="whole")
    shutil.copytree("whole", folder := tmp_path / "killed")
    whole, moments, kills = call("whole"), random.Random(0), 0
    context = victims.processes()
    for _ in range(KILLS):
        victim, before = context.Process(target=call, args=(folder,)), last_commit(folder)
        victim.start()
        while victim.is_alive() and last_commit(folder) <= before:
            time.sleep(0.005)
        victim.join(moments.uniform(0, 0.05))
        victim.kill()
        victim.join()
        assert victim.exitcode in (0, -signal.SIGKILL)
        kills += victim.exitcode != 0
    assert kills
    if call is verify:
        assert call(folder) == whole
    else:
        tiny.assert_same_run(call(folder), whole)
