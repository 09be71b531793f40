"""What the commands print."""

from __future__ import annotations

import os
import shlex
import subprocess
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from lrsearch.observers import wording
from lrsearch.store import layout

if TYPE_CHECKING:
    from lrsearch.api.checking import Estimate
    from lrsearch.api.result import Result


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
        ends = [wording.values(summary[key]) for key in ("start_values", "last_values")]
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
    return _block(f"{heading}, {summary['reason']}" if summary["reason"] else heading, facts)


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
    return "\n".join([heading, *(f"  {name:<{width}}  {fact}" for name, fact in facts.items())])
