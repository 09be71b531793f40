import itertools
import random
from dataclasses import replace

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.utils.data import DataLoader, Dataset, DistributedSampler, IterableDataset

from lrsearch import Callback, InputError
from lrsearch.training.data import batch_source as batches
from lrsearch.training.data.batch_source import BatchSource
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


@pytest.mark.slow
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
        return tiny.greedy(task, epochs=2, gammas=[0.5, 1], **settings)

    reference = run(list)
    tiny.assert_same_run(run(Lengthless), reference)
    tiny.assert_same_run(run(Cycle, steps_per_epoch=8, valid_steps=8), reference)


class Claims(Lengthless):
    def __init__(self, batches, length):
        self.batches, self.length = batches, length

    def __len__(self):
        return self.length


@pytest.mark.parametrize("length", [2, 9, 5000])
def test_all_batches_are_used_whatever_the_length_says(length):
    train, valid = Claims(plain.TRAIN, length), Claims(plain.VALID, length)
    result = plain.unforked(plain.task_of(train=train, valid=valid))
    tiny.assert_same_run(result, plain.unforked(plain.task_of()))


def test_an_endless_loader_with_a_length_is_cut_there_and_says_so(caplog, monkeypatch):
    monkeypatch.setattr(batches, "_COUNT_LIMIT", 100)

    class Forever(Claims):
        def __iter__(self):
            return itertools.cycle(self.batches)

    result = plain.unforked(
        plain.task_of(train=Forever(plain.TRAIN, 3), valid=Forever(plain.VALID, 3))
    )
    tiny.assert_same_run(result, plain.unforked(plain.task_of(train=plain.TRAIN[:3])))
    assert "train_loader has the length 3 but no end" in caplog.text


@pytest.mark.parametrize(
    ("name", "key"), [("train_loader", "steps_per_epoch"), ("valid_loader", "valid_steps")]
)
def test_an_endless_loader_without_a_length_is_refused(name, key, monkeypatch):
    monkeypatch.setattr(batches, "_COUNT_LIMIT", 100)

    class Cycle(Lengthless):
        def __iter__(self):
            return itertools.cycle(self.batches)

    with pytest.raises(InputError, match=f"{name} seems endless.*set {key}"):
        tiny.search(replace(tiny.make_task(), **{name: Cycle(plain.VALID)}))


class Curriculum(Dataset):
    rows = 8

    def set_epoch(self, epoch):
        self.rows = 8 * (epoch + 1)

    def __len__(self):
        return self.rows

    def __getitem__(self, index):
        return plain.TRAIN[index // 16][0][index % 16], plain.TRAIN[index // 16][1][index % 16]


def test_passes_that_grow_are_refused_or_with_a_length_for_the_epoch_used_whole():
    with pytest.raises(InputError, match=r"from 2 batches.* to 6.*steps_per_epoch"):
        plain.unforked(plain.task_of(train=DataLoader(Curriculum(), 4)))
    result = plain.unforked(plain.task_of(train=DataLoader(Curriculum(), 4)), steps_per_epoch=4)
    task = plain.task_of(train=DataLoader(data := Curriculum(), 4))
    assert tiny.same_weights(
        result.state_dict("latest"), plain.train(task, after_epoch=data.set_epoch)
    )


@pytest.mark.parametrize("epochs", [2, 5])
def test_a_stream_that_grows_by_its_own_count_of_passes_is_refused(epochs):
    class Grows:
        def __init__(self, growth):
            self.passes, self.growth = 0, growth

        def __iter__(self):
            self.passes += 1
            return iter(plain.TRAIN * 2 + plain.TRAIN[:1] * self.growth * self.passes)

    with pytest.raises(InputError, match=r"length changes.*steps_per_epoch"):
        plain.unforked(plain.task_of(train=Grows(4 if epochs == 2 else 1)), epochs=epochs)


class Rotates:
    """Each pass moves its list on in place, by more than the pass before."""

    def __init__(self, kind=list):
        self.rows, self.passes = kind(range(7)), 0

    def __iter__(self):
        self.passes += 1
        self.rows[:] = np.roll(self.rows, self.passes).tolist()
        return (torch.tensor([row]) for row in self.rows)


@given(
    steps=st.lists(st.integers(0, 60), max_size=8),
    kind=st.sampled_from([list, np.array]),
    wrap=st.sampled_from([lambda x: x, lambda x: DataLoader(range(7), batch_sampler=x)]),
)
def test_a_loader_with_its_own_state_gives_a_plain_loops_batches_in_any_order(steps, kind, wrap):
    judge, own = wrap(Rotates(kind)), Rotates(kind)
    wanted = [batch.tolist() for _ in range(9) for batch in judge]
    assert read(wrap(own), steps) == [wanted[step] for step in steps]
    assert (list(own.rows), own.passes) == (list(range(7)), 0)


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


class OneBuffer:
    """Writes each batch into the same tensor."""

    def __iter__(self):
        buffer = torch.zeros(1)
        return (buffer.fill_(number) for number in range(50))


def test_batches_that_are_loaded_ahead_keep_their_own_values():
    assert read(OneBuffer(), range(50)) == [[number] for number in range(50)]


@pytest.mark.parametrize("by", ["callback", "step"])
def test_no_batch_is_loaded_ahead_of_code_that_may_change_the_data(by):
    class Remembers(Dataset):
        seen = 0

        def __len__(self):
            return 12

        def __getitem__(self, index):
            return torch.tensor(Remembers.seen)

    own = {"callbacks": [Callback()]} if by == "callback" else {"step": plain.loss_of}
    task = plain.task_of(train=DataLoader(Remembers()), **own)
    source = BatchSource(task, 0, torch.device("cpu"), None)
    for Remembers.seen in range(12):
        assert source.training(Remembers.seen) == Remembers.seen


def test_a_loaders_generators_are_left_as_they_were():
    generator, data = torch.Generator().manual_seed(3), Noisy()
    before = generator.get_state(), data.rng.bit_generator.state
    read(DataLoader(data, 4, shuffle=True, generator=generator), range(4))
    assert torch.equal(generator.get_state(), before[0])
    assert data.rng.bit_generator.state == before[1]
