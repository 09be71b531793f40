"""Reading a stored run: its summary, its best values and its warnings.

These names are quick to import. `rows`, `tables`, `best_study`, `tuned`, `figures`, `report` and
`dashboards` are entered directly, since most of them need pandas or Plotly.
"""

from lrsearch.analysis.best import best_params
from lrsearch.analysis.comparison import Comparison
from lrsearch.analysis.diagnoses import EXTEND, LEARNED_NOTHING
from lrsearch.analysis.summary import mean_scores, summarize, summarize_folds
from lrsearch.analysis.verdict import ALL_DATA, SCREENED, unspent_budget, what_won
from lrsearch.analysis.winners import is_validated, was_screened
