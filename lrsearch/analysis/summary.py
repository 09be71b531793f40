"""The summary of a run or of its folds: what `show --json` prints."""

from collections.abc import Sequence
from dataclasses import asdict
from statistics import fmean, stdev
from typing import Any

from lrsearch.analysis.best import best_mark, best_params, best_path, never_varied
from lrsearch.analysis.diagnoses import diagnose
from lrsearch.analysis.tuned import tuned_summary
from lrsearch.core.records import CheckpointRef, Scores
from lrsearch.core.stopwatch import ACTIVITIES, BOOKKEEPING, plain_run_seconds
from lrsearch.store.reader import StoredRun


def summarize(run: StoredRun) -> dict[str, Any]:
    info, clock, best = run.info, run.clock, best_mark(run)
    decided = [round for round in run.rounds if round.survivors]
    trained = [round for round in decided if round.phase == "train"]
    steps = sum(round.steps for round in run.rounds)
    epochs = (trained[-1].end if trained else 0) / clock.steps_per_epoch
    seconds = max(run.progress.seconds, sum(round.seconds for round in run.rounds))
    split, chosen = _time_split(run, seconds), {n: c.value for n, c in info.choices.items()}
    plain = plain_run_seconds(split or {}, steps / clock.total)
    return {
        "name": info.name,
        "status": run.progress.status,
        "reason": run.progress.reason,
        "strategy": info.strategy,
        "monitor": info.objective.monitor,
        "direction": info.objective.direction,
        "best_value": best and best.value,
        "best_epoch": best and best.step and clock.epoch_of(best.step),
        "best_step": best and _own_steps(run, best),
        "best_branch": best and best.branch,
        "best_weights": best and best.kind,
        "best_scores": run.scores_of(best) if best else {},
        "best_params": best_params(run),
        "best_params_path": best_path(run),
        "never_varied": never_varied(run),
        "start_values": info.start,
        "last_values": decided[-1].winner.branch.values if decided else None,
        "epochs": clock.epochs,
        "epochs_run": int(epochs) if epochs.is_integer() else epochs,
        "rounds": len(run.commits),
        "branches": sum(len(round.outcomes) for round in run.rounds),
        "cost_epochs": steps / clock.steps_per_epoch,
        "cost_runs": steps / clock.total,
        "cost_runs_by_time": plain and seconds / plain,
        "seconds": seconds,
        "time_split": split,
        "device": chosen.get("device"),
        "precision": chosen.get("precision"),
        "test": run.progress.results.get("test"),
        "average": run.progress.results.get("average"),
        "diagnoses": [asdict(diagnosis) for diagnosis in diagnose(run)],
        **(tuned_summary(run) if info.script else {}),
    }


def _own_steps(run: StoredRun, best: CheckpointRef) -> int:
    """Records count in steps of the smallest batch size that was searched."""
    own = run.info.steps_per_epoch_of(run.values_of("best"))
    return round(best.step * own / run.info.clock.steps_per_epoch)


def _time_split(run: StoredRun, seconds: float) -> dict[str, float] | None:
    """It adds up to `seconds`: whatever was no other activity is bookkeeping."""
    if not (recorded := run.time_split) or not all(each.time_split for each in run.commits):
        return None
    split = {name: recorded.get(name, 0.0) for name in ACTIVITIES if name != BOOKKEEPING}
    return split | {BOOKKEEPING: max(0.0, seconds - sum(split.values()))}


def summarize_folds(folds: Sequence[dict[str, Any]], planned: int) -> dict[str, Any]:
    """Scores are means over the folds so far, with `_std` keys beside them. Costs are totals.

    The best values are the first fold's, as the returned weights are.
    """
    unfinished = next((fold for fold in folds if fold["status"] != "finished"), None)
    if unfinished is None and (done := len(folds)) < planned:
        unfinished = {"status": "interrupted", "reason": f"{done} of {planned} folds are done"}
    summary = {key: folds[0][key] for key in ("name", "strategy", "monitor", "direction", "epochs")}
    summary |= {key: folds[0][key] for key in ("best_params", "best_params_path", "never_varied")}
    summary |= {key: (unfinished or folds[0])[key] for key in ("status", "reason")}
    for key in ("rounds", "branches", "cost_epochs", "cost_runs", "seconds"):
        summary[key] = sum(fold[key] for fold in folds)
    by_time = [fold["cost_runs_by_time"] for fold in folds]
    summary["cost_runs_by_time"] = sum(by_time) if all(by_time) else None
    splits = [fold["time_split"] for fold in folds]
    summary["time_split"] = (
        {n: sum(s[n] for s in splits) for n in ACTIVITIES} if all(splits) else None
    )
    for key in ("best_value", "best_epoch", "epochs_run"):
        summary[key], summary[f"{key}_std"] = _mean_and_std([fold[key] for fold in folds])
    for key in ("best_scores", "test"):
        scores = [fold[key] for fold in folds if fold[key]]
        names = scores[0] if scores else ()
        pairs = {name: _mean_and_std([each.get(name) for each in scores]) for name in names}
        summary[key] = {name: pair[0] for name, pair in pairs.items()} or None
        summary[f"{key}_std"] = {name: pair[1] for name, pair in pairs.items()} or None
    return summary | {"diagnoses": _shared_diagnoses(folds), "folds": list(folds)}


def _shared_diagnoses(folds: Sequence[dict[str, Any]]) -> list[dict[str, str]]:
    """The diagnoses that more than half of the folds have, worded as in the first such fold."""
    cases: dict[tuple[str, str], list[tuple[int, dict[str, str]]]] = {}
    for number, fold in enumerate(folds, start=1):
        for diagnosis in fold["diagnoses"]:
            key = diagnosis["name"], diagnosis["setting"]
            cases.setdefault(key, []).append((number, diagnosis))
    shared = []
    for found in cases.values():
        if 2 * len(found) > len(folds):
            number, first = found[0]
            where = f"In {len(found)} of {len(folds)} folds, such as fold {number}"
            shared.append(first | {"finding": f"{where}: {first['finding']}"})
    return shared


def _mean_and_std(values: Sequence[float | None]) -> tuple[float | None, float | None]:
    known = [value for value in values if value is not None]
    return fmean(known) if known else None, stdev(known) if len(known) > 1 else None


def mean_scores(scores: Sequence[Scores]) -> Scores:
    return {name: fmean(s[name] for s in scores if name in s) for name in scores[0]}
