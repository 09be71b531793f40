"""One loader over the training and the validation data, which batches as the training one does."""

import copy
from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any

import torch
from torch.utils import data
from torch.utils.data import DataLoader, Subset

from lrsearch.core.errors import InputError
from lrsearch.task import PreparedTask, Task
from lrsearch.training.data.loaders import LOADER_SETTINGS, length_of
from lrsearch.training.nested import SEQUENCES
from lrsearch.training.randomness import preserved_randomness

_TRANSFORMS = ("transform", "target_transform", "transforms")


def with_all_data(task: PreparedTask) -> PreparedTask:
    """The task with its validation data added to its training data."""
    loader = joined(task.train_loader, task.valid_loader)
    note = (
        f"Training on the training and validation data together: {length_of(loader):,} batches a "
        f"pass in place of {length_of(task.train_loader):,}. So nothing is validated."
    )
    notes = (*task.notes, note)
    return replace(task, train_loader=loader, notes=notes)


def growth(task: Task) -> float:
    """How many times as long a pass over all the data is as one over the training data."""
    loader = joined(task.train_loader, task.valid_loader)
    return (length_of(loader) or 1) / (length_of(task.train_loader) or 1)


def joined(train: Any, valid: Any) -> Iterable[Any]:
    """A loader like `train` that gives the data of `valid` too. Neither of them is changed.

    A kind of loader that lrsearch itself makes has a method `joined_with` for this.
    """
    if train is valid:
        raise _refusal("train_loader and valid_loader are the same already")
    if hasattr(train, "joined_with"):
        return train.joined_with(valid)
    if isinstance(train, SEQUENCES) and isinstance(valid, SEQUENCES):
        _check_same_form(*train[:1], *valid[:1])
        return [*train, *valid]
    (first, first_rows), (second, second_rows) = _rows(train, "train"), _rows(valid, "valid")
    if first is second and not set(first_rows).isdisjoint(second_rows):
        raise _refusal("the validation rows are among the training rows already")
    if (train.batch_size is None) != (valid.batch_size is None):
        raise _refusal("one data set gives samples and the other whole batches")
    second = transformed_like(first, second)
    with preserved_randomness():
        _check_batches_mix(train, first[first_rows[0]], second[second_rows[0]])
    dataset = _concatenated([_subset(first, first_rows), _subset(second, second_rows)])
    kept = {name: getattr(train, name) for name in LOADER_SETTINGS}
    return DataLoader(dataset, sampler=_sampler_like(train.sampler, dataset), **kept)


def transformed_like(train: Any, valid: Any) -> Any:
    """`valid` with the augmentation of `train`, if both keep it as torchvision does."""
    while type(train) is Subset:
        train = train.dataset
    if type(valid) is Subset:
        return Subset(transformed_like(train, valid.dataset), valid.indices)
    own = getattr(train, "__dict__", {})
    transforms = {name: own[name] for name in _TRANSFORMS if name in own}
    if type(valid) is not type(train) or not transforms:
        return valid
    valid = copy.copy(valid)
    vars(valid).update(transforms)
    return valid


def _rows(loader: Any, split: str) -> tuple[Any, Any]:
    """A loader's data set, and the indices in it that a pass visits."""
    name, kind = f"{split}_loader", type(loader).__name__
    if isinstance(loader, SEQUENCES):
        raise _refusal(f"{name} is a list of batches, and the other loader is not")
    if not isinstance(loader, DataLoader) or type(loader).__iter__ is not DataLoader.__iter__:
        raise _refusal(f"{name} is a {kind}, which makes its batches in its own way")
    dataset, sampler, batcher = loader.dataset, loader.sampler, loader.batch_sampler
    if isinstance(dataset, data.IterableDataset):
        raise _refusal(f"{name} reads a stream, whose samples cannot be mixed with others")
    if batcher is not None and (
        type(batcher) is not data.BatchSampler or loader.batch_size is None
    ):
        raise _refusal(f"{name} has a batch_sampler of its own")
    if type(sampler) is data.SubsetRandomSampler or isinstance(sampler, (*SEQUENCES, range)):
        return dataset, [int(index) for index in getattr(sampler, "indices", sampler)]
    size = length_of(dataset) or 0
    is_plain = type(sampler) in (data.SequentialSampler, data.RandomSampler)
    visits_all = is_plain and length_of(sampler) == size and not vars(sampler).get("replacement")
    if not (visits_all or type(sampler) is data.DistributedSampler):
        raise _refusal(f"the {type(sampler).__name__} of {name} picks samples in its own way")
    return dataset, range(size)


def _subset(dataset: Any, rows: Any) -> Any:
    return dataset if rows == range(len(dataset)) else Subset(dataset, rows)


def _concatenated(parts: list[Any]) -> data.Dataset[Any]:
    if all(type(part) is data.TensorDataset for part in parts):  # these are batched much faster
        columns = list(zip(*(part.tensors for part in parts), strict=True))
        if all(a.shape[1:] == b.shape[1:] and a.device == b.device for a, b in columns):
            return data.TensorDataset(*map(torch.cat, columns))
    return _JoinedDataset(parts)


class _JoinedDataset(data.ConcatDataset[Any]):
    def set_epoch(self, epoch: int) -> None:
        for part in self.datasets:
            getattr(part, "set_epoch", lambda _: None)(epoch)


def _sampler_like(sampler: Any, dataset: Any) -> Any:
    if type(sampler) is data.DistributedSampler:
        names = ("num_replicas", "rank", "shuffle", "seed", "drop_last")
        return data.DistributedSampler(dataset, **{name: getattr(sampler, name) for name in names})
    if type(sampler) in (data.RandomSampler, data.SubsetRandomSampler):
        return data.RandomSampler(dataset, generator=sampler.generator)
    return data.SequentialSampler(dataset)


def _check_batches_mix(train: DataLoader[Any], one: Any, other: Any) -> None:
    """Find out now, rather than in mid-run, if a batch cannot hold a sample of each."""
    _check_same_form(one, other)
    if (train.batch_size or 1) > 1:
        try:
            train.collate_fn([one, other])
        except Exception as error:  # the user's function may fail in any way
            raise _refusal(f"a sample of each does not make a batch ({error})") from error


def _check_same_form(*samples: Any) -> None:
    if len(forms := dict.fromkeys(map(_form, samples))) > 1:
        raise _refusal("the training data gives {}, and the validation data {}".format(*forms))


def _form(sample: Any) -> str:
    if isinstance(sample, Mapping):
        return f"the keys {', '.join(sorted(map(str, sample)))}"
    return f"{len(sample)} items" if isinstance(sample, SEQUENCES) else "one item"


def _refusal(reason: str) -> InputError:
    return InputError(
        f"The training and validation data cannot be joined: {reason}. Make a loader over all of "
        "the data yourself, and train on it with result.schedule.scheduler(optimizer)."
    )
