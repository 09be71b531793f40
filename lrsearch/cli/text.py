"""What the commands print."""

from __future__ import annotations

import os
import shlex
import shutil
import subprocess
import textwrap
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from lrsearch.analysis import rows
from lrsearch.core.words import brief, listed, printable
from lrsearch.store import layout
from lrsearch.tracking import wording

if TYPE_CHECKING:
    from lrsearch.api.result import Result
    from lrsearch.engine.checking import Estimate

_MOST_ROUNDS = 40
_TEXT_COLUMNS = ("run", "strategy", "status", "winner", "why")


def command(*words: object) -> str:
    """A command line that is safe to paste, whatever the names in it."""
    arguments = ["lrsearch", *map(str, words)]
    return subprocess.list2cmdline(arguments) if os.name == "nt" else shlex.join(arguments)


def closing_text(result: Result) -> str:
    """What was found, what it cost, where the model is, and what to type next."""
    summary = result.summary
    facts = {}
    if summary["best_value"] is not None:
        spread = summary.get("best_scores_std") or {}
        validated = {k: v for k, v in summary["best_scores"].items() if k.startswith("valid_")}
        scores = _scores({summary["monitor"]: summary["best_value"]} | validated, spread)
        where = (
            f"over {len(result.folds)} folds"
            if result.folds
            else f"at epoch {summary['best_epoch']}"
        )
        facts["best"] = f"{scores}, {where}"
    for name in ("test", "average"):
        if summary.get(name):
            facts[name] = _scores(summary[name], summary.get(f"{name}_std") or {})
    if summary.get("last_values"):
        ends = [listed(summary[key]) for key in ("start_values", "last_values")]
        facts["found"] = f"from {ends[0]} to {ends[1]}"
    facts["cost"] = (
        f"{summary['cost_runs']:.2f} runs ({summary['cost_epochs']:.1f} epochs over "
        f"{summary['branches']} branches) in {wording.duration(summary['seconds'])}"
    )
    if summary["best_value"] is not None:
        facts["model"] = str(result.folder / ("fold-*" if result.folds else "") / layout.BEST)
    is_paused = summary["status"] in ("interrupted", "failed")
    resume = "run the same command again to resume"
    facts["next"] = resume if is_paused else command("report", result.folder)
    heading = f"{summary['name']}: {summary['status']}"
    block = _block(f"{heading}, {summary['reason']}" if summary["reason"] else heading, facts)
    return "\n\n".join([block, *map(_warning, summary["diagnoses"])])


def rounds_text(result: Result) -> str:
    """A line for each round, or for each fold. Of a long run, the first and the last rounds."""
    if result.folds:
        scores = (rows.score_row(fold.summary) for fold in result.folds)
        return _table([{"fold": number} | row for number, row in enumerate(scores, start=1)])
    run = result._stored
    if not run.commits:
        return "No round has finished yet."
    lines = []
    for round, row in zip(run.rounds, rows.round_rows(run), strict=True):
        early = [f"{row[s]} {s}" for s in ("pruned", "skipped", "diverged", "failed") if row[s]]
        lines.append(
            {
                "round": row["round"],
                "epoch": "probes" if row["phase"] == "probe" else row["end_epoch"],
                "branches": row["branches"],
                "winner": listed(round.winner.branch.values) if round.survivors else None,
                "score": row["score"],
                "why": row["reason"] + (f" ({', '.join(early)})" if early else ""),
            }
        )
    if (hidden := len(lines) - _MOST_ROUNDS) > 1:
        gap = dict.fromkeys(lines[0], "") | {"why": f"{hidden} more: --csv rounds has them all"}
        lines[_MOST_ROUNDS // 2 : -_MOST_ROUNDS // 2] = [gap | {"round": "..."}]
    return _table(lines)


def comparison_text(summary: Mapping[str, Any]) -> str:
    repeated = ("best_value",) if summary["monitor"].startswith("valid_") else ()
    table = _table([{k: v for k, v in row.items() if k not in repeated} for row in summary["runs"]])
    if summary["best"] is None:
        return table
    return f"{table}\n\n" + printable(f"The best {summary['monitor']}: {summary['best']}")


def estimate_text(study: Path, estimate: Estimate) -> str:
    info, clock = estimate.info, estimate.info.clock
    seconds = estimate.seconds_per_run
    facts = {
        "model": f"{estimate.parameters:,} parameters; first loss {estimate.first_loss:.4g}",
        "length": f"{clock.epochs} epochs of {clock.steps_per_epoch} steps",
        "search": f"{info.strategy} on {info.objective.monitor}, {estimate.branches} branches",
        **{name: f"{c.value} ({c.reason})" for name, c in info.choices.items() if c.value},
        "time": f"about {wording.duration(seconds * estimate.runs)} at most "
        f"({estimate.runs:.3g} runs of {wording.duration(seconds)})",
        "memory": f"about {_size(estimate.memory)} for branches and activations, beside the data",
        "disk": f"about {_size(estimate.snapshot_size * (5 + estimate.branches))}",
        "next": command("run", study),
    }
    return "\n".join([*info.about.get("notes", ()), _block(f"{study} is valid.", facts)])


def _scores(scores: Mapping[str, float], spread: Mapping[str, Any]) -> str:
    return ", ".join(
        f"{name} {value:.4g}" + (f" ± {spread[name]:.2g}" if spread.get(name) is not None else "")
        for name, value in scores.items()
    )


def _size(count: int) -> str:
    return f"{count / 2**30:.1f} GiB" if count >= 2**30 else f"{count / 2**20:.1f} MiB"


def _block(heading: str, facts: Mapping[str, str]) -> str:
    width = max(map(len, facts))
    lines = [heading, *(f"  {name:<{width}}  {fact}" for name, fact in facts.items())]
    return "\n".join(map(printable, lines))


def _warning(diagnosis: Mapping[str, str]) -> str:
    text = printable(f"{diagnosis['finding']} {diagnosis['advice']}")
    width = min(100, max(40, shutil.get_terminal_size().columns - 1))
    return textwrap.fill(text, width, initial_indent="  ! ", subsequent_indent="    ")


def _table(records: Sequence[Mapping[str, Any]]) -> str:
    columns = []
    for name in dict.fromkeys(name for record in records for name in record):
        cells = [printable(name), *(brief(record.get(name)) for record in records)]
        width, align = max(map(len, cells)), str.ljust if name in _TEXT_COLUMNS else str.rjust
        columns.append([align(cell, width) for cell in cells])
    return "\n".join("  ".join(line).rstrip() for line in zip(*columns, strict=True))
