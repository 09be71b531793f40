"""Reading a stored run: its summary, its best values and its warnings.

These names are quick to import. `rows`, `tables`, `best_study`, `tuning`, `figures`, `report` and
`dashboards` are entered directly, since most of them need pandas or Plotly.
"""

from lrsearch.analysis.best import SHAPED, best_params, is_rate_shaped, origin, path_text
from lrsearch.analysis.comparison import Comparison
from lrsearch.analysis.diagnoses import EXTEND, LEARNED_NOTHING
from lrsearch.analysis.summary import mean_scores, summarize, summarize_folds
from lrsearch.analysis.verdict import ALL_DATA, SCREENED, unspent_budget, what_won
from lrsearch.analysis.winners import is_validated, was_screened

__all__ = [
    "ALL_DATA",
    "EXTEND",
    "LEARNED_NOTHING",
    "SCREENED",
    "SHAPED",
    "Comparison",
    "best_params",
    "is_rate_shaped",
    "is_validated",
    "mean_scores",
    "origin",
    "path_text",
    "summarize",
    "summarize_folds",
    "unspent_budget",
    "was_screened",
    "what_won",
]
