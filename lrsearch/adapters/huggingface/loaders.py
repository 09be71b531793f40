"""The Trainer's loaders, with what a step must know beside each batch's inputs."""

import copy
import itertools
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
from torch.utils.data import DataLoader, RandomSampler
from transformers import Seq2SeqTrainer

from lrsearch.adapters.huggingface.template import TrainerTemplate
from lrsearch.core.errors import InputError
from lrsearch.core.seeds import derive_seed
from lrsearch.training.joining import joined
from lrsearch.training.loaders import Passes, has_exact_length, is_indexed, passes_over
from lrsearch.training.nested import sample_count

_LOADER_SETTINGS = (
    *("batch_size", "drop_last", "collate_fn", "timeout", "num_workers", "worker_init_fn"),
    *("multiprocessing_context", "prefetch_factor"),
)
_HOST = torch.device("cpu")


class GroupMember(NamedTuple):
    """One of the `size` batches whose gradients make one step of the optimizer.

    `items` is the Trainer's count of the whole group's labels, if its loss takes one. `weight` is
    the same for all members. A member without `inputs` only fills a short group up.
    """

    inputs: Any
    items: Any = None
    size: int = 1
    weight: Any = 0
    is_last: bool = False


class EvalBatch(NamedTuple):
    """`name` is that of its evaluation set, if there are several. It counts as `weight` rows."""

    inputs: Any
    name: str
    weight: int


def next_group(trainer: Any, batches: Iterator[Any], size: int) -> list[GroupMember]:
    """Up to `size` batches. The Trainer divides each one's loss by the labels of them all."""
    group, items = trainer.get_batch_samples(batches, size, trainer.args.device)
    total = sum(map(sample_count, group)) if items is None else items
    return [
        GroupMember(inputs, items, len(group), total / len(group), place == len(group))
        for place, inputs in enumerate(group, start=1)
    ]


class ShuffledLoader(DataLoader[Any]):
    """Shuffles as accelerate does: by the data's seed plus the pass's number."""

    run_seed: int
    data_seed: int

    def set_epoch(self, number: int) -> None:
        # lrsearch has just seeded torch for this pass. The shift is 0 under the Trainer's own seed,
        # and gives another order under any other, such as those of `verify`.
        shift = torch.initial_seed() ^ derive_seed(self.run_seed, "data", number)
        self.sampler.generator.manual_seed(self.data_seed + number + shift)  # type: ignore[attr-defined]


@dataclass
class GroupedStream:
    """A loader's batches as members of groups. With `fills`, a pass's last group is filled up."""

    loader: Iterable[Any]
    template: TrainerTemplate
    fills: bool
    _number: int = 0
    _passes: Passes | None = None

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_passes": None}  # a loader's workers stay in their process

    def set_epoch(self, number: int) -> None:
        self._number = number

    def joined_with(self, valid_loader: Any) -> "GroupedStream":
        return replace(self, loader=joined(self.loader, valid_loader), _passes=None)

    def __iter__(self) -> Iterator[GroupMember]:
        return self._members(torch.initial_seed(), 0)

    def _members(self, seed: int, start: int) -> Iterator[GroupMember]:
        size, trainer = self.template.args.gradient_accumulation_steps, self.template.make()
        self._passes = self._passes or passes_over(self.loader, "train_loader", _HOST)
        skipped = start % size
        batches = self._passes(seed, self._number, start - skipped)
        while group := next_group(trainer, batches, size):
            group += [GroupMember(None)] * (size - len(group)) * self.fills
            yield from group[skipped:]
            skipped = 0


class GroupedLoader(GroupedStream):
    """The same for a loader of known length, whose passes can be entered at any batch."""

    def __len__(self) -> int:
        length = len(self.loader)  # type: ignore[arg-type]
        return length + -length % self.template.args.gradient_accumulation_steps * self.fills

    def iterate(self, seed: int, start: int, device: Any) -> Iterator[GroupMember]:
        return self._members(seed, start)


def training_loader(trainer: Any) -> Any:
    loader, args = trainer.get_train_dataloader(), trainer.args
    sampler = getattr(loader, "sampler", None)
    is_seeded = loader in trainer.accelerator.prepared and (
        args.accelerator_config.use_seedable_sampler
    )
    if not (is_seeded and isinstance(sampler, RandomSampler) and loader.batch_size):
        return loader
    sampler = RandomSampler(
        sampler.data_source, sampler.replacement, sampler.num_samples, torch.Generator()
    )
    shuffled = ShuffledLoader(loader.dataset, sampler=sampler, **_settings(loader))
    shuffled.run_seed = args.seed
    shuffled.data_seed = args.seed if args.data_seed is None else args.data_seed
    return shuffled


def grouped(loader: Any, template: TrainerTemplate, fills: bool) -> Iterable[Any]:
    """Without accumulation the loader stays as it is, and a step takes a batch for a group."""
    if template.args.gradient_accumulation_steps == 1:
        return loader
    is_known = has_exact_length(loader) or (is_indexed(loader) and loader.batch_size)
    return (GroupedLoader if is_known else GroupedStream)(loader, template, fills)


@dataclass(frozen=True)
class _EvalCollator:
    collate: Callable[[Any], Any]
    name: str
    weight: int | None

    def __call__(self, samples: Any) -> EvalBatch:
        return EvalBatch(self.collate(samples), self.name, self.weight or len(samples))


@dataclass(frozen=True)
class EvalSets:
    """One evaluation set after another."""

    loaders: tuple[Iterable[Any], ...]

    def __iter__(self) -> Iterator[Any]:
        return itertools.chain(*self.loaders)


def evaluation_loaders(trainer: Any) -> dict[str, DataLoader[Any]]:
    """By the name of their set. That of a single set is empty."""
    if isinstance(trainer.eval_dataset, dict):
        return {name: _evaluation_loader(trainer, name) for name in trainer.eval_dataset}
    return {"": _evaluation_loader(trainer, None)}


def _evaluation_loader(trainer: Any, name: str | None) -> DataLoader[Any]:
    loader = trainer.get_eval_dataloader(name or trainer.eval_dataset)
    if not isinstance(loader, DataLoader):
        raise InputError(
            f"get_eval_dataloader should return a DataLoader, not {type(loader).__name__}."
        )
    # Only accelerate's `gather_for_metrics` notices that the last batch is shorter than the others.
    counts_rows = loader in trainer.accelerator.prepared and not isinstance(trainer, Seq2SeqTrainer)
    weight = None if counts_rows and loader.batch_size else trainer.args.eval_batch_size
    if getattr(loader.sampler, "generator", None) and loader.batch_size:
        # Sorted by length from a fixed seed, which lrsearch would replace with its own.
        loader = DataLoader(loader.dataset, sampler=list(loader.sampler), **_settings(loader))
    loader = copy.copy(loader)
    loader.collate_fn = _EvalCollator(loader.collate_fn, name or "", weight)
    return loader


def _settings(loader: DataLoader[Any]) -> dict[str, Any]:
    return {name: getattr(loader, name) for name in _LOADER_SETTINGS}
