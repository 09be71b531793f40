"""Tidy pandas tables of a run."""

from collections.abc import Iterable, Sequence
from typing import Any

import pandas as pd

from lrsearch.analysis import rows
from lrsearch.analysis.effects import Effect, measure_effects
from lrsearch.core.spreadsheet import inert
from lrsearch.core.words import printable
from lrsearch.store.reader import StoredRun


def history(run: StoredRun) -> pd.DataFrame:
    frame = _frame(rows.history_rows(run), rows.HISTORY_COLUMNS)
    return frame.astype({"parent": "Int64", "score": float, "optimizer_lr": float})


def branches(run: StoredRun) -> pd.DataFrame:
    frame = _frame(rows.branch_rows(run), rows.BRANCH_COLUMNS)
    return frame.astype({"parent": "Int64", "score": float})


def lineage(run: StoredRun) -> pd.DataFrame:
    frame = _frame((row for row in rows.branch_rows(run) if row["lineage"]), rows.BRANCH_COLUMNS)
    return frame.drop(columns=["phase", "lineage"]).astype({"parent": "Int64", "score": float})


def rounds(run: StoredRun) -> pd.DataFrame:
    numbers = dict.fromkeys(("gamma", "lr", "score", "margin", "noise"), "float64")
    return _frame(rows.round_rows(run), rows.ROUND_COLUMNS).astype({"winner": "Int64", **numbers})


def effects(run: StoredRun) -> pd.DataFrame:
    frame = pd.DataFrame(measure_effects(run), columns=list(Effect._fields))
    return frame.astype({"effect": float, "noise": float})


def fold_scores(summaries: Sequence[rows.Row]) -> pd.DataFrame:
    return _frame(rows.fold_rows(summaries), ["fold"])


def stacked(folds: Iterable[pd.DataFrame]) -> pd.DataFrame:
    frames = [frame.assign(fold=number) for number, frame in enumerate(folds, start=1)]
    return pd.concat(frames, ignore_index=True)


def as_csv(table: pd.DataFrame) -> str:
    """CSV text that is safe to open or print: no spreadsheet formulas, no terminal escape codes."""

    def cell(value: Any) -> Any:
        return inert(printable(value)) if isinstance(value, str) else value

    texts = table.select_dtypes(exclude=["number", "bool"]).columns
    safe = table.copy()
    safe[texts] = table[texts].map(cell)
    return safe.rename(columns=cell).to_csv(index=False, lineterminator="\n")


def _frame(records: Iterable[rows.Row], leading: Sequence[str]) -> pd.DataFrame:
    frame = pd.DataFrame(list(records))
    return frame.reindex(columns=list(dict.fromkeys([*leading, *frame.columns])))
