"""What a search returns, and what `load` gives back later. Torch is imported only for weights."""

from __future__ import annotations

import copy
import os
from dataclasses import asdict
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

from lrsearch.analysis import best_params, summarize, summarize_folds
from lrsearch.api.opened import OpenedRun
from lrsearch.config.resolved import plain
from lrsearch.core import outputs
from lrsearch.core.errors import InputError, did_you_mean
from lrsearch.core.schedule import Schedule
from lrsearch.core.words import printable
from lrsearch.store import files, layout
from lrsearch.store.edits import REPORT, keep_unlisted_report
from lrsearch.store.reader import StoredRun, fold_count, is_run
from lrsearch.store.resumable import read_checked
from lrsearch.store.verification import Verification, read_verification

if TYPE_CHECKING:
    import optuna
    import pandas as pd
    from torch import nn
    from torch.optim import Optimizer

    from lrsearch.analysis.figures import Plots
    from lrsearch.config.source import StudySource
    from lrsearch.task import Task

_TABLES = ("history", "branches", "rounds", "lineage", "effects", "fold_scores")


class Result:
    """A run as its folder held it when this object was made."""

    def __init__(
        self,
        stored: StoredRun,
        *,
        source: StudySource | None = None,
        task: Task | None = None,
        model: nn.Module | None = None,
        trust: bool = False,
    ) -> None:
        self._stored, self._opened = stored, OpenedRun(stored, source, task, model, trust)

    def __repr__(self) -> str:
        status, monitor, best = (self.summary[key] for key in ("status", "monitor", "best_value"))
        return printable(f"<Result {self.folder}: {status}, {monitor} {best}>")

    def _repr_html_(self) -> str:
        from lrsearch.analysis.report import result_card

        return result_card(self.summary, self._runs, verification_of(self))

    @property
    def folder(self) -> Path:
        return self._stored.folder

    @property
    def folds(self) -> tuple[Result, ...]:
        """The result of each fold; empty unless the study has `folds`."""
        return ()

    @property
    def summary(self) -> dict[str, Any]:
        """What `lrsearch show --json` prints."""
        found = verification_of(self)  # read anew, since `verify` may be given this very result
        self._summary["verification"] = found and plain(asdict(found))
        return self._summary

    @property
    def best_params(self) -> dict[str, Any]:
        """The values that the best weights last trained with, under the keys of the space.

        "lr" is the rate before the envelope. `summary["best_params_path"]` has those that moved.
        Any other that the search never varied is in `summary["never_varied"]` instead.
        """
        return copy.deepcopy(best_params(self._stored))

    @property
    def best_study(self) -> str | None:
        """A study to paste that trains the best weights again and does not search.

        It is YAML, or a call if the run was given Python objects; None if no weights were trained.
        """
        from lrsearch.analysis.best_study import best_study

        return best_study(self._stored)

    @cached_property
    def history(self) -> pd.DataFrame:
        """One row per branch per epoch, or part of one."""
        return self._table("history")

    @cached_property
    def branches(self) -> pd.DataFrame:
        """One row per branch."""
        return self._table("branches")

    @cached_property
    def rounds(self) -> pd.DataFrame:
        """One row per round, with its winner and why it won."""
        return self._table("rounds")

    @cached_property
    def lineage(self) -> pd.DataFrame:
        """One row per branch of the winning lineage."""
        return self._table("lineage")

    @cached_property
    def effects(self) -> pd.DataFrame:
        """One row per move of a dimension in a round: what it did to the score, and the noise."""
        return self._table("effects")

    @cached_property
    def fold_scores(self) -> pd.DataFrame:
        """One row per fold; empty unless the study has `folds`."""
        from lrsearch.analysis import tables

        return tables.fold_scores([fold.summary for fold in self.folds])

    @property
    def plot(self) -> Plots:
        """Plotly figures: `plot.tree()`, `curves`, `effects`, `schedule` and others."""
        from lrsearch.analysis.figures import Plots

        return Plots(self._stored)

    def report(self, output: str | os.PathLike[str] | None = None) -> Path:
        """Write one HTML file that works offline, by default `report.html` in the run folder."""
        from lrsearch.analysis.report import report_page

        page = report_page(self.summary, self._runs, verification_of(self))
        path = self.folder / REPORT if output is None else Path(output)
        keep_unlisted_report(self.folder, path)
        outputs.save(path, page)
        return path

    def to_csv(self, table: str = "history") -> str:
        """A table, by its name, as CSV text in which nothing is a formula to a spreadsheet."""
        from lrsearch.analysis import tables

        if table not in _TABLES:
            raise InputError(f"There is no table {table!r}{did_you_mean(table, _TABLES)}")
        return tables.as_csv(getattr(self, table))

    def to_optuna(self) -> optuna.Study:
        """The decided branches as the trials of a study in memory, for `optuna.visualization`."""
        from lrsearch.store.optuna_trials import as_study

        return as_study(self._stored)

    @property
    def schedule(self) -> Schedule:
        """The winning lineage."""
        self._opened.refuse_a_script()
        return self._stored.schedule()

    @property
    def class_to_index(self) -> dict[str, int] | None:
        return self._stored.info.class_to_index

    def state_dict(self, weights: str = "best") -> dict[str, Any]:
        """Weights for plain PyTorch: "best", "latest", "average", "epoch-5", "best-valid_f1"..."""
        return self._opened.export(weights)["model"]

    @property
    def model(self) -> nn.Module:
        """A model that holds the best weights, in evaluation mode. It is never the caller's own."""
        return self._trained[0]

    @property
    def optimizer(self) -> Optimizer:
        """The optimizer of `model`, in the state that it had at the best weights."""
        return self._trained_task("optimizer").optimizer

    @property
    def loss(self) -> Any:
        """The loss that goes with `model`. If it has parameters, they are the trained ones."""
        return self._trained_task("loss").loss

    def _trained_task(self, wanted: str) -> Task:
        if (task := self._trained[1]) is None:
            raise InputError(f"To rebuild the {wanted}, pass load(..., task=task) or trust=True.")
        return task

    @cached_property
    def _summary(self) -> dict[str, Any]:
        return summarize(self._stored)

    @property
    def _runs(self) -> list[StoredRun]:
        return [result._stored for result in self.folds or [self]]

    def _table(self, name: str) -> pd.DataFrame:
        from lrsearch.analysis import tables

        frames = [getattr(tables, name)(run) for run in self._runs]
        return tables.stacked(frames) if self.folds else frames[0]

    @cached_property
    def _trained(self) -> tuple[nn.Module, Task | None]:
        from lrsearch.api.rebuilding import rebuild

        return rebuild(self._opened, "best")


class FoldedResult(Result):
    """A run for each fold. Tables hold them all; weights, schedule and figures are the first's."""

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
    def _summary(self) -> dict[str, Any]:
        return summarize_folds([fold.summary for fold in self._folds], self._planned)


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
        return Result(read_checked(own), model=model, task=task, trust=trust)

    if not (planned := fold_count(path)):
        return read(path)
    folders = [files.inside(path, layout.fold_name(fold)) for fold in range(planned)]
    if not (folds := tuple(read(own) for own in folders if is_run(own))):
        raise InputError(f"No fold of {path} has started yet.")
    return FoldedResult(path, folds, planned)


def as_result(run: str | os.PathLike[str] | Result) -> Result:
    return run if isinstance(run, Result) else load(run)


def stored_runs(result: Result) -> list[StoredRun]:
    """The records behind a result: its run's, or those of each fold."""
    return result._runs


def verification_of(result: Result) -> Verification | None:
    return read_verification(result.folder, result._runs)


def opened(result: Result) -> OpenedRun:
    """What is behind a result, or behind its first fold."""
    return result._opened
