"""Tidy pandas tables of a run."""

import pandas as pd

from lrsearch.analysis.history import LEADING_COLUMNS, history_rows
from lrsearch.store.reader import StoredRun


def history(run: StoredRun) -> pd.DataFrame:
    frame = pd.DataFrame(list(history_rows(run.info, run.rounds)))
    frame = frame.reindex(columns=list(dict.fromkeys([*LEADING_COLUMNS, *frame.columns])))
    return frame.astype({"parent": "Int64", "score": float, "optimizer_lr": float})
