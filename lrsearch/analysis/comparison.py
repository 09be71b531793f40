"""Several runs or folds side by side."""

from __future__ import annotations

import itertools
import os
from collections.abc import Mapping
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

from lrsearch.analysis import winners
from lrsearch.analysis.rows import Row, score_row
from lrsearch.analysis.summary import summarize
from lrsearch.config.resolved import differences
from lrsearch.config.settings import is_import_path
from lrsearch.core import outputs
from lrsearch.core.errors import InputError
from lrsearch.core.words import printable
from lrsearch.store.reader import StoredRun

if TYPE_CHECKING:
    import pandas as pd
    from plotly.graph_objects import Figure

_PREPARATION = {"batch_size", "workers", "cache", "size", "normalize"}
_PREPARATION |= {"transforms", "valid_transforms"}


class Comparison:
    """Runs side by side, each under a label. Those that validate must monitor one column."""

    def __init__(self, runs: Mapping[str, StoredRun]) -> None:
        if not runs:
            raise InputError("Give at least one run to compare.")
        ranked = {label: run for label, run in runs.items() if winners.is_validated(run)} or runs
        for (label, run), (other_label, other) in itertools.pairwise(ranked.items()):
            if run.info.objective != other.info.objective:
                raise InputError(
                    f"{printable(label)} monitors {_objective(run)} and {printable(other_label)} "
                    f"monitors {_objective(other)}, so their scores cannot be compared."
                )
        self._runs, self._objective = dict(runs), next(iter(ranked.values())).info.objective
        (first_label, first), *others = ranked.items()
        self._unranked = next(
            (
                f"These runs are not ranked, since {first_label} and {label} {difference}."
                for label, run in others
                if (difference := _difference(first, run))
            ),
            None,
        )

    def __repr__(self) -> str:
        return f"<Comparison of {', '.join(map(printable, self._runs))}>"

    def _repr_html_(self) -> str:
        from lrsearch.analysis.report import comparison_card

        return comparison_card(self.summary)

    @cached_property
    def summary(self) -> dict[str, Any]:
        """What `lrsearch compare --json` prints.

        `best` is the label of the best run, unless `unranked` says why their scores do not compare.
        """
        objective = self._objective
        rows = [{"run": label, **_scores(run)} for label, run in self._runs.items()]
        scored = [row for row in rows if row["best_value"] is not None]
        best = min(scored, key=lambda row: objective.badness(row["best_value"]), default=None)
        label = best["run"] if best and not self._unranked else None
        return vars(objective) | {"best": label, "unranked": self._unranked, "runs": rows}

    @cached_property
    def table(self) -> pd.DataFrame:
        """One row per run."""
        import pandas as pd

        return pd.DataFrame(self.summary["runs"])

    def plot(self) -> Figure:
        """The best value so far against cost, and the rates that each run trained at."""
        from lrsearch.analysis.figures import several_runs

        return several_runs.draw(self._runs)

    def report(self, output: str | os.PathLike[str]) -> Path:
        """Write the table and the figure to one HTML file that works offline."""
        from lrsearch.analysis.report import comparison_page

        outputs.save(Path(output), comparison_page(self.summary, self.plot()))
        return Path(output)


def _difference(one: StoredRun, other: StoredRun) -> str | None:
    """Why a better score would not make one of two runs the better one."""
    if one.info.script or other.info.script:
        return "may differ in the length, data or loss of their trials"
    losses = {run.info.fingerprint.get("loss") for run in (one, other)} - {None}
    if one.info.objective.monitor == "valid_loss" and len(losses) > 1:
        return "have different losses"
    if (split := _built_in_split(one)) and split == _built_in_split(other):
        return None
    data = [run.info.fingerprint.get("data", {}) for run in (one, other)]
    is_summed = all(each.get("validation data") for each in data)
    old, new = (
        each.get("validation data" if is_summed else "first validation batch") for each in data
    )
    return "were validated on different data" if any(differences(old, new, "", 1e-5)) else None


def _built_in_split(run: StoredRun) -> list[Any] | None:
    """What decides which rows of built-in data are validated on, however they are then prepared."""
    data = run.study.get("data")
    if not data or is_import_path(data["name"]):
        return None
    splitting = {key: value for key, value in data.items() if key not in _PREPARATION}
    checksum = run.info.fingerprint.get("data", {}).get("checksum")
    return [checksum, splitting, run.study["seed"], run.study["folds"], run.info.fold]


def _scores(run: StoredRun) -> Row:
    """A replay on all the data has no best: its value is a training loss."""
    row = score_row(summarize(run))
    return row if winners.is_validated(run) else row | {"best_value": None, "best_epoch": None}


def _objective(run: StoredRun) -> str:
    return f"{printable(run.info.objective.monitor)} ({run.info.objective.direction})"
