"""What the commands print."""

from __future__ import annotations

import io
import os
import shlex
import shutil
import subprocess
import textwrap
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from rich.console import Console
from rich.table import Table
from rich.text import Text

from lrsearch.analysis import rows, winners
from lrsearch.analysis.best import SHAPED, is_rate_shaped, origin, path_text
from lrsearch.analysis.diagnoses import EXTEND, LEARNED_NOTHING
from lrsearch.analysis.verdict import ALL_DATA, SCREENED, unspent_budget
from lrsearch.api.result import Result, stored_runs, verification_of
from lrsearch.config.resolved import needs_python
from lrsearch.core.words import (
    brief,
    counted,
    duration,
    in_bytes,
    listed,
    printable,
    run_length,
    shares,
)
from lrsearch.store import layout

if TYPE_CHECKING:
    import pandas as pd

    from lrsearch.engine.checking import Estimate

_MAX_ROUNDS = 40
_MAX_STUDY_LINES = 30


def command(*words: object) -> str:
    return shell_line("lrsearch", *words)


def shell_line(*words: object) -> str:
    """A command line that is safe to paste, whatever the names in it."""
    arguments = list(map(str, words))
    return subprocess.list2cmdline(arguments) if os.name == "nt" else shlex.join(arguments)


def closing_text(result: Result) -> str:
    """What was found, what it cost, where the model is, and what to type next."""
    summary, run = result.summary, stored_runs(result)[0]
    facts: dict[str, str | list[str]] = {}
    if summary["best_value"] is not None:
        spread = summary.get("best_scores_std") or {}
        validated = {k: v for k, v in summary["best_scores"].items() if k.startswith("valid_")}
        scores = _scores({summary["monitor"]: summary["best_value"]} | validated, spread)
        folds = len(result.folds)
        where = f"over {folds} folds" if folds else f"at epoch {summary['best_epoch']}"
        facts["best" if winners.is_validated(run) else "last"] = f"{scores}, {where}"
    if not winners.is_validated(run):
        facts["data"] = ALL_DATA
    for name in ("test", "average"):
        if summary.get(name):
            facts[name] = _scores(summary[name], summary.get(f"{name}_std") or {})
    facts |= _value_facts(result)
    cost = (
        f"{summary['cost_runs']:.2f} runs ({summary['cost_epochs']:.1f} epochs over "
        f"{summary['branches']} branches) in {duration(summary['seconds'])}"
    )
    by_time = summary["cost_runs_by_time"]
    facts["cost"] = f"{cost}, the time of {by_time:.1f} runs" if by_time else cost
    if unspent := unspent_budget(run):
        facts["budget"] = unspent
    if summary["time_split"]:
        facts["time"] = shares(summary["time_split"])
    if summary["best_value"] is not None:
        facts["model"] = str(result.folder / ("fold-*" if result.folds else "") / layout.BEST)
    verified, study = verification_of(result), _short_study(result)
    facts |= _next_steps(result, has_study=bool(study))
    heading = f"{summary['name']}: {summary['status']}"
    block = _block(f"{heading}, {summary['reason']}" if summary["reason"] else heading, facts)
    warnings = [(d["name"], _warning(d, result.folder)) for d in summary["diagnoses"]]
    first = [text for name, text in warnings if name in LEARNED_NOTHING]
    others = [text for name, text in warnings if name not in LEARNED_NOTHING]
    parts = [*first, block, str(verified) if verified else None, *others, study]
    return "\n\n".join(filter(None, parts))


def _short_study(result: Result) -> str | None:
    """The study of a finished search's best weights, unless it would fill the screen."""
    summary = result.summary
    if summary["status"] != "finished" or summary["strategy"] == "fixed":
        return None
    study = result.best_study
    return study.strip() if study and study.count("\n") <= _MAX_STUDY_LINES else None


def _next_steps(result: Result, has_study: bool) -> dict[str, str]:
    summary, steps = result.summary, {}
    if summary["strategy"] != "fixed" and "lr" in result.best_params:
        if not has_study:
            steps["study"] = command("show", result.folder, "--study")
        is_unverified = summary["status"] == "finished" and not summary["verification"]
        if is_unverified and not needs_python(stored_runs(result)[0].study):
            steps["check"] = command("verify", result.folder)
    is_paused = summary["status"] in ("interrupted", "failed")
    resume = "run the same command again to resume"
    return steps | {"next": resume if is_paused else command("report", result.folder)}


def _value_facts(result: Result) -> dict[str, str | list[str]]:
    """What the returned weights trained with. With folds, those weights are the first fold's."""
    run, paths = stored_runs(result)[0], result.summary["best_params_path"]
    values = listed(result.best_params)
    remarks = ["in fold 1"] * bool(result.folds) + [f"lr is {SHAPED}"] * is_rate_shaped(run)
    facts: dict[str, str | list[str]] = {
        "values": f"{values} ({'; '.join(remarks)})" if values and remarks else values,
        "path": [path_text(name, path) for name, path in paths.items()],
        "never varied": listed(result.summary["never_varied"]),
        "from": origin(run) or "",
    }
    return {name: fact for name, fact in facts.items() if fact}


def rounds_text(result: Result) -> str:
    """A line for each round, or for each fold. The middle of a long run is left out."""
    if result.folds:
        return _table(rows.as_shown(rows.fold_rows(result.summary["folds"])))
    [run] = stored_runs(result)
    if not run.commits:
        return "No round has finished yet."
    lines = []
    for round, row in zip(run.rounds, rows.round_rows(run), strict=True):
        early = [f"{row[s]} {s}" for s in rows.EARLY_ENDS if row[s]]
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
    if (hidden := len(lines) - _MAX_ROUNDS) > 1:
        gap = dict.fromkeys(lines[0], "") | {"why": f"{hidden} more: --csv rounds has them all"}
        lines[_MAX_ROUNDS // 2 : -_MAX_ROUNDS // 2] = [gap | {"round": "..."}]
    return _table(lines) + (f"\n{SCREENED}" if winners.was_screened(run) else "")


def comparison_text(summary: Mapping[str, Any]) -> str:
    repeated = ("best_value",) if summary["monitor"].startswith("valid_") else ()
    shown = rows.as_shown(summary["runs"])
    table = _table([{k: v for k, v in row.items() if k not in repeated} for row in shown])
    if summary["unranked"]:
        return f"{table}\n\n{printable(summary['unranked'])}"
    if summary["best"] is None:
        return table
    return f"{table}\n\n" + printable(f"The best {summary['monitor']}: {summary['best']}")


def estimate_text(study: Path, estimate: Estimate) -> str:
    info, runs = estimate.info, estimate.runs
    each = f" ({runs:.3g} runs of {duration(estimate.seconds / runs)})" if runs else ""
    whose = " in the first variant" if info.variants else ""
    facts = {
        "model": f"{estimate.parameters:,} parameters{whose}; first loss {estimate.first_loss:.4g}",
        "length": run_length(info),
        "search": f"{info.strategy} on {info.objective.monitor}, {estimate.branches} branches",
        **{name: f"{c.value} ({c.reason})" for name, c in info.choices.items() if c.value},
        "time": f"about {duration(estimate.seconds)}{each}",
        **_memory_facts(estimate),
        "next": command("run", study),
    }
    return "\n".join([*info.notes, _block(f"{study} is valid.", facts)])


def frame_text(frame: pd.DataFrame, float_format: str = ".4g") -> str:
    return _table(frame.astype(object).where(frame.notna(), None).to_dict("records"), float_format)


def _scores(scores: Mapping[str, float], spread: Mapping[str, Any]) -> str:
    return ", ".join(
        f"{name} {value:.4g}" + (f" ± {spread[name]:.2g}" if spread.get(name) is not None else "")
        for name, value in scores.items()
    )


def _memory_facts(estimate: Estimate) -> dict[str, str]:
    size, plan, branches = estimate.footprint, estimate.plan, estimate.branches
    if not (size and plan):
        return {"memory": "as for the framework's own loop; other branches wait in host memory"}
    live = int(min(plan.live, branches))
    on_host = int(min(plan.on_host, branches - live))
    places = [f"{counted(live, 'branch')} at a time"]
    places += [f"{on_host} waiting in host memory"] if on_host else []
    places += [f"{on_disk} waiting on disk"] if (on_disk := branches - live - on_host) else []
    places += ["mean weights in host memory"] if plan.mean_on_host else []
    peak = size.least + (0 if plan.mean_on_host else size.mean) + (live - 1) * size.branch
    free = "" if estimate.free is None else f" of {in_bytes(estimate.free)} free"
    return {
        "memory": f"{in_bytes(size.least)} at least, as for a plain loop; "
        f"{in_bytes(size.branch)} for each further branch",
        "plan": f"{', '.join(places)}: about {in_bytes(peak)}{free}, plus the data",
        "disk": f"up to {in_bytes(size.branch * (4 + branches) + 2 * size.frozen)}",
    }


def _block(heading: str, facts: Mapping[str, str | list[str]]) -> str:
    table = Table(box=None, show_header=False, padding=(0, 0, 0, 2))
    for name, fact in facts.items():
        lines = [fact] if isinstance(fact, str) else fact
        table.add_row(_cell(name), Text("\n").join(map(_cell, lines)))
    return f"{printable(heading)}\n{_render(table)}"


def _warning(diagnosis: Mapping[str, str], folder: Path) -> str:
    advice, extend, options = diagnosis["advice"].partition(EXTEND)
    text = printable(f"{diagnosis['finding']} {advice}")
    width = min(100, max(40, shutil.get_terminal_size().columns - 1))
    lines = textwrap.wrap(text, width, initial_indent="  ! ", subsequent_indent="    ")
    if extend:  # on a line of its own, so that it can be pasted
        lines.append(f"    {printable(command('extend', folder))}{options}")
    return "\n".join(lines)


def _table(records: Sequence[Mapping[Any, Any]], float_format: str = ".4g") -> str:
    names = dict.fromkeys(name for record in records for name in record)
    table = Table(box=None, pad_edge=False)
    for name in names:
        is_numeric = any(isinstance(record.get(name), int | float) for record in records)
        table.add_column(_cell(name), justify="right" if is_numeric else "left")
    for record in records:
        table.add_row(*(_cell(record.get(name), float_format) for name in names))
    return _render(table)


def _cell(value: Any, float_format: str = ".4g") -> Text:
    """A `Text`, since Rich would read a plain string such as "[red]" as markup."""
    return Text(format(value, float_format) if isinstance(value, float) else brief(value))


def _render(table: Table) -> str:
    """Plain text at its natural width, so that no number, path or command is cut or wrapped."""
    out = io.StringIO()
    Console(file=out, width=100_000, force_terminal=False, force_jupyter=False).print(table)
    return "\n".join(line.rstrip() for line in out.getvalue().splitlines())
