"""The schedule that a search found, as a file, a table or a torch scheduler."""

from __future__ import annotations

import bisect
import csv
import io
import json
import math
import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, overload

from lrsearch.core import outputs
from lrsearch.core.envelope import Clock, Ramp
from lrsearch.core.errors import InputError, did_you_mean
from lrsearch.core.records import Kind, Values
from lrsearch.core.spreadsheet import inert

if TYPE_CHECKING:
    import pandas as pd
    from torch.optim import Optimizer
    from torch.optim.lr_scheduler import LRScheduler

FORMAT = 1


@dataclass(frozen=True)
class Segment:
    """The values that were in force from step `start` to step `end`."""

    start: int
    end: int
    values: Values
    ramp: Ramp | None = None


@dataclass(frozen=True, repr=False)
class Schedule(Sequence[dict[str, Any]]):
    """All it takes to train a lineage again. It reads as a list with an entry for each round.

    Args:
        kind: Which of its weights to take at the end. Mean weights are averaged over `window`.
        rates_are_set: Whether the user's code set other rates, as it will again in a replay.
    """

    clock: Clock
    segments: tuple[Segment, ...]
    kind: Kind = "raw"
    window: tuple[int, int] | None = None
    rates_are_set: bool = False

    @classmethod
    def from_json(cls, path: str | os.PathLike[str]) -> Schedule:
        """Read what `to_json` wrote."""
        try:
            return parse_schedule(json.loads(Path(path).read_bytes()))
        except (OSError, ValueError) as error:
            raise InputError(f"{path} cannot be read as a schedule: {error}") from None

    def __len__(self) -> int:
        return len(self.segments)

    @overload
    def __getitem__(self, index: int) -> dict[str, Any]: ...
    @overload
    def __getitem__(self, index: slice) -> list[dict[str, Any]]: ...
    def __getitem__(self, index: int | slice) -> Any:
        if isinstance(index, slice):
            return [self[each] for each in range(len(self))[index]]
        segment = self.segments[index]
        epoch = segment.end / self.clock.steps_per_epoch
        return {
            "start_step": segment.start,
            "end_step": segment.end,
            "end_epoch": epoch,
        } | segment.values

    def __repr__(self) -> str:
        return f"Schedule({list(self)})"

    @property
    def steps(self) -> int:
        """The number of training batches that the schedule covers."""
        return self.segments[-1].end if self.segments else 0

    def lr_at(self, step: int) -> float:
        """The rate of training step `step` (from 0), with the envelope. The last one holds on."""
        if self.rates_are_set:
            raise InputError(
                "A callback, or other code of yours, set this run's rates, so the schedule does "
                "not have them. See optimizer_lr in the history. To get a whole schedule, give "
                "the callback's shape as the envelope."
            )
        segment = self._segment_at(step := min(step, self.steps - 1))
        return segment.values["lr"] * self.clock.factor(step, segment.ramp)

    def values_at(self, step: int) -> Mapping[str, Any]:
        """The searched values in force at a step. Here "lr" is the rate before the envelope."""
        return dict(self._segment_at(min(step, self.steps - 1)).values)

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
        return {"format": FORMAT, **asdict(self)}

    def to_json(self, path: str | os.PathLike[str] | None = None) -> str:
        """The whole schedule, for `from_json` or a study's `search.schedule`."""
        return _saved(json.dumps(self.to_dict(), indent=2) + "\n", path)

    def to_csv(self, path: str | os.PathLike[str] | None = None) -> str:
        """A row for each step: the searched values, and `optimizer_lr`, the rate to use."""
        names = list(dict.fromkeys(name for s in self.segments for name in s.values))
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

    def stretched(self, clock: Clock) -> Schedule:
        """The same shape over a run of another length."""

        def scale(step: int) -> int:
            return round(step * clock.total / self.clock.total)

        def scaled(part: Any) -> Any:
            return part and replace(part, start=scale(part.start), end=scale(part.end))

        segments = [replace(scaled(each), ramp=scaled(each.ramp)) for each in self.segments]
        kept = tuple(segment for segment in segments if segment.end > segment.start)
        window = self.window and (scale(self.window[0]), scale(self.window[1]))
        return replace(self, clock=clock, segments=kept, window=window)

    def _segment_at(self, step: int) -> Segment:
        return self.segments[bisect.bisect_right(self.segments, step, key=lambda each: each.end)]

    def _at(self, accumulate: int, update: int) -> tuple[float, Mapping[str, Any]]:
        """A step of the optimizer has the rate of its last batch."""
        length = self.clock.steps_per_epoch
        epoch, within = divmod(update, math.ceil(length / accumulate))
        step = epoch * length + min(length, (within + 1) * accumulate) - 1
        return self.lr_at(step), self.values_at(step)

    def _rows(self) -> Iterator[dict[str, Any]]:
        for step in range(self.steps):
            where = {"step": step, "epoch": self.clock.epoch_of(step + 1)}
            yield where | {"optimizer_lr": self.lr_at(step)} | dict(self.values_at(step))


def parse_schedule(data: Any) -> Schedule:
    """Raises ValueError, with the reason, unless `data` is what `Schedule.to_dict` gives."""
    from pydantic import TypeAdapter, ValidationError

    if not isinstance(data, Mapping) or not isinstance(data.get("format"), int):
        raise ValueError(f"it is not a schedule that lrsearch wrote: it lacks `format: {FORMAT}`")
    if data["format"] > FORMAT:
        raise ValueError(f"its format {data['format']} needs a newer lrsearch")
    try:
        schedule = TypeAdapter(Schedule).validate_json(json.dumps(data))
    except ValidationError as error:
        faults = (f"{'.'.join(map(str, each['loc']))}: {each['msg']}" for each in error.errors())
        raise ValueError("; ".join(faults)) from None
    _check_keys({key: data[key] for key in ("clock", "segments")}, asdict(schedule))
    if schedule.kind == "mean" and not schedule.window:
        raise ValueError("its kind is mean, so it needs the `window` of steps to average over")
    if min(schedule.clock.epochs, schedule.clock.steps_per_epoch) < 1 or not schedule.segments:
        raise ValueError("it has no steps")
    reached = 0
    for number, segment in enumerate(schedule.segments, start=1):
        rate = segment.values.get("lr")
        if not (isinstance(rate, int | float) and rate > 0):
            raise ValueError(f"segment {number} needs an lr above 0")
        if not reached == segment.start < segment.end <= schedule.clock.total:
            raise ValueError(f"segment {number} should start at step {reached} and end in the run")
        reached = segment.end
    return schedule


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
