"""Tidy pandas tables of a run."""

from collections.abc import Iterable, Sequence
from typing import Any

import pandas as pd

from lrsearch.analysis import rows
from lrsearch.analysis.effects import Effect, measure_effects
from lrsearch.core.spreadsheet import inert
from lrsearch.core.words import printable
from lrsearch.store.reader import StoredRun

_TYPES = dict.fromkeys(("gamma", "lr", "optimizer_lr", "score", "margin", "noise"), "float64")
_TYPES |= {"effect": "float64", "parent": "Int64", "winner": "Int64"}
"""These columns may be empty in some rows or in all, and stay numbers."""


def history(run: StoredRun) -> pd.DataFrame:
    return _frame(rows.history_rows(run), rows.HISTORY_COLUMNS)


def branches(run: StoredRun) -> pd.DataFrame:
    return _frame(rows.branch_rows(run), rows.BRANCH_COLUMNS)


def lineage(run: StoredRun) -> pd.DataFrame:
    own = (row for row in rows.branch_rows(run) if row["lineage"])
    return _frame(own, rows.BRANCH_COLUMNS).drop(columns=["phase", "lineage"])


def rounds(run: StoredRun) -> pd.DataFrame:
    return _frame(rows.round_rows(run), rows.ROUND_COLUMNS)


def effects(run: StoredRun) -> pd.DataFrame:
    return _frame((effect._asdict() for effect in measure_effects(run)), Effect._fields)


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
    frame = frame.reindex(columns=list(dict.fromkeys([*leading, *frame.columns])))
    return frame.astype({name: _TYPES[name] for name in leading if name in _TYPES})
