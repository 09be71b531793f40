"""Data that is ready to train on, whatever it came from."""

import hashlib
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

import joblib
import numpy as np
import torch
from torch import Tensor

from lrsearch.config.data import DataSettings
from lrsearch.core.errors import Key, StudyError, did_you_mean
from lrsearch.zoo.data.loader import DataSource, Loader, Rows
from lrsearch.zoo.data.targets import Targets
from lrsearch.zoo.messages import listed

_VALID_BATCHES = 8
"""A rung validates on only some of the batches, so even a small split is cut into this many."""


@dataclass(frozen=True)
class PreparedData:
    """`about` holds what prediction needs to repeat the preprocessing, as JSON."""

    loaders: Mapping[str, Iterable[Any]]
    targets: Targets
    input_shape: Sequence[int]
    class_counts: Mapping[str, Mapping[str, int]]
    digest: str
    notes: Sequence[str] = ()
    about: Mapping[str, Any] = field(default_factory=dict)

    def record(self) -> dict[str, Any]:
        """What a run stores of its data: enough to rebuild the model and to predict with it."""
        sizes = {"input_shape": self.input_shape, "class_counts": self.class_counts}
        return {"targets": asdict(self.targets), **sizes, **self.about}

    def training_rows(self) -> tuple[Tensor, Tensor]:
        """A table's inputs and targets at once, in the split's own shuffled order."""
        loader = self.loaders["train"]
        assert isinstance(loader, Loader)
        return loader.source.finish(loader.rows, 0, torch.device("cpu"))

    def summary(self) -> list[str]:
        """What the user is told of the data: its sizes and classes, and then the `notes`."""
        sizes = [
            f"{len(loader.rows if isinstance(loader, Loader) else loader.dataset):,} {split}"  # type: ignore[attr-defined]
            for split, loader in self.loaders.items()
        ]
        lines = [f"Samples: {', '.join(sizes)}."]
        if not (counts := self.class_counts.get("train")):
            return [*lines, f"Regression of {listed(self.targets.names)}.", *self.notes]
        unit = "pixels" if self.targets.kind == "segmentation" else "samples"
        classes = listed([f"{name} ({count:,})" for name, count in counts.items()], 12)
        lines.append(f"{len(counts)} classes, with their training {unit}: {classes}.")
        usual = sorted(counts.values())[len(counts) // 2]
        if rare := [repr(name) for name, count in counts.items() if count <= 1 < usual / 2]:
            lines.append(f"At most one training sample, so perhaps misspelt: {listed(rare)}.")
        return [*lines, *self.notes]


def loader_for(
    split: str, source: DataSource, rows: Rows, settings: DataSettings, workers: int = 0
) -> Loader:
    if split == "train":
        return Loader(source, rows, settings.batch_size, shuffle=True, workers=workers)
    size = min(settings.batch_size, max(2, -(-len(rows) // _VALID_BATCHES)))
    return Loader(source, rows, size, workers=workers)


def digest_of(*parts: Tensor | object) -> str:
    digest = hashlib.sha256()
    for part in parts:
        is_tensor = isinstance(part, Tensor)
        digest.update(np.ascontiguousarray(part).data if is_tensor else repr(part).encode())
    return digest.hexdigest()[:16]


def existing_path(base: Path, written: str, key: Key) -> Path:
    """The file or folder at a path that the study gives under `key`."""
    path = (base / Path(written).expanduser()).absolute()
    if not path.exists():
        near = did_you_mean(path.name, [other.name for other in path.parent.glob("*")])
        hint = near if near.startswith("; did") else " (paths start at the study file's folder)"
        raise StudyError.at(key, f"there is no {path}{hint}")
    return path


def given_paths(settings: DataSettings, base: Path) -> dict[str, Path]:
    """`path` as the training split, and `valid` and `test` where they are paths too."""
    written = {key: getattr(settings, key) for key in ("path", "valid", "test")}
    return {
        "train" if key == "path" else key: existing_path(base, value, ("data", key))
        for key, value in written.items()
        if isinstance(value, str)
    }


def loading_threads() -> int:
    return min(8, joblib.cpu_count())  # which respects CPU affinity and a container's quota
