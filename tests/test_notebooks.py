from pathlib import Path

import pytest

from tests.tiny import ROOT

nbformat = pytest.importorskip("nbformat")
nbclient = pytest.importorskip("nbclient")

CLAIMS = {
    "a_hugging_face_trainer": """
assert max(result.summary["best_value"], scheduled_loss) < default_loss / 2
assert counted == [3, 5, 7, 9, 11, 13, 15, 17]
""",
    "analyse_a_run": "assert result.summary['best_scores']['valid_accuracy'] > 0.9",
    "your_own_model": "assert accuracy > 0.85 and result.branches.momentum.nunique() == 3",
    "why_greedy_is_short_sighted": """
best = comparison.table.set_index("run").best_value
assert best["greedy"] > 1.1 * max(best["lookahead"], best["fixed"])
assert runs["greedy"].lineage.lr.median() < runs["lookahead"].lineage.lr.median() / 2
""",
}
"""What each notebook's text tells its reader, as a last cell."""


def read(name):
    return nbformat.read(ROOT / "notebooks" / f"{name}.ipynb", as_version=4)


def test_every_notebook_is_run_and_is_committed_without_outputs():
    assert {path.stem for path in (ROOT / "notebooks").glob("*.ipynb")} == CLAIMS.keys()
    assert not [cell for name in CLAIMS for cell in read(name).cells if cell.get("outputs")]


@pytest.mark.slow
@pytest.mark.parametrize("name", CLAIMS)
def test_a_notebook_runs_draws_and_is_right(name):
    notebook = read(name)
    notebook.cells.append(nbformat.v4.new_code_cell(CLAIMS[name]))
    nbclient.execute(notebook, cwd=str(Path.cwd()), timeout=300)
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", ())]
    shown = [output.get("data", {}) for output in outputs]
    assert any("application/vnd.plotly.v1+json" in data for data in shown)
    assert any('class="lrsearch"' in data.get("text/html", "") for data in shown)
