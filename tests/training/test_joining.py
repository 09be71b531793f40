import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.utils import data
from torch.utils.data import DataLoader, Subset, TensorDataset

from lrsearch import InputError
from lrsearch.training.data.joined_loader import joined


class Numbers(data.Dataset):
    def __init__(self, numbers, transform=int):
        self.numbers, self.transform = list(numbers), transform

    def __len__(self):
        return len(self.numbers)

    def __getitem__(self, index):
        return (self.transform(self.numbers[index]),)


class Stream(data.IterableDataset):
    def __iter__(self):
        return iter(range(4))


def loader_over(numbers, kind, **options):
    everything = Numbers(range(100))
    if kind == "sampler":
        return DataLoader(everything, sampler=data.SubsetRandomSampler(numbers), **options)
    if kind == "distributed":
        dataset = Numbers(numbers)
        return DataLoader(dataset, sampler=data.DistributedSampler(dataset, 1, 0), **options)
    dataset = TensorDataset(torch.tensor(numbers)) if kind == "tensors" else Numbers(numbers)
    dataset = Subset(everything, numbers) if kind == "subset" else dataset
    return DataLoader(dataset, shuffle=kind != "in order", **options)


@given(
    st.sampled_from(["sampler", "distributed", "tensors", "subset", "shuffled", "in order"]),
    st.integers(20, 50),
    st.integers(1, 20),
    st.integers(1, 9),
    st.booleans(),
)
def test_every_row_comes_once_and_is_batched_as_in_training(kind, train, valid, size, drop_last):
    rows, options = range(train + valid), {"batch_size": size, "drop_last": drop_last}
    first = loader_over(rows[:train], kind, collate_fn=lambda b: [int(x) for (x,) in b], **options)
    batches = list(joined(first, loader_over(rows[train:], kind, batch_size=64)))
    assert [*map(len, batches)] == [*map(len, DataLoader(rows, **options))]
    seen = [number for batch in batches for number in batch]
    assert len(set(seen)) == len(seen) and set(seen) <= set(rows)
    assert (seen == sorted(seen)) == (kind == "in order")


def test_validation_rows_get_the_training_transform_and_the_users_data_set_keeps_its_own():
    train, valid = Numbers([1, 2], lambda x: -x), Numbers([3, 4, 5])
    [(batch,)] = joined(DataLoader(train, 8), DataLoader(Subset(valid, [0, 2])))
    assert batch.tolist() == [-1, -2, -3, -5]
    assert valid[0] == (3,)


PLAIN = DataLoader(TensorDataset(torch.zeros(4, 2)), 2)


@pytest.mark.parametrize(
    ("other", "reason"),
    [
        (PLAIN, "the same already"),
        (DataLoader(PLAIN.dataset), "among the training rows"),
        (DataLoader(Stream()), "reads a stream"),
        (DataLoader([0, 1], sampler=data.WeightedRandomSampler([1, 2], 2)), "WeightedRandom"),
        (DataLoader([0, 1], sampler=data.RandomSampler([0, 1], num_samples=1)), "RandomSampler"),
        (DataLoader([0, 1], batch_sampler=[[0], [1]]), "batch_sampler"),
        (DataLoader(TensorDataset(torch.zeros(4, 3)), 2), "does not make a batch"),
        (DataLoader([{"x": 1}]), "the keys x"),
        (DataLoader([0, 1], batch_size=None), "whole batches"),
        ([torch.zeros(2, 2)], "list of batches"),
        (range(3), "is a range"),
    ],
)
def test_what_cannot_be_joined_is_refused_with_the_reason(other, reason):
    for loaders in ((PLAIN, other), (other, PLAIN)):
        with pytest.raises(InputError, match=reason):
            joined(*loaders)
