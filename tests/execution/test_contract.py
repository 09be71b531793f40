"""Every clause of `contract.py` in one process. Other executors run them in their own files."""

from functools import partial

import pytest
import torch

from tests.execution.contract import CLAUSES, Subject
from tests.execution.stage import chosen


@pytest.mark.slow
@pytest.mark.parametrize("name", CLAUSES)
def test_clause(name):
    CLAUSES[name](Subject(partial(chosen, device="cpu")))


@pytest.mark.slow
@pytest.mark.cuda
@pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no GPU")
@pytest.mark.parametrize("name", CLAUSES)
def test_clause_on_gpus(name):
    devices = ["cuda:0", f"cuda:{torch.cuda.device_count() - 1}"]
    opened = partial(chosen, devices=devices, precision="fp32", deterministic=True)
    CLAUSES[name](Subject(opened, tolerance=1e-3))
