"""The caller's process is left as it was found."""

import multiprocessing
import os
import platform
import subprocess
import sys

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from lrsearch.training.data.loaders import passes_over
from lrsearch.training.device.runtime import deterministic_algorithms
from lrsearch.training.state.averages import learning_norms
from tests import tiny
from tests.training.test_loaders import Stream


@pytest.mark.parametrize("before", [None, ":16:8"])
def test_determinism_is_undone(monkeypatch, before):
    monkeypatch.delenv("CUBLAS_WORKSPACE_CONFIG", raising=False)
    if before:
        monkeypatch.setenv("CUBLAS_WORKSPACE_CONFIG", before)
    with deterministic_algorithms():
        assert os.environ["CUBLAS_WORKSPACE_CONFIG"] == (before or ":4096:8")
        assert torch.are_deterministic_algorithms_enabled()
    assert os.environ.get("CUBLAS_WORKSPACE_CONFIG") == before
    assert not torch.are_deterministic_algorithms_enabled()


def test_a_cpu_run_reads_no_gpus_generator(monkeypatch):
    reads = []
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: False)
    monkeypatch.setattr(torch.cuda, "get_rng_state_all", lambda: reads.append("all") or [])
    for backend in (torch.cuda, torch.mps):
        monkeypatch.setattr(backend, "get_rng_state", lambda *device: reads.append(device))
    assert tiny.greedy(device="cpu", epochs=1).model
    assert not reads


def test_closing_stops_loader_workers_while_their_iterator_is_still_held():
    before = set(multiprocessing.active_children())
    loader = DataLoader(TensorDataset(torch.arange(8)), 2, num_workers=1)
    passes = passes_over(loader, "train_loader", torch.device("cpu"))
    batches = passes(0, 0, 0)
    next(batches)
    [worker] = set(multiprocessing.active_children()) - before
    passes.close()
    worker.join(10)
    assert not worker.is_alive()


def test_a_persistent_stream_is_left_persistent_and_without_workers():
    before = set(multiprocessing.active_children())
    loader = DataLoader(Stream(), 4, num_workers=1, persistent_workers=True)
    assert len(list(passes_over(loader, "train_loader", torch.device("cpu"))(0, 0, 0))) == 3
    assert loader.persistent_workers
    assert set(multiprocessing.active_children()) <= before


def test_every_kind_of_batchnorm_is_recognised():
    norms = [nn.BatchNorm1d(2), nn.BatchNorm3d(2), nn.SyncBatchNorm(2), nn.LazyBatchNorm2d()]
    assert learning_norms(nn.Sequential(*norms, nn.InstanceNorm1d(2))) == norms


@pytest.mark.slow
@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="other allocators are left alone")
def test_copies_in_a_reserved_heap_cause_page_faults_only_once():
    """In a new process, since the holes that other tests leave in the heap would be used first."""
    script = """if True:
        import resource, torch
        from lrsearch.training.device.memory import reserve_heap

        def faults():
            before = resource.getrusage(resource.RUSAGE_SELF).ru_minflt
            list(map(torch.ones, [2**22] * 8))
            return resource.getrusage(resource.RUSAGE_SELF).ru_minflt - before

        reserved = reserve_heap(2**28)
        faults()
        # The blocks may move a little at first. Without the reserve, each call faults in all pages.
        assert reserved and sum(faults() for _ in range(11)) < 2**27 / resource.getpagesize()
    """
    subprocess.run([sys.executable, "-c", script], check=True)
