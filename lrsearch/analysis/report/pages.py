"""Filling the templates, which hold the pages' own text. A run's text is always escaped."""

from __future__ import annotations

import base64
import hashlib
import json
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import partial
from typing import TYPE_CHECKING, Any

import jinja2

from lrsearch.analysis import rows, tables, winners
from lrsearch.analysis.best import SHAPED, is_rate_shaped
from lrsearch.analysis.best_study import best_study
from lrsearch.analysis.diagnoses import LEARNED_NOTHING
from lrsearch.analysis.verdict import verdict
from lrsearch.config import yaml
from lrsearch.core.errors import InputError
from lrsearch.core.version import __version__
from lrsearch.core.words import brief, counted, duration, printable, score_name, shares
from lrsearch.store.reader import StoredRun
from lrsearch.store.verification import Verification

if TYPE_CHECKING:
    from plotly.graph_objects import Figure

Summary = Mapping[str, Any]
Tile = tuple[str, str, str]
"""A headline number: its label, its value and a remark."""

_MOST_CURVES = 12
_MOST_TREE_BRANCHES = 20_000
"""Over all the trees of one run. A large search gets trees for fewer of its dimensions."""
_DOWNLOADS = (tables.rounds, tables.lineage, tables.branches, tables.effects, tables.history)
_TEMPLATES = jinja2.Environment(
    loader=jinja2.PackageLoader(__package__),
    autoescape=True,
    undefined=jinja2.StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
)
_TEMPLATES.filters |= {"brief": brief, "printable": printable, "as_shown": rows.as_shown}
_TEMPLATES.policies["json.dumps_kwargs"] = {"separators": (",", ":")}


def report_page(summary: Summary, runs: Sequence[StoredRun], verified: Verification | None) -> str:
    """The report of a run, or of its folds. Folds share their study and their environment."""
    winners.require_a_round(first := runs[0])
    is_folded = "folds" in summary
    named = {f"fold {n}" if is_folded else "": run for n, run in enumerate(runs, 1) if run.commits}
    downloads = {}
    for table in _DOWNLOADS:
        text = tables.as_csv(tables.stacked(map(table, runs)) if is_folded else table(first))
        downloads[table.__name__] = base64.b64encode(text.encode(errors="replace")).decode()
    return _page(
        "report.html",
        **_opening(summary, first, verified),
        figures=_figures(named, is_folded),
        rounds={name: rows.round_overview(run) for name, run in named.items()},
        downloads=downloads,
        study="\n".join(map(printable, yaml.dump(first.study).splitlines())),
        environment={"started": first.info.created} | first.environment,
        choices=first.info.choices,
    )


def result_card(summary: Summary, runs: Sequence[StoredRun], verified: Verification | None) -> str:
    return _fragment("card.html", body="verdict.html", **_opening(summary, runs[0], verified))


def comparison_page(summary: Summary, figure: Figure) -> str:
    return _page("comparison.html", summary=summary, figures={"": _as_json(figure)})


def comparison_card(summary: Summary) -> str:
    return _fragment("card.html", body="standings.html", summary=summary)


def _opening(summary: Summary, run: StoredRun, verified: Verification | None) -> dict[str, Any]:
    folds, split = summary.get("folds", ()), summary["time_split"]
    answers = {} if folds else verdict(run)
    return {
        "summary": summary,
        "monitor": score_name(run.info, summary["monitor"]),
        "first_diagnoses": LEARNED_NOTHING,
        "tiles": list(_score_tiles(summary, run)),
        "values": list(_value_tiles(summary, run)),
        "best_study": best_study(run),
        "verified": verified,
        "is_validated": winners.is_validated(run),
        "verdict": answers | ({"What took time": [f"{shares(split)}."]} if split else {}),
        "folds": rows.fold_rows(folds),
    }


def _score_tiles(summary: Summary, run: StoredRun) -> Iterator[Tile]:
    monitor, best = summary["monitor"], summary["best_value"]
    if best is not None and run.info.script:
        yield score_name(run.info, monitor), brief(best), "of the best trial"
    elif best is not None:
        where = f"at epoch {summary['best_epoch']} of {summary['epochs']}"
        if folds := summary.get("folds"):
            where = f"± {brief(summary['best_value_std'], 2)} over {counted(len(folds), 'fold')}"
        yield f"{'best' if winners.is_validated(run) else 'last'} {monitor}", brief(best), where
    scores = (summary["best_scores"] or {}).items()
    others = [(name, value) for name, value in scores if name.startswith("valid_")]
    others = [pair for pair in others if pair[0] != monitor][:1]
    for name, value in (*others, *list((summary["test"] or {}).items())[:2]):
        yield name, brief(value), "of the same weights"
    effort = f"{counted(summary['branches'], 'branch')} in {duration(summary['seconds'])}"
    yield "cost", f"{summary['cost_runs']:.2f} runs", effort


def _value_tiles(summary: Summary, run: StoredRun) -> Iterator[Tile]:
    for name, value in summary["best_params"].items():
        remarks = [SHAPED] if name == "lr" and is_rate_shaped(run) else []
        if path := summary["best_params_path"].get(name):
            remarks.append(f"from epoch {path[-1]['start_epoch']:.4g}")
        yield name, brief(value, 3), ", ".join(remarks)


def _figures(runs: Mapping[str, StoredRun], is_folded: bool) -> dict[str, dict[str, Any]]:
    """By section, the figures that the runs have, each under its entry in the drop-down."""
    # Imported here, so that a notebook can show a result without waiting for Plotly.
    from lrsearch.analysis.figures import Plots, curves, several_runs

    found: dict[str, dict[str, Any]] = defaultdict(dict)
    if is_folded:
        found["folds"][""] = _as_json(several_runs.draw(runs))
    for fold, run in runs.items():
        plots, trees = Plots(run), max(1, _MOST_TREE_BRANCHES // len(winners.values_by_branch(run)))
        plain = ("effects", "variants", "schedule", "sensitivity", "cost")
        wanted: list[tuple[str, str, Callable[[], Figure]]] = [
            *(
                ("tree", name, partial(plots.tree, name))
                for name in winners.dimensions(run)[:trees]
            ),
            *(("curves", c, partial(plots.curves, c)) for c in curves.columns(run)[:_MOST_CURVES]),
            *((section, "", getattr(plots, section)) for section in plain),
        ]
        for section, option, draw in wanted:
            with suppress(InputError):  # the run has nothing to show in this figure
                figure = _as_json(draw())
                found[section][", ".join(filter(None, (fold, option)))] = figure
    return found


def _as_json(figure: Figure) -> Any:
    """Plotly's encoder turns NaN into null, and arrays into JSON."""
    return json.loads(figure.to_json())


def _fragment(template: str, **context: Any) -> str:
    return _TEMPLATES.get_template(template).render(context)


def _page(template: str, **context: Any) -> str:
    """A whole document. Its content security policy allows only our scripts, and no request."""
    from plotly.offline import get_plotlyjs

    scripts = [get_plotlyjs(), _fragment("figures.js")]
    digests = [base64.b64encode(hashlib.sha256(s.encode()).digest()).decode() for s in scripts]
    return _fragment(template, scripts=scripts, digests=digests, version=__version__, **context)
