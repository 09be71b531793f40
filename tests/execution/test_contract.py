"""Every clause of `contract.py`, for every executor."""

from contextlib import closing, contextmanager

import pytest
import torch

from lrsearch.execution.choice import open_executor
from tests.execution.contract import CLAUSES, Subject
from tests.execution.stage import prepared

needs_cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no GPU")


@pytest.fixture(
    params=[
        "local",
        pytest.param("loky", marks=pytest.mark.slow),
        pytest.param("dask", marks=pytest.mark.slow),
        pytest.param("gpus", marks=[pytest.mark.slow, pytest.mark.cuda, needs_cuda]),
    ]
)
def subject(request):
    where = {"device": "cpu"}
    if request.param == "loky":
        request.getfixturevalue("lasting_workers")
        where["workers"] = 2
    elif request.param == "dask":
        where["cluster"] = request.getfixturevalue("client")
    elif request.param == "gpus":
        devices = ["cuda:0", f"cuda:{torch.cuda.device_count() - 1}"]
        where = {"devices": devices, "precision": "fp32", "deterministic": True}

    @contextmanager
    def opened(task=None, **settings):
        with (
            prepared(task, **settings, **where) as run,
            closing(open_executor(run.job, run.batch_source)) as executor,
        ):
            yield executor

    return Subject(opened, 1e-3 if request.param == "gpus" else 0.0)


@pytest.mark.parametrize("name", CLAUSES)
def test_clause(name, subject):
    CLAUSES[name](subject)


@pytest.mark.slow
@pytest.mark.parametrize("name", CLAUSES)
def test_clause_on_ranks(name, verdicts):
    assert verdicts[name] == "passed", verdicts[name]
