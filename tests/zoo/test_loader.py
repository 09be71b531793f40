import os
import random

import cloudpickle
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from lrsearch.core.errors import InputError
from lrsearch.core.protocols import SeekableLoader
from lrsearch.zoo.data.loader import Loader
from lrsearch.zoo.data.tensors import TensorSource
from tests.zoo.samples import build, everything, same, write_photos

TRANSFORMS = [
    {"name": "Resize", "size": 18},
    {"name": "RandomResizedCrop", "size": 12},
    "RandomHorizontalFlip",
    {"name": "ColorJitter", "brightness": 0.5},
]


@pytest.fixture
def photos(tmp_path):
    write_photos(tmp_path / "photos", suffix="jpg", size=(48, 40))
    data = {"name": "image_folder", "path": "photos", "batch_size": 4, "transforms": TRANSFORMS}
    return lambda **keys: build(tmp_path, data=data | keys)


@given(st.integers(2, 40), st.integers(2, 9), st.integers(0, 3))
def test_a_pass_has_every_row_once_and_no_lone_sample(count, batch_size, workers):
    source = TensorSource(torch.zeros(count, 1), torch.arange(count))
    loader = Loader(source, np.arange(count), batch_size, shuffle=True, workers=workers)
    batches = [targets for _, targets in loader]
    assert sorted(torch.cat(batches).tolist()) == list(range(count))
    assert len(batches) == len(loader)
    assert min(map(len, batches)) > 1


def test_a_pass_can_be_entered_in_the_middle(photos):
    loader = photos().train_loader
    assert isinstance(loader, SeekableLoader)
    assert same(everything(loader, 7, start=2), [each[8:] for each in everything(loader, 7)])
    assert not same(everything(loader, 7), everything(loader, 8))


@pytest.mark.parametrize("keys", [{"cache": False}, {"cache": "3KB"}, {"workers": 3}])
def test_cache_and_workers_change_nothing(photos, keys):
    plain, other = photos(workers=0), photos(**keys)
    assert other.data_digest == plain.data_digest
    for _ in range(2):
        assert same(everything(other.train_loader), everything(plain.train_loader))
        assert same(everything(other.valid_loader), everything(plain.valid_loader))


def test_the_cache_keeps_to_its_limit_and_spares_the_disk(photos, tmp_path):
    small, large = photos(cache="3KB"), photos()
    assert 0 < small.train_loader.source.cache.used <= 3 * 1024
    assert "decoded images fit in data.cache" in small.notes[-1]
    (tmp_path / "photos").rename(tmp_path / "gone")
    assert len(everything(large.train_loader)[0]) == 14
    with pytest.raises(InputError, match=r"\.jpg: cannot be read"):
        large.train_loader.check_readable()


def test_iterating_leaves_the_global_generators_alone(photos):
    loader = photos().train_loader

    def draws(between):
        torch.manual_seed(1), np.random.seed(1), random.seed(1)
        between()
        return torch.rand(1).item(), np.random.rand(), random.random()

    assert draws(lambda: everything(loader)) == draws(lambda: None)


def test_a_task_travels_without_its_cache(photos):
    task = photos()
    copy = cloudpickle.loads(cloudpickle.dumps(task))
    assert not copy.train_loader.source.cache.images
    assert copy.train_loader.source.cache is copy.valid_loader.source.cache
    assert same(everything(copy.train_loader), everything(task.train_loader))


@pytest.mark.skipif(not hasattr(os, "sched_setaffinity"), reason="needs CPU affinity")
def test_threads_follow_the_cpu_affinity(photos):
    cores = os.sched_getaffinity(0)
    os.sched_setaffinity(0, {min(cores)})
    try:
        assert photos().train_loader.workers == 1
    finally:
        os.sched_setaffinity(0, cores)


@pytest.mark.cuda
@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_data_on_a_gpu_is_augmented_there(tmp_path):
    transforms = [{"name": "RandomCrop", "padding": 1}, "RandomHorizontalFlip"]
    loader = build(tmp_path, data={"name": "digits", "transforms": transforms}).train_loader
    there, here = (next(loader.iterate(0, 0, device))[0] for device in ("cuda", "cpu"))
    assert there.is_cuda
    torch.testing.assert_close(there.cpu(), here)
