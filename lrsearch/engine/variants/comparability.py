"""Whether a variant's scores can be set beside the first one's, and which loaders they share."""

import itertools
from collections.abc import Iterator, Mapping
from contextlib import closing
from typing import Any

from torch import Tensor

from lrsearch.config.resolved import plain
from lrsearch.core.errors import InputError
from lrsearch.engine.jobs import OpenJob
from lrsearch.engine.ranks import rank_and_size
from lrsearch.training.data import BatchSource, length_of, rows_of
from lrsearch.training.nested import is_equal, sample_count, tensors_in
from lrsearch.training.step import TARGETS

_COMPARED_BATCHES = 16


class NotComparableError(InputError):
    """A variant works, but its scores would say nothing beside the first one's."""


def check_same_measure(first: OpenJob, other: OpenJob) -> None:
    ours, theirs, study = first.job.task, other.job.task, first.job.study
    if first.columns.keys() != other.columns.keys():
        odd = ", ".join(sorted(first.columns.keys() ^ other.columns.keys()))
        raise NotComparableError(f"the task has other scores ({odd})")
    if odd := ", ".join(k for k in ours.settings if ours.settings[k] != theirs.settings.get(k)):
        raise NotComparableError(f"the task brings other settings ({odd}), which all must share")
    if ours.about.get("targets") != theirs.about.get("targets"):
        raise NotComparableError("the task predicts something else")
    if study.monitor.endswith("loss") and _loss_settings(ours.loss) != _loss_settings(theirs.loss):
        raise NotComparableError(
            f"the loss is another, and so is what {study.monitor} means. Monitor a metric, or "
            "search the loss's attribute, as in loss.label_smoothing, which validation leaves out"
        )
    rows = [rows_of(task.train_loader) for task in (ours, theirs)]
    if None not in rows and rows[0] != rows[1]:
        raise NotComparableError(
            f"an epoch has {rows[1]:,} samples and not {rows[0]:,}, but variants are compared at "
            "equal samples seen"
        )
    lengths = [length_of(task.train_loader) for task in (ours, theirs)]
    sizes = [sample_count(each.first_batches["training"]) for each in (first, other)]
    if study.steps_per_epoch and (lengths[0], sizes[0]) != (lengths[1], sizes[1]):
        raise NotComparableError(
            "batches have another size, so an epoch of steps_per_epoch batches would too. Remove "
            "steps_per_epoch, or search accumulate"
        )


def _loss_settings(loss: Any) -> Any:
    """Of torch's own losses. Any other may hold what depends on the model, such as its width."""
    if not type(loss).__module__.startswith("torch.nn."):
        return None
    numbers = {k: v for k, v in vars(loss).items() if isinstance(v, int | float | str)}
    return type(loss), numbers | {"training": None}, plain(dict(loss.named_buffers()))


def is_split_anew(first: OpenJob, other: OpenJob) -> bool:
    """Whether the variant has other validation samples by chance. Any other cause is refused.

    A split that draws on the global generator moves with the size of a model made before it.
    """
    ours, theirs = first.job.task, other.job.task
    rows = [rows_of(task.valid_loader) for task in (ours, theirs)]
    is_as_large = None in rows or rows[0] == rows[1]
    if is_as_large and _agree(first.batch_source, other.batch_source):
        return False
    if not (is_as_large and _has_a_random_split(first)):
        if is_as_large and _targets_in(first.first_batches["validation"]) is None:
            return False  # only the inputs are known to differ, as preprocessing makes them
        raise NotComparableError("other samples or targets are validated")
    if first.job.clock.steps_per_epoch != other.job.clock.steps_per_epoch:
        raise NotComparableError(
            "the task draws another split of its data. Give the split a generator of its own"
        )
    return True


def trains_on_the_same(first: OpenJob, other: OpenJob) -> bool:
    return is_equal(first.first_batches["training"], other.first_batches["training"])


def check_may_borrow(data_keys: set[str]) -> None:
    """A variant that gets the first one's loaders would lose its own values of `data_keys`."""
    if data_keys:
        raise NotComparableError(
            "the task draws another split of its data, and the first variant's data would ignore "
            f"{', '.join(sorted(data_keys))}. Give the split a generator of its own"
        )


def _has_a_random_split(first: OpenJob) -> bool:
    job = first.job
    if not first.takes_other_loaders:
        return False
    task = first.maker.original(job.arguments, seed=job.study.seed + 1)
    with closing(BatchSource(task, job.study.seed, job.runtime.device, None)) as source:
        return not _agree(first.batch_source, source)


def _targets_in(batch: Any) -> Tensor | None:
    if isinstance(batch, Mapping):
        targets = next((batch[key] for key in TARGETS if key in batch), None)
    else:
        targets = batch[1] if isinstance(batch, list | tuple) and len(batch) > 1 else None
    return targets if isinstance(targets, Tensor) and targets.dim() else None


def _samples(source: BatchSource) -> Iterator[Tensor]:
    """The first validation samples' targets, or their inputs if no targets can be made out."""
    for _, batch in itertools.islice(source.validation(), _COMPARED_BATCHES):
        targets = _targets_in(batch)
        tensors = (each for each in tensors_in(batch if targets is None else targets) if each.dim())
        yield from next(tensors, ())


def _agree(ours: BatchSource, theirs: BatchSource) -> bool:
    """Sequences are padded to their batch's longest, so only their common start must be equal."""
    # One pass ends before the other begins, since the two may read the same loader.
    for one, other in zip(list(_samples(ours)), _samples(theirs), strict=False):
        length = min(len(one), len(other)) if one.dim() == other.dim() == 1 else None
        if not (is_equal(one, other) if length is None else is_equal(one[:length], other[:length])):
            return False
    return True


def shared_loaders(first: OpenJob, other: OpenJob) -> tuple[bool, bool]:
    """Whether the variant can use the first one's training batches, and its validation batches.

    Training loaders may differ in a rare augmentation, so only the very same one is shared.
    """
    batches = [each.first_batches["validation"] for each in (first, other)]
    ours, theirs = (_first_rows(batch, min(map(sample_count, batches))) for batch in batches)
    is_same = first.job.task.valid_loader is other.job.task.valid_loader
    shares_validation = is_same or (bool(ours) and is_equal(ours, theirs))
    if not shares_validation and rank_and_size()[1] > 1:
        raise NotComparableError(
            "the validation inputs are prepared otherwise, which does not work under torchrun"
        )
    return first.job.task.train_loader is other.job.task.train_loader, shares_validation


def _first_rows(batch: Any, count: int) -> list[Tensor]:
    return [tensor[:count] for tensor in tensors_in(batch) if tensor.dim()]
