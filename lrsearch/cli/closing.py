"""The lines that end a run: what was found, and what to do next."""

import shutil
import textwrap
from collections.abc import Iterator, Mapping
from typing import Any

from lrsearch.analysis import (
    ALL_DATA,
    EXTEND,
    LEARNED_NOTHING,
    is_validated,
    unspent_budget,
    what_won,
)
from lrsearch.api.result import Result, stored_runs, verification_of
from lrsearch.cli.printing import block, command
from lrsearch.cli.tune_command import tuned_text
from lrsearch.config.resolved import needs_python
from lrsearch.core.words import duration, joined, printable, shares
from lrsearch.store import layout


def closing_text(result: Result, in_full: bool = False) -> str:
    """A warning that the search learned nothing comes first. `in_full` adds what `show` prints."""
    if stored_runs(result)[0].info.script:
        return tuned_text(result)
    summary, verified = result.summary, verification_of(result)
    ending = ", ".join(filter(None, [summary["status"], summary["reason"]]))
    sentences = [f"{summary['name']}: {ending}.", *_scores(result), *_values(result)]
    sentences += _cost(result, in_full)
    paragraphs = ["\n".join(map(printable, sentences))]
    if verified:
        paragraphs.append(str(verified) if in_full else printable(verified.verdict))
    for diagnosis in summary["diagnoses"]:
        place = 0 if diagnosis["name"] in LEARNED_NOTHING else len(paragraphs)
        paragraphs.insert(place, _warning(diagnosis, result))
    if steps := _next_steps(result):
        paragraphs.append(block("Next:", steps))
    return "\n\n".join(paragraphs)


def _scores(result: Result) -> Iterator[str]:
    summary, monitor = result.summary, result.summary["monitor"]
    if not is_validated(stored_runs(result)[0]):
        yield ALL_DATA
    if summary["best_value"] is not None:
        others = {k: v for k, v in summary["best_scores"].items() if k.startswith("valid_")}
        scores = _in_words({monitor: summary["best_value"]} | others, summary, "best_scores")
        if result.folds:
            yield f"Over {len(result.folds)} folds, the best weights have {scores}."
        else:
            yield f"The best weights, from epoch {summary['best_epoch']}, have {scores}."
    if summary.get("test"):
        yield f"On the test data they have {_in_words(summary['test'], summary, 'test')}."
    if summary.get("average"):
        scores = _in_words(summary["average"], summary, "average")
        yield f"The average of the best few has {scores}."


def _in_words(scores: Mapping[str, float], summary: Mapping[str, Any], key: str) -> str:
    """Over folds, each score has its standard deviation."""
    spread = summary.get(f"{key}_std") or {}
    return joined(
        f"{name} {value:.4g}" + (f" ± {spread[name]:.2g}" if spread.get(name) is not None else "")
        for name, value in scores.items()
    )


def _values(result: Result) -> Iterator[str]:
    """What the returned weights trained with. With folds, those weights are the first fold's."""
    yield from what_won(stored_runs(result)[0], "Those in fold 1" if result.folds else "They")
    if result.summary["best_value"] is not None:
        folder = result.folder / "fold-*" if result.folds else result.folder
        yield f"The weights are in {folder / layout.BEST}."


def _cost(result: Result, in_full: bool) -> Iterator[str]:
    summary = result.summary
    runs = f"{summary['cost_runs']:.2f} plain runs"
    yield f"This took {duration(summary['seconds'])}, and as many training steps as {runs}."
    if in_full and summary["time_split"]:
        by_time = summary["cost_runs_by_time"]
        equal = f", or that of {by_time:.1f} plain runs," if by_time else ""
        yield f"The time{equal} was {shares(summary['time_split'])}."
    if unspent := unspent_budget(stored_runs(result)[0]):
        yield f"Of the budget, {unspent}."


def _warning(diagnosis: Mapping[str, str], result: Result) -> str:
    advice, extend, options = diagnosis["advice"].partition(EXTEND)
    text = printable(f"{diagnosis['finding']} {advice}")
    width = min(100, max(40, shutil.get_terminal_size().columns - 1))
    lines = textwrap.wrap(text, width, initial_indent="  ! ", subsequent_indent="    ")
    if extend:  # on a line of its own, so that it can be pasted
        lines.append(f"    {printable(command('extend', result.folder))}{options}")
    return "\n".join(lines)


def _next_steps(result: Result) -> dict[str, str]:
    """Commands by their purpose. A folder that was made from Python objects cannot run them all."""
    summary, folder, run = result.summary, result.folder, stored_runs(result)[0]
    has_searched = summary["strategy"] != "fixed" and "lr" in result.best_params
    steps = {}
    if summary["status"] in ("interrupted", "failed"):
        steps["resume"] = "run the same command again"
    if summary["rounds"]:
        steps["see what happened"] = command("report", folder)
    if has_searched:
        steps["keep these settings"] = command("show", folder, "--study")
    if summary["status"] == "finished" and not needs_python(run.study):
        if has_searched and not summary["verification"]:
            steps["compare with your own"] = command("verify", folder)
        if run.info.about.keys() & {"table", "images"}:
            steps["predict for new data"] = command("predict", folder, "FILE")
        trust = ["--trust"] if run.study.get("task") else []
        steps["serve the model"] = command("export", folder, *trust)
    return steps
