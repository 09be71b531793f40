"""The schedule that a search found, as a file, a table or a torch scheduler."""

from __future__ import annotations

import bisect
import csv
import io
import json
import math
import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, overload

from lrsearch.core import outputs
from lrsearch.core.errors import InputError, did_you_mean
from lrsearch.core.lineage import Recipe
from lrsearch.core.spreadsheet import inert

if TYPE_CHECKING:
    import pandas as pd
    from torch.optim import Optimizer
    from torch.optim.lr_scheduler import LRScheduler

FORMAT = 1


class Schedule(Sequence[dict[str, Any]]):
    """The winning lineage: one entry for each round, with its steps and values."""

    def __init__(self, recipe: Recipe) -> None:
        self._recipe = recipe
        self._ends = [segment.end for segment in recipe.segments]

    @classmethod
    def from_json(cls, path: str | os.PathLike[str]) -> Schedule:
        """Read what `to_json` wrote."""
        try:
            return cls(parse_recipe(json.loads(Path(path).read_bytes())))
        except (OSError, ValueError) as error:
            raise InputError(f"{path} cannot be read as a schedule: {error}") from None

    def __len__(self) -> int:
        return len(self._ends)

    @overload
    def __getitem__(self, index: int) -> dict[str, Any]: ...
    @overload
    def __getitem__(self, index: slice) -> list[dict[str, Any]]: ...
    def __getitem__(self, index: int | slice) -> Any:
        if isinstance(index, slice):
            return [self[each] for each in range(len(self))[index]]
        segment = self._recipe.segments[index]
        epoch = segment.end / self._recipe.clock.steps_per_epoch
        return {
            "start_step": segment.start,
            "end_step": segment.end,
            "end_epoch": epoch,
        } | segment.values

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Schedule) and self._recipe == other._recipe

    __hash__ = None  # type: ignore[assignment]

    def __repr__(self) -> str:
        return f"Schedule({list(self)})"

    @property
    def steps(self) -> int:
        """The number of training batches that the schedule covers."""
        return self._ends[-1] if self._ends else 0

    def lr_at(self, step: int) -> float:
        """The rate of training step `step` (from 0), with the envelope. The last one holds on."""
        if self._recipe.rates_are_set:
            raise InputError(
                "A callback, or other code of yours, set this run's rates, so the schedule does "
                "not have them. See optimizer_lr in the history. To get a whole schedule, give "
                "the callback's shape as the envelope."
            )
        step = min(step, self.steps - 1)
        segment = self._recipe.segments[bisect.bisect_right(self._ends, step)]
        return segment.values["lr"] * self._recipe.clock.factor(step, segment.ramp)

    def values_at(self, step: int) -> Mapping[str, Any]:
        """The searched values in force at a step. Here "lr" is the rate before the envelope."""
        index = bisect.bisect_right(self._ends, min(step, self.steps - 1))
        return dict(self._recipe.segments[index].values)

    def scheduler(self, optimizer: Optimizer, *, accumulate: int = 1) -> LRScheduler:
        """A torch scheduler that sets these rates. Step it after each batch.

        With `accumulate`, step it after each step of the optimizer instead. That comes after so
        many batches, and at the end of an epoch.
        """
        from lrsearch.core.scheduler import FoundLR

        if accumulate < 1:
            raise InputError(f"accumulate should be 1 or more, not {accumulate}.")
        return FoundLR(optimizer, partial(self._at, accumulate))

    def to_dict(self) -> dict[str, Any]:
        return {"format": FORMAT, **asdict(self._recipe)}

    def to_json(self, path: str | os.PathLike[str] | None = None) -> str:
        """The whole schedule, for `from_json` or a study's `search.schedule`."""
        return _saved(json.dumps(self.to_dict(), indent=2) + "\n", path)

    def to_csv(self, path: str | os.PathLike[str] | None = None) -> str:
        """A row for each step: the searched values, and `optimizer_lr`, the rate to use."""
        names = list(dict.fromkeys(name for s in self._recipe.segments for name in s.values))
        writer = csv.writer(text := io.StringIO(), lineterminator="\n")
        writer.writerow(map(inert, ["step", "epoch", "optimizer_lr", *names]))
        for row in self._rows():
            cells = [row.get(name, "") for name in ("step", "epoch", "optimizer_lr", *names)]
            writer.writerow([inert(cell) if isinstance(cell, str) else cell for cell in cells])
        return _saved(text.getvalue(), path)

    def to_frame(self) -> pd.DataFrame:
        """The rows of `to_csv`."""
        import pandas as pd

        return pd.DataFrame(self._rows())

    def _at(self, accumulate: int, update: int) -> tuple[float, Mapping[str, Any]]:
        """A step of the optimizer has the rate of its last batch."""
        length = self._recipe.clock.steps_per_epoch
        epoch, within = divmod(update, math.ceil(length / accumulate))
        step = epoch * length + min(length, (within + 1) * accumulate) - 1
        return self.lr_at(step), self.values_at(step)

    def _rows(self) -> Iterator[dict[str, Any]]:
        for step in range(self.steps):
            where = {"step": step, "epoch": self._recipe.clock.epoch_of(step + 1)}
            yield where | {"optimizer_lr": self.lr_at(step)} | dict(self.values_at(step))


def parse_recipe(data: Any) -> Recipe:
    """Raises ValueError, with the reason, unless `data` is what `Schedule.to_dict` gives."""
    from pydantic import TypeAdapter, ValidationError

    if not isinstance(data, Mapping) or not isinstance(data.get("format"), int):
        raise ValueError(f"it is not a schedule that lrsearch wrote: it lacks `format: {FORMAT}`")
    if data["format"] > FORMAT:
        raise ValueError(f"its format {data['format']} needs a newer lrsearch")
    try:
        recipe = TypeAdapter(Recipe).validate_json(json.dumps(data))
    except ValidationError as error:
        faults = (f"{'.'.join(map(str, each['loc']))}: {each['msg']}" for each in error.errors())
        raise ValueError("; ".join(faults)) from None
    _check_keys({key: data[key] for key in ("clock", "segments")}, asdict(recipe))
    if recipe.kind == "mean" and not recipe.window:
        raise ValueError("its kind is mean, so it needs the `window` of steps to average over")
    if min(recipe.clock.epochs, recipe.clock.steps_per_epoch) < 1 or not recipe.segments:
        raise ValueError("it has no steps")
    reached = 0
    for number, segment in enumerate(recipe.segments, start=1):
        rate = segment.values.get("lr")
        if not (isinstance(rate, int | float) and rate > 0):
            raise ValueError(f"segment {number} needs an lr above 0")
        if not reached == segment.start < segment.end <= recipe.clock.total:
            raise ValueError(f"segment {number} should start at step {reached} and end in the run")
        reached = segment.end
    return recipe


def _check_keys(given: Any, known: Any) -> None:
    """A schedule that is pasted into a study gets edited, and a misspelt key would do nothing."""
    if isinstance(given, Mapping) and isinstance(known, dict):
        for key, value in given.items():
            if key not in known:
                raise ValueError(f"it has the unknown key {key!r}{did_you_mean(key, known)}")
            _check_keys(value, known[key])
    elif isinstance(given, list) and isinstance(known, tuple):
        for pair in zip(given, known, strict=True):
            _check_keys(*pair)


def _saved(text: str, path: str | os.PathLike[str] | None) -> str:
    if path is not None:
        outputs.save(Path(path), text)
    return text
