"""Data that the user's own function or class gives: data sets, or loaders ready to use."""

import inspect
from collections.abc import Iterable, Mapping, Sized
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from torch.utils.data import DataLoader, default_collate

from lrsearch.config import imports
from lrsearch.config.data import ImportedData
from lrsearch.core.errors import StudyError
from lrsearch.training.data import transformed_like
from lrsearch.zoo.data.loader import DataSource, Rows
from lrsearch.zoo.data.prepared import PreparedData, digest_of, loader_for
from lrsearch.zoo.data.splits import SPLITS, Splitter
from lrsearch.zoo.data.targets import IGNORE, Targets
from lrsearch.zoo.seeding import seeded

_NAME = ("data", "name")


@dataclass(frozen=True)
class DatasetSource(DataSource):
    """The user's map-style data sets, concatenated. Their transforms may use global generators."""

    items: torch.utils.data.ConcatDataset[Any]
    train: torch.utils.data.Dataset[Any]

    def augmenting_all(self) -> "DatasetSource":
        parts = [transformed_like(self.train, part) for part in self.items.datasets]
        return DatasetSource(torch.utils.data.ConcatDataset(parts), self.train)

    def finish(self, fetched: Rows, seed: int, device: torch.device) -> Any:
        with seeded(seed):
            samples = [self.items[row] for row in fetched.tolist()]
        if not (isinstance(samples[0], tuple | list) and len(samples[0]) > 1):
            raise StudyError.at(_NAME, "samples should be (input, target); for others, use task")
        inputs, targets, *extras = default_collate([[*map(_plain, each)] for each in samples])
        if targets.is_floating_point():
            return inputs, targets.float().reshape(len(targets), -1), *extras
        return inputs, targets.long(), *extras


def _plain(value: Any) -> Any:
    if isinstance(value, Image.Image):
        return torch.from_numpy(np.atleast_3d(np.array(value))).permute(2, 0, 1) / 255
    if isinstance(value, np.ndarray | Tensor) and "float64" in str(value.dtype):
        return torch.as_tensor(value, device="cpu").float()
    return value


def prepare(settings: ImportedData, base: Path, splitter: Splitter) -> PreparedData:
    parts = _parts(settings, base)
    loaders: Mapping[str, Iterable[Any]]
    if all(isinstance(part, DataLoader) for part in parts.values()):
        if "valid" not in parts or splitter.folds or settings.valid or settings.test:
            message = "gives loaders, which cannot be split; give (train, valid) or data sets"
            raise StudyError.at(_NAME, message)
        loaders, dataset = parts, parts["train"].dataset
    else:
        dataset = parts["train"]
        source = DatasetSource(torch.utils.data.ConcatDataset(list(parts.values())), dataset)
        given = [name for name, part in parts.items() for _ in range(len(part))]
        splits = splitter.split(given, labels=_labels(parts.values(), len(given)))
        loaders = {name: loader_for(name, source, rows, settings) for name, rows in splits.items()}

    with seeded(0):  # only a pass over the data tells its classes
        shape = next(iter(loaders["train"]))[0].shape[1:]
        seen = {name: _count_classes(loader) for name, loader in loaders.items()}
    targets = _targets(seen, getattr(dataset, "classes", ()))
    counts = {
        name: {label: tally.get(index, 0) for index, label in enumerate(targets.names)}
        for name, (_, tally) in seen.items()
        if targets.kind != "regression"
    }
    lengths = [len(part) for part in parts.values()]
    return PreparedData(loaders, targets, list(shape), counts, digest_of(lengths, shape, targets))


def _parts(settings: ImportedData, base: Path) -> dict[str, Any]:
    factory = imports.resolve(settings.name, base, _NAME)
    arguments = {
        key: str(base / Path(value).expanduser()) if key in ("path", "root") else value
        for key, value in settings.arguments.items()
    }
    if not callable(factory):
        raise StudyError.at(_NAME, "should be a function or a class that gives the data")
    if "batch_size" in inspect.signature(factory).parameters:
        arguments["batch_size"] = settings.batch_size
    made = imports.call(factory, arguments, ("data",))
    if isinstance(made, tuple | list) and len(made) <= len(SPLITS):
        made = dict(zip(SPLITS, made, strict=False))
    parts = dict(made) if isinstance(made, Mapping) else {"train": made}
    usable = all(
        isinstance(part, DataLoader | torch.utils.data.Dataset | list) and isinstance(part, Sized)
        for part in parts.values()
    )
    if not (usable and "train" in parts and parts.keys() <= set(SPLITS)):
        message = "should give a data set, or (train, valid) or (train, valid, test)"
        raise StudyError.at(_NAME, f"{message}, not {made!r:.60}")
    return parts


def _labels(datasets: Iterable[Any], count: int) -> Rows | None:
    """Labels to stratify by, where the data sets list them as torchvision's do."""
    labels = np.concatenate([np.ravel(getattr(each, "targets", ())) for each in datasets])
    return labels if len(labels) == count and labels.dtype.kind == "i" else None


def _count_classes(loader: Iterable[Any]) -> tuple[Tensor, dict[int, int]]:
    """One sample's target, and how often each class occurs."""
    tally: dict[int, int] = {}
    for _, targets, *_ in loader:
        if targets.is_floating_point():
            break
        values, counts = targets[targets != IGNORE].unique(return_counts=True)
        for value, count in zip(values.tolist(), counts.tolist(), strict=True):
            tally[value] = tally.get(value, 0) + count
    return targets[0], tally


def _targets(seen: Mapping[str, tuple[Tensor, dict[int, int]]], classes: Iterable[Any]) -> Targets:
    example = seen["train"][0]
    if example.is_floating_point():
        return Targets("regression", [str(index) for index in range(example.numel())])
    count = 1 + max(value for _, tally in seen.values() for value in tally)
    names = [str(name) for name in classes]
    names = names if len(names) >= count else [str(index) for index in range(count)]
    return Targets("segmentation" if example.ndim > 1 else "classification", names)
