import itertools
import random
from dataclasses import replace

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader, Dataset, DistributedSampler, IterableDataset

from lrsearch import InputError
from lrsearch.training.batches import BatchSource
from tests import tiny
from tests.training import plain


class Noisy(Dataset):
    def __init__(self):
        self.rng, self.epoch = np.random.default_rng(), None

    def __len__(self):
        return 12

    def set_epoch(self, epoch):
        self.epoch = epoch

    def __getitem__(self, index):
        draws = [torch.rand(()).item(), random.random(), np.random.rand(), self.rng.random()]
        return torch.tensor([index, self.epoch, *draws], dtype=torch.float64)


class Stream(IterableDataset):
    def __len__(self):
        return 12

    def __iter__(self):
        return (torch.tensor([random.random(), np.random.rand()]) for _ in range(12))


class Endless:
    def __iter__(self):
        return (torch.rand(2) + number for number in itertools.count())


def read(loader, steps):
    batch_source = BatchSource(
        replace(tiny.make_task(), train_loader=loader), 0, torch.device("cpu"), None
    )
    try:
        return [batch_source.training(step).tolist() for step in steps]
    finally:
        batch_source.close()


LOADERS = {
    "own generator": lambda: DataLoader(Noisy(), 4, shuffle=True, generator=torch.Generator()),
    "set_epoch": lambda: DataLoader(data := Noisy(), 4, sampler=DistributedSampler(data, 1, 0)),
    "persistent": lambda: DataLoader(
        Noisy(), 4, shuffle=True, num_workers=2, persistent_workers=True
    ),
    "iterable": lambda: DataLoader(Stream(), 4, num_workers=1, persistent_workers=True),
    "endless": Endless,
}


@pytest.mark.parametrize("kind", LOADERS)
def test_any_loader_can_be_entered_in_the_middle_and_epochs_differ(kind):
    loader = LOADERS[kind]()
    whole = read(loader, range(9))
    assert read(loader, range(4, 9)) == read(LOADERS[kind](), range(4, 9)) == whole[4:]
    assert whole[:3] != whole[3:6]


def test_each_epoch_has_every_sample_once_in_a_new_order_and_is_told_its_number():
    rows = np.array(read(LOADERS["set_epoch"](), range(6))).reshape(2, 12, -1)
    assert (np.sort(rows[:, :, 0]) == np.arange(12)).all()
    assert (rows[0, :, 0] != rows[1, :, 0]).any()
    assert (rows[:, :, 1].T == [0, 1]).all()


@pytest.mark.parametrize("method", [None, pytest.param("spawn", marks=pytest.mark.slow)])
def test_loader_workers_change_no_batch(method):
    loader = DataLoader(Noisy(), 4, shuffle=True, num_workers=1, multiprocessing_context=method)
    assert read(loader, range(6)) == read(DataLoader(Noisy(), 4, shuffle=True), range(6))


@pytest.mark.parametrize("name", ["train_loader", "valid_loader"])
def test_a_one_shot_generator_is_refused_at_once(name):
    task = replace(tiny.make_task(), **{name: (batch for batch in tiny.batches(32, 8, 0))})
    with pytest.raises(InputError, match=f"{name} is a one-shot iterator or generator"):
        tiny.search(task, output="run")


class Lengthless:
    def __init__(self, batches):
        self.batches = batches

    def __iter__(self):
        yield from self.batches


def test_a_loader_that_wraps_a_generator_is_found_out_before_training():
    task = replace(tiny.make_task(), train_loader=Lengthless(iter(tiny.batches(32, 8, 0))))
    with pytest.raises(InputError, match="wraps a one-shot generator"):
        tiny.search(task)


def test_lengthless_and_endless_loaders_train_like_a_list():
    class Cycle(Lengthless):
        def __iter__(self):
            return itertools.cycle(self.batches)

    train, valid = tiny.batches(64, 8, 0), tiny.batches(64, 8, 1)

    def run(wrap, **settings):
        task = replace(tiny.make_task(), train_loader=wrap(train), valid_loader=wrap(valid))
        return tiny.search(task, **settings)

    reference = run(list)
    tiny.assert_same_run(run(Lengthless), reference)
    tiny.assert_same_run(run(Cycle, steps_per_epoch=8, valid_steps=8), reference)


def test_rungs_use_a_fixed_part_spread_over_the_validation_data():
    task = replace(tiny.make_task(), valid_loader=[torch.tensor(i) for i in range(40)])
    batch_source = BatchSource(task, 0, torch.device("cpu"), None)
    for _ in range(2):
        assert [int(batch) for _, batch in batch_source.validation(0.25)] == list(range(0, 40, 4))


class Claims(Lengthless):
    def __init__(self, batches, length):
        self.batches, self.length = batches, length

    def __len__(self):
        return self.length


@pytest.mark.parametrize("length", [2, 9])
def test_all_batches_are_used_whatever_the_length_says(length):
    train, valid = Claims(plain.TRAIN, length), Claims(plain.VALID, length)
    result = plain.unforked(plain.task_of(train=train, valid=valid))
    tiny.assert_same_run(result, plain.unforked(plain.task_of()))


def test_an_endless_loader_with_a_length_is_cut_there_and_says_so(caplog):
    class Forever(Claims):
        def __iter__(self):
            return itertools.cycle(self.batches)

    result = plain.unforked(
        plain.task_of(train=Forever(plain.TRAIN, 3), valid=Forever(plain.VALID, 3))
    )
    tiny.assert_same_run(result, plain.unforked(plain.task_of(train=plain.TRAIN[:3])))
    assert "train_loader has the length 3 but no end" in caplog.text


class Buckets:
    """Two batches in even passes and four in odd ones."""

    def set_epoch(self, epoch):
        self.size = 2 if epoch % 2 else 4

    def __len__(self):
        return 2

    def __iter__(self):
        return iter(torch.arange(8).view(-1, self.size).tolist())


@pytest.mark.parametrize("loader", [Buckets(), DataLoader(range(8), batch_sampler=Buckets())])
def test_passes_of_different_lengths_follow_each_other_whole(loader):
    task = replace(tiny.make_task(), train_loader=loader)

    def rows(steps):
        source = BatchSource(task, 0, torch.device("cpu"), None)
        return [[int(row) for row in source.training(step)] for step in steps]

    whole = rows(range(12))
    assert [row for batch in whole for row in batch] == [*range(8)] * 4
    assert rows([9, 2, 6, 7, 11]) == [whole[step] for step in (9, 2, 6, 7, 11)]


def test_a_loaders_generators_are_left_as_they_were():
    generator, data = torch.Generator().manual_seed(3), Noisy()
    before = generator.get_state(), data.rng.bit_generator.state
    read(DataLoader(data, 4, shuffle=True, generator=generator), range(4))
    assert torch.equal(generator.get_state(), before[0])
    assert data.rng.bit_generator.state == before[1]
