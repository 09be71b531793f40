"""Whole searches on a real `dask scheduler` and two `dask worker`s, which run in another folder."""

from functools import partial
from pathlib import Path

import pytest

import lrsearch
from tests.execution.contract import CLAUSES, Subject
from tests.execution.faults import Fault
from tests.execution.loopback import dask_cluster
from tests.execution.stage import chosen, free_port, wait_until
from tests.tiny import assert_same_run, greedy

PLAIN = {"stack": False, "threads": 1, "epochs": 2}
TASK = """
import dataclasses, pathlib, sys, torch
from tests.tiny import make_task, points

class Rows(torch.utils.data.Dataset):
    def __init__(self, file):
        self.file, (self.x, self.y) = file, points(96, 0)
    def __len__(self):
        return len(self.x)
    def __getitem__(self, index):
        return self.x[index] * float(pathlib.Path(self.file).read_text()), self.y[index]

def make(file, workers=0):
    context = "fork" if workers and sys.platform == "linux" else None  # others import torch anew
    options = {"num_workers": workers, "multiprocessing_context": context}
    loader = torch.utils.data.DataLoader(Rows(file), 16, shuffle=True, **options)
    return dataclasses.replace(make_task(), train_loader=loader)
"""


@pytest.fixture(scope="module")
def client(tmp_path_factory):
    pytest.importorskip("distributed")
    with dask_cluster(tmp_path_factory.mktemp("cluster")) as client:
        yield client


def from_file(output, cluster=None, **arguments):
    Path("only_here.py").write_text(TASK)
    Path("scale.txt").write_text("2")
    study = {"task": {"name": "only_here.py:make", **arguments}, "search": "greedy"}
    return lrsearch.run(study, output=output, quiet=True, cluster=cluster, **PLAIN)


def servers(client):
    return sum(client.run(lambda dask_worker: len(dask_worker.state.actors)).values())


@pytest.mark.slow
@pytest.mark.parametrize("name", CLAUSES)
def test_clause(name, client):
    CLAUSES[name](Subject(partial(chosen, device="cpu", cluster=client)))


@pytest.mark.slow
def test_a_task_file_that_workers_lack_with_a_loaders_own_workers(client, tmp_path):
    file = str(tmp_path / "scale.txt")
    spread = from_file("spread", client.scheduler.address, file=file, workers=1)
    assert_same_run(spread, from_file("alone", file=file))
    wait_until(lambda: not servers(client), seconds=10)


@pytest.mark.slow
def test_the_clusters_processes_are_left_as_they_were(client):
    def look():
        import multiprocessing.reduction

        is_patched = hasattr(multiprocessing.reduction.ForkingPickler, "reducer_override")
        return is_patched, multiprocessing.current_process().daemon

    greedy(cluster=client, epochs=1)
    assert set(client.run(look).values()) == {(False, True)}
    assert not client.run_on_scheduler(lambda: "torch" in __import__("sys").modules)


@pytest.mark.slow
def test_data_that_a_worker_cannot_read_is_refused_before_training(client):
    message = r"Dask worker at tcp://127.* cannot read the data: FileNotFoundError.*scale\.txt"
    with pytest.raises(lrsearch.InputError, match=message):
        from_file("run", client, file="scale.txt")
    assert lrsearch.load("run").summary["cost_epochs"] == 0


@pytest.mark.slow
@pytest.mark.parametrize("how", ["hang", "kill"])
def test_a_lost_worker_costs_a_retry(how, client, tmp_path):
    settings = PLAIN | {"callbacks": [Fault("trace", how, branch=4, step=17)]}
    try:
        result = greedy(cluster=client, worker_timeout=3 if how == "hang" else 600, **settings)
        assert_same_run(result, greedy(**settings))
    finally:
        (tmp_path / "trace").unlink()  # which lets a hung worker go
    assert any("Lost a worker" in log.read_text() for log in result.folder.glob("*.log"))
    client.wait_for_workers(2, timeout=90)  # the nanny starts a new one


def test_what_is_no_cluster_is_refused():
    dask = pytest.importorskip("dask")
    with pytest.raises(lrsearch.InputError, match="cluster: should be a scheduler's address"):
        greedy(cluster=4)
    with (
        dask.config.set({"distributed.comm.timeouts.connect": "0.2s"}),
        pytest.raises(lrsearch.InputError, match="cluster: cannot reach a Dask scheduler"),
    ):
        greedy(cluster=f"tcp://127.0.0.1:{free_port()}")
