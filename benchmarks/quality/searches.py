"""lrsearch, called as a user calls it."""

import functools
import math
import shutil
import tempfile
from pathlib import Path
from typing import Any

import lrsearch
from benchmarks.quality.outcomes import Outcome, Stopwatch
from benchmarks.quality.tasks import PROBLEMS


def search(
    task: str, seed: int, start: float, settings: dict[str, Any], keep_in: Path | None = None
) -> Outcome:
    """`settings` are keywords of `lrsearch.search`. The run folder is deleted unless it is kept."""
    _warm_up(task)
    problem, settings = PROBLEMS[task], dict(settings)
    model, (train, valid, _) = problem.new_model(seed), problem.splits()
    optimizer = settings.pop("optimizer", None)
    optimizer = optimizer or problem.new_optimizer(model, problem.centre * start)
    with tempfile.TemporaryDirectory() as temporary:
        folder = Path(temporary) / "run"
        settings = {"seed": seed, "step": problem.step, "device": "cpu"} | settings
        if problem.by_accuracy:
            settings |= {"metrics": ["accuracy"], "monitor": "valid_accuracy"}
        if problem.pretrained:
            settings["pretrained"] = True
        watch = Stopwatch()
        try:
            result = lrsearch.search(
                model, optimizer, problem.loss, train, valid, output=folder, quiet=True, **settings
            )
        except lrsearch.RunError as error:
            cost = lrsearch.load(folder).summary["cost_epochs"] / problem.epochs
            outcome = Outcome(math.inf, math.inf, cost, *watch.read(), {"error": str(error)})
        else:
            times, summary = watch.read(), result.summary
            losses = summary["best_value"], problem.test_loss(result.model)
            cost = summary["cost_epochs"] / problem.epochs
            outcome = Outcome(*losses, cost, *times, _choices(result))
        if keep_in:
            shutil.rmtree(keep_in, ignore_errors=True)
            shutil.copytree(folder, keep_in)
    return outcome


def _choices(result: lrsearch.Result) -> dict[str, Any]:
    """The lineage's values round by round, and where its best weights came from."""
    rounds, summary = list(result.schedule), result.summary
    names = dict.fromkeys(name for each in rounds for name in each)
    values = {n: [each.get(n) for each in rounds] for n in names if not n.endswith("_step")}
    best = f"{summary['best_weights']} at epoch {summary['best_epoch']}"
    return values | {"best": best, "optimizer": type(result.optimizer).__name__}


@functools.cache
def _warm_up(task: str) -> None:
    """Reading data, imports and the first calls of kernels are no part of a run's time."""
    problem = PROBLEMS[task]
    model, (train, valid, _) = problem.new_model(0), problem.splits()
    objects = model, problem.new_optimizer(model, problem.centre), problem.loss, train, valid[:1]
    brief = {"strategy": "fixed", "epochs": 1, "steps_per_epoch": 2, "device": "cpu"}
    with tempfile.TemporaryDirectory() as folder:
        lrsearch.search(*objects, step=problem.step, output=folder, quiet=True, **brief)
