"""The tables and blocks of text that the commands print."""

from __future__ import annotations

import os
import shlex
import subprocess
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from lrsearch.analysis import SCREENED, rows, was_screened
from lrsearch.api.result import Result, stored_runs
from lrsearch.core.words import brief, counted, duration, in_bytes, printable, run_length

if TYPE_CHECKING:
    import pandas as pd

    from lrsearch.engine.checking import Estimate

_MAX_ROUNDS = 40


def command(*words: object) -> str:
    return shell_line("lrsearch", *words)


def shell_line(*words: object) -> str:
    """A command line that is safe to paste, whatever the names in it."""
    arguments = list(map(str, words))
    return subprocess.list2cmdline(arguments) if os.name == "nt" else shlex.join(arguments)


def block(heading: str, facts: Mapping[str, str]) -> str:
    """A heading, and below it each fact beside its name."""
    width = max(map(len, facts))
    lines = [heading, *(f"  {name:{width}}  {fact}" for name, fact in facts.items())]
    return "\n".join(map(printable, lines))


def rounds_text(result: Result) -> str:
    """A line for each round, or for each fold. The middle of a long run is left out."""
    if result.folds:
        return _table(rows.as_shown(rows.fold_rows(result.summary["folds"])))
    [run] = stored_runs(result)
    if not run.commits:
        return "No round has finished yet."
    lines = rows.round_overview(run)
    if (hidden := len(lines) - _MAX_ROUNDS) > 1:
        gap = dict.fromkeys(lines[0], "") | {"why": f"{hidden} more: --csv rounds has them all"}
        lines[_MAX_ROUNDS // 2 : -_MAX_ROUNDS // 2] = [gap | {"round": "..."}]
    return _table(lines) + (f"\n{SCREENED}" if was_screened(run) else "")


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
        "model": f"{estimate.parameters:,} parameters{whose}",
        "first loss": f"{estimate.first_loss:.4g}",
        "length": run_length(info),
        "search": f"{info.strategy}, judged by {info.objective.monitor}",
        **{name: f"{c.value} ({c.reason})" for name, c in info.choices.items() if c.value},
        "time": f"about {duration(estimate.seconds)}{each}",
        **_memory_facts(estimate),
        "next": command("run", study),
    }
    return "\n".join([*info.notes, block(f"{study} is valid.", facts)])


def frame_text(frame: pd.DataFrame, float_format: str = ".4g") -> str:
    return _table(frame.astype(object).where(frame.notna(), None).to_dict("records"), float_format)


def _memory_facts(estimate: Estimate) -> dict[str, str]:
    size, plan, branches = estimate.footprint, estimate.plan, estimate.branches
    if not (size and plan):
        return {"memory": "as for the framework's own loop; other branches wait in host memory"}
    live = int(min(plan.live, branches))
    on_host = int(min(plan.on_host, branches - live))
    places = [f"{live} of {counted(branches, 'branch')} in training at a time"]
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


def _table(records: Sequence[Mapping[Any, Any]], float_format: str = ".4g") -> str:
    """Plain text at its natural width, so that no number, path or command is cut or wrapped."""
    columns = []
    for name in dict.fromkeys(name for record in records for name in record):
        values = [name, *(record.get(name) for record in records)]
        cells = [format(v, float_format) if isinstance(v, float) else brief(v) for v in values]
        is_numeric = any(isinstance(value, int | float) for value in values)
        width = max(map(len, cells))
        columns.append([cell.rjust(width) if is_numeric else cell.ljust(width) for cell in cells])
    return "\n".join("  ".join(line).rstrip() for line in zip(*columns, strict=True))
