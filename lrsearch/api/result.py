"""What a search returns, and what `load` gives back later. Torch is imported only for weights."""

from __future__ import annotations

import os
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

from lrsearch.analysis.schedule import Schedule
from lrsearch.analysis.summary import summarize, summarize_folds
from lrsearch.core.errors import InputError
from lrsearch.core.lineage import recipe_of
from lrsearch.store import files, layout
from lrsearch.store.files import DamagedError
from lrsearch.store.reader import StoredRun, fold_count, is_run

if TYPE_CHECKING:
    import pandas as pd
    from torch import nn
    from torch.optim import Optimizer

    from lrsearch.config.source import Source
    from lrsearch.task import Task


class Result:
    """A run as its folder held it when this object was made."""

    def __init__(
        self,
        stored: StoredRun,
        *,
        source: Source | None = None,
        task: Task | None = None,
        model: nn.Module | None = None,
        trust: bool = False,
    ) -> None:
        self._stored, self._source = stored, source
        self._task, self._model, self._trust = task, model, trust

    def __repr__(self) -> str:
        status, monitor, best = (self.summary[key] for key in ("status", "monitor", "best_value"))
        return f"<Result {self.folder}: {status}, {monitor} {best}>"

    @property
    def folder(self) -> Path:
        return self._stored.folder

    @property
    def folds(self) -> tuple[Result, ...]:
        """The result of each fold; empty unless the study has `folds`."""
        return ()

    @cached_property
    def summary(self) -> dict[str, Any]:
        """What `lrsearch show --json` prints."""
        return summarize(self._stored)

    @cached_property
    def history(self) -> pd.DataFrame:
        """One row per branch per epoch, or part of one."""
        from lrsearch.analysis import tables

        return tables.history(self._stored)

    @property
    def schedule(self) -> Schedule:
        """The winning lineage."""
        return Schedule(recipe_of(self._stored.info.clock, self._stored.rounds))

    @property
    def class_to_index(self) -> dict[str, int] | None:
        return self._stored.info.class_to_index

    def state_dict(self, weights: str = "best") -> dict[str, Any]:
        """Weights for plain PyTorch: "best", "latest", "average", "epoch-5", "best-valid_f1"..."""
        return self._export(weights)["model"]

    @property
    def model(self) -> nn.Module:
        """A model that holds the best weights, in evaluation mode. It is never the caller's own."""
        return self._trained[0]

    @property
    def optimizer(self) -> Optimizer:
        """The optimizer of `model`, in the state that it had at the best weights."""
        if (optimizer := self._trained[1]) is None:
            raise InputError("To rebuild the optimizer, pass load(..., task=task) or trust=True.")
        return optimizer

    @cached_property
    def _trained(self) -> tuple[nn.Module, Optimizer | None]:
        from lrsearch.api.rebuilding import rebuild

        return rebuild(self, self._export("best"))

    def _export(self, label: str) -> dict[str, Any]:
        try:
            return self._stored.export(label)
        except DamagedError:
            # A run that is still going may have replaced the checkpoint since it was read.
            if (newer := StoredRun.read(self._stored.folder)).rounds == self._stored.rounds:
                raise
            return newer.export(label)


class FoldedResult(Result):
    """A run for each fold. The weights and the schedule are those of the first."""

    def __init__(self, folder: Path, folds: tuple[Result, ...], planned: int) -> None:
        vars(self).update(vars(folds[0]))
        self._folder, self._folds, self._planned = folder, folds, planned

    @property
    def folder(self) -> Path:
        return self._folder

    @property
    def folds(self) -> tuple[Result, ...]:
        return self._folds

    @cached_property
    def summary(self) -> dict[str, Any]:
        return summarize_folds([fold.summary for fold in self._folds], self._planned)

    @cached_property
    def history(self) -> pd.DataFrame:
        import pandas as pd

        frames = [fold.history.assign(fold=number) for number, fold in enumerate(self._folds, 1)]
        return pd.concat(frames, ignore_index=True)


def load(
    folder: str | os.PathLike[str],
    *,
    model: nn.Module | None = None,
    task: Task | None = None,
    trust: bool = False,
) -> Result:
    """Open a run folder, finished or not. This runs no code that the folder names.

    `Result.model` rebuilds a built-in model by itself. For any other, pass the `model` or `task`
    to copy, or `trust=True` to let it run the study's own code.
    """
    path = Path(folder)

    def read(own: Path) -> Result:
        return Result(StoredRun.read(own), model=model, task=task, trust=trust)

    if not (planned := fold_count(path)):
        return read(path)
    folders = [files.inside(path, layout.fold_name(fold)) for fold in range(planned)]
    if not (folds := tuple(read(own) for own in folders if is_run(own))):
        raise InputError(f"No fold of {path} has started yet.")
    return FoldedResult(path, folds, planned)


def as_result(run: str | os.PathLike[str] | Result) -> Result:
    return run if isinstance(run, Result) else load(run)
