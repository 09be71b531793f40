"""Seeded splits: stratified, by group or in time order, once or as one of several folds."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from lrsearch.config.data import DataSettings
from lrsearch.core.errors import InputError, StudyError
from lrsearch.core.seeds import derive_seed
from lrsearch.zoo.data.loader import Rows

SPLITS = ("train", "valid", "test")
Splits = dict[str, Rows]


@dataclass(frozen=True)
class Splitter:
    """Splits rows as the study asks. `fold` counts from 0, and does not change the test rows."""

    settings: DataSettings
    seed: int
    folds: int | None = None
    fold: int | None = None

    def split(
        self,
        given: Sequence[str],
        *,
        labels: Rows | None = None,
        groups: Sequence[str] | None = None,
        times: NDArray[Any] | None = None,
    ) -> Splits:
        """The shuffled rows of each split. `given` names the split of each row's file or folder."""
        rng = np.random.default_rng(derive_seed(self.seed, "split"))
        labels = np.zeros(len(given), dtype=np.int64) if labels is None else labels
        origins = np.asarray(given)
        train, valid, test = (np.flatnonzero(origins == name) for name in SPLITS)
        for name, rows in (("valid", valid), ("test", test)):
            if len(rows) and isinstance(getattr(self.settings, name), float):
                message = f"the data comes with its own {name} split; leave this share out"
                raise StudyError.at(("data", name), message)

        # Every split sorts the rows by a key (time, group or position) and cuts between keys.
        def sort(rows: Rows) -> tuple[Rows, NDArray[Any]]:
            if times is None and groups is None:
                return _stratified(rows, labels, rng), np.arange(len(rows))
            keys = (times if times is not None else _shuffled_ids(groups or (), rng))[rows]
            order = np.argsort(keys, kind="stable")
            return rows[order], keys[order]

        total = len(train)
        if isinstance(self.settings.test, float):
            ordered, keys = sort(train)
            train, test = np.split(ordered, [_cut(keys, total * (1 - self.settings.test))])
        if self.folds and self.fold is not None:
            ordered, keys = sort(np.concatenate([train, valid]))
            train, valid = self._fold(ordered, keys, forward_only=times is not None)
        elif not len(valid):
            share = self.settings.valid if isinstance(self.settings.valid, float) else 0.2
            ordered, keys = sort(train)
            train, valid = np.split(ordered, [_cut(keys, len(train) - total * share)])
        if len(train) < 2 or not len(valid):
            raise InputError(
                f"too little data to split: {len(train)} samples are left for training and "
                f"{len(valid)} for validation"
                + (f", from {len(set(groups))} groups" if groups is not None else "")
            )
        parts = zip(SPLITS, (train, valid, test), strict=True)
        return {name: self._shuffled(rows, labels, name) for name, rows in parts if len(rows)}

    def _fold(self, ordered: Rows, keys: NDArray[Any], forward_only: bool) -> tuple[Rows, Rows]:
        assert self.folds and self.fold is not None
        # In time order, the earliest block is only ever trained on.
        blocks, block = self.folds + forward_only, self.fold + forward_only
        edges = np.flatnonzero(keys[1:] != keys[:-1]) + 1
        if len(edges) + 1 < blocks:
            message = f"is more than the data allows: it can be cut into {len(edges) + 1} parts"
            raise StudyError.at(("folds",), message)
        cuts, first = [0], 0
        for index in range(1, blocks):  # leave at least one key for each later block
            free = edges[first : len(edges) - (blocks - 1 - index)]
            first += int(np.abs(free - len(ordered) * index / blocks).argmin()) + 1
            cuts.append(int(edges[first - 1]))
        before, inside, after = np.split(ordered, [*cuts, len(ordered)][block : block + 2])
        return (before if forward_only else np.concatenate([before, after])), inside

    def _shuffled(self, rows: Rows, labels: Rows, name: str) -> Rows:
        """Stratified, because rungs and `limit` use only the first rows."""
        rng = np.random.default_rng(derive_seed(self.seed, "order", name))
        return _stratified(rows, labels, rng)[: self.settings.limit]


def _stratified(rows: Rows, labels: Rows, rng: np.random.Generator) -> Rows:
    """Shuffle so that each class is spread evenly, with one row of each class at the front."""
    rows = rng.permutation(rows)
    rows = rows[np.argsort(labels[rows], kind="stable")]
    _, starts, counts = np.unique(labels[rows], return_index=True, return_counts=True)
    ranks = np.arange(len(rows)) - np.repeat(starts, counts)
    places = (ranks + np.repeat(rng.random(len(counts)), counts)) / np.repeat(counts, counts)
    return rows[np.argsort(np.where(ranks == 0, places - 1, places), kind="stable")]


def _shuffled_ids(groups: Sequence[str], rng: np.random.Generator) -> Rows:
    names, ids = np.unique(np.asarray(groups), return_inverse=True)
    return rng.permutation(len(names))[ids]


def _cut(keys: NDArray[Any], near: float) -> int:
    """The index nearest to `near` that does not part rows with equal keys."""
    edges = np.flatnonzero(keys[1:] != keys[:-1]) + 1
    return int(edges[np.abs(edges - near).argmin()]) if len(edges) else len(keys)


def check_classes(
    splits: Splits, labels: Rows, names: Sequence[str], where: Callable[[int], str]
) -> None:
    """Refuse classes that could not be learnt. `where` names the file or line of a row."""
    if len(names) < 2:
        raise InputError(f"{where(0)}: every sample is of class {names[0]!r}; it takes two classes")
    for split, rows in splits.items():
        if len(unseen := rows[~np.isin(labels[rows], labels[splits["train"]])]):
            row = int(unseen.min())
            raise InputError(
                f"{where(row)}: class {names[labels[row]]!r} is in the {split} split, "
                "but has no training sample"
            )
