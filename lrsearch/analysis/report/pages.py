"""The report, the comparison page and their notebook versions. A run's text is always escaped."""

from __future__ import annotations

import base64
import hashlib
import json
from collections.abc import Iterator, Mapping, Sequence
from datetime import timedelta
from typing import TYPE_CHECKING, Any

import jinja2

from lrsearch.analysis import rows, tables, winners
from lrsearch.analysis.best import SHAPED, is_rate_shaped
from lrsearch.analysis.best_study import best_study
from lrsearch.analysis.effects import measure_effects
from lrsearch.analysis.verdict import verdict
from lrsearch.config import yaml
from lrsearch.core.version import __version__
from lrsearch.core.words import brief, counted, printable, shares
from lrsearch.store.reader import StoredRun
from lrsearch.store.verification import Verification

if TYPE_CHECKING:
    from plotly.graph_objects import Figure

Summary = Mapping[str, Any]
Section = dict[str, Any]

_MAX_CURVES = 12
_MAX_TREE_BRANCHES = 20_000
"""Over all the trees of one run. A large search gets trees for fewer of its dimensions."""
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
    is_folded = "folds" in summary
    named = {f"fold {n}" if is_folded else "": run for n, run in enumerate(runs, start=1)}
    drawn = {name: run for name, run in named.items() if run.commits}
    if not drawn:
        winners.require_a_round(runs[0])
    csvs = {
        table.__name__: tables.stacked(map(table, runs)) if is_folded else table(runs[0])
        for table in (
            tables.rounds,
            tables.lineage,
            tables.branches,
            tables.effects,
            tables.history,
        )
    }
    return _page(
        "report.html",
        **_opening(summary, runs, verified),
        sections=list(_sections(drawn, is_folded)),
        rounds={name: rows.round_overview(run) for name, run in drawn.items()},
        downloads={name: _base64(tables.as_csv(table)) for name, table in csvs.items()},
        study="\n".join(map(printable, yaml.dump(_task_first(runs[0].study)).splitlines())),
        environment=_environment(runs[0]),
    )


def result_card(summary: Summary, runs: Sequence[StoredRun], verified: Verification | None) -> str:
    return _fragment("card.html", **_opening(summary, runs, verified))


def comparison_page(summary: Summary, figure: Figure) -> str:
    return _page("comparison.html", summary=summary, section=_comparison("Runs", figure))


def comparison_card(summary: Summary) -> str:
    return _fragment("comparison-card.html", summary=summary)


def _opening(
    summary: Summary, runs: Sequence[StoredRun], verified: Verification | None
) -> dict[str, Any]:
    folds = summary.get("folds", ())
    time = {"What took time": shares(summary["time_split"])} if summary["time_split"] else {}
    return {
        "summary": summary,
        "tiles": list(_tiles(summary, winners.is_validated(runs[0]))),
        "values": list(_value_tiles(summary, is_rate_shaped(runs[0]))),
        "best_study": best_study(runs[0]),
        "verified": verified,
        "is_validated": winners.is_validated(runs[0]),
        "verdict": ({} if folds else verdict(runs[0])) | time,
        "folds": rows.fold_rows(folds),
    }


def _tiles(summary: Summary, is_validated: bool) -> Iterator[tuple[str, str, str]]:
    """The headline numbers, each as (label, value, remark)."""
    monitor, folds = summary["monitor"], summary.get("folds")
    if summary["best_value"] is not None:
        where = f"at epoch {summary['best_epoch']} of {summary['epochs']}"
        if folds:
            where = f"± {brief(summary['best_value_std'], 2)} over {counted(len(folds), 'fold')}"
        yield f"{'best' if is_validated else 'last'} {monitor}", brief(summary["best_value"]), where
    scores = summary["best_scores"] or {}
    others = [name for name in scores if name.startswith("valid_") and name != monitor]
    for name in others[:1]:
        yield name, brief(scores[name]), "of the same weights"
    for name, value in list((summary["test"] or {}).items())[:2]:
        yield name, brief(value), "of the same weights"
    branches, seconds = counted(summary["branches"], "branch"), summary["seconds"]
    duration = f"{seconds:.1f} s" if seconds < 60 else timedelta(seconds=round(seconds))
    yield "cost", f"{summary['cost_runs']:.2f} runs", f"{branches} in {duration}"


def _value_tiles(summary: Summary, is_shaped: bool) -> Iterator[tuple[str, str, str]]:
    """What the returned weights trained with, in the same form."""
    for name, value in summary["best_params"].items():
        remark = "throughout"
        if path := summary["best_params_path"].get(name):
            remark = (
                f"from epoch {path[-1]['start_epoch']:.4g}; {brief(path[0]['value'], 3)} at first"
            )
        yield f"lr, {SHAPED}" if name == "lr" and is_shaped else name, brief(value, 3), remark


def _sections(runs: Mapping[str, StoredRun], is_folded: bool) -> Iterator[Section]:
    # Imported here, so that a notebook can show a result without waiting for Plotly.
    from lrsearch.analysis.figures import (
        comparison,
        cost,
        curves,
        effects,
        schedules,
        sensitivity,
        tree,
        variants,
    )

    if is_folded:
        yield _comparison("Folds", comparison.draw(runs))
    measured = {name: measure_effects(run) for name, run in runs.items()}
    trained = {name: run for name, run in runs.items() if winners.lineage(run)}
    yield _section(
        "The search tree",
        "Each branch continues from its parent with new values, and the next round forks from the "
        "winner. Hover over a branch's end for its details; drag to zoom.",
        {
            _joined(name, dimension): tree.draw(run, dimension)
            for name, run in runs.items()
            for dimension in _tree_dimensions(run)
        },
    )
    yield _section(
        "What mattered",
        "Siblings differ only in their values, so the gaps between them measure each move. Below "
        "the ranking, a line is one round: the change from the hollow point's value, with bars of "
        "twice the noise. That is the noise of the validation data, not of another seed.",
        {name: effects.draw(runs[name], found) for name, found in measured.items() if found},
    )
    yield _section(
        "The variants",
        "Each variant of the task along its best branch, as far as the search let it run.",
        {name: variants.draw(run) for name, run in runs.items() if len(variants.compute(run)) > 1},
    )
    yield _section(
        "Learning curves",
        "The winning lineage over the siblings that it beat. Where both raw and averaged weights "
        "were validated, a point shows the better.",
        {
            _joined(name, column): curves.draw(run, column)
            for name, run in trained.items()
            for column in curves.columns(run)[:_MAX_CURVES]
        },
    )
    yield _section(
        "The schedule",
        "Each value along the winning lineage, which was trained to the end. The star marks the "
        "best weights, which are the ones returned.",
        {name: schedules.draw(run) for name, run in trained.items()},
    )
    yield _section(
        "Sensitivity to the rate",
        "A flat line means that the rate mattered little. Pruned branches were scored earlier and "
        "on less data, so they are not joined to the rest; those that diverged have no score, and "
        "sit at the top. Branches at one rate differ in another value. "
        "At most twelve rounds are shown.",
        {name: sensitivity.draw(run) for name, run in runs.items() if sensitivity.compute(run)},
    )
    yield _section(
        "Where the compute went",
        "The winning lineage is what a plain run would have cost. The rest is the search's price.",
        {name: cost.draw(run) for name, run in runs.items()},
    )


def _tree_dimensions(run: StoredRun) -> list[str]:
    branches = sum(len(round.outcomes) for round in run.rounds)
    return winners.dimensions(run)[: max(1, _MAX_TREE_BRANCHES // branches)]


def _joined(*names: str) -> str:
    return ", ".join(filter(None, names))


def _comparison(title: str, figure: Figure) -> Section:
    caption = (
        "Left: the best value found for the training spent so far, discarded branches included. "
        "Right: the rate along each winning lineage, with its envelope."
    )
    return _section(title, caption, {"": figure})


def _section(title: str, caption: str, figures: Mapping[str, Figure]) -> Section:
    """A titled figure. If there are several, the page offers them in a drop-down by name."""
    # Go through Plotly's encoder, which turns NaN into null and arrays into JSON.
    encoded = {name: json.loads(figure.to_json()) for name, figure in figures.items()}
    return {"title": title, "caption": caption, "figures": encoded}


def _task_first(study: dict[str, Any]) -> dict[str, Any]:
    first = ("name", "seed", "epochs", "task", "data", "model", "optimizer", "loss", "search")
    return {key: study[key] for key in first if study.get(key) is not None} | study


def _environment(run: StoredRun) -> dict[str, Any]:
    facts = {"started": run.info.created} | run.environment
    if isinstance(packages := facts.pop("packages", None), dict):
        facts["packages"] = ", ".join(f"{name} {version}" for name, version in packages.items())
    choices = {name: f"{c.value} ({c.reason})" for name, c in run.info.choices.items()}
    return {name: fact for name, fact in (facts | choices).items() if fact is not None}


def _base64(text: str) -> str:
    return base64.b64encode(text.encode(errors="backslashreplace")).decode()


def _fragment(template: str, **context: Any) -> str:
    return _TEMPLATES.get_template(template).render(context)


def _page(template: str, **context: Any) -> str:
    """A whole document. Its content security policy allows only our scripts, and no request."""
    from plotly.offline import get_plotlyjs

    scripts = [get_plotlyjs(), _fragment("figures.js")]
    digests = (base64.b64encode(hashlib.sha256(s.encode()).digest()).decode() for s in scripts)
    policy = (
        "default-src 'none'; base-uri 'none'; form-action 'none'; style-src 'unsafe-inline'; "
        "img-src data: blob:; script-src " + " ".join(f"'sha256-{each}'" for each in digests)
    )
    return _fragment(template, scripts=scripts, policy=policy, version=__version__, **context)
