"""`extend` beside a new search of the same length, on the quality benchmark's tasks."""

import argparse
import math
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import joblib
import pandas as pd
import torch

import lrsearch
from benchmarks.quality.report import geometric
from benchmarks.quality.tasks import PROBLEMS, SEEDS

_FACTORS = (1.25, 2)
"""The longer runs' epochs, over those of the finished one."""


def _measure(name: str, seed: int, folder: Path) -> Iterator[dict[str, Any]]:
    problem = PROBLEMS[name]

    def search(epochs: int) -> lrsearch.Result:
        model, (train, valid, _) = problem.new_model(seed), problem.splits()
        objects = model, problem.new_optimizer(model, problem.centre), problem.loss, train, valid
        settings = {"step": problem.step, "epochs": epochs, "seed": seed, "device": "cpu"}
        return lrsearch.search(*objects, output=folder / str(epochs), quiet=True, **settings)

    finished = search(problem.epochs)
    for factor in _FACTORS:
        epochs = math.ceil(problem.epochs * factor)
        new, extended = search(epochs), lrsearch.extend(finished, epochs=epochs, quiet=True)
        spent = extended.summary["cost_epochs"] - finished.summary["cost_epochs"]
        yield {
            "task": name,
            "held out": problem.held_out,
            "longer by": factor,
            "finished": problem.test_loss(finished.model) / problem.test_loss(new.model),
            "extended": problem.test_loss(extended.model) / problem.test_loss(new.model),
            "cost": spent / new.summary["cost_epochs"],
        }


def _rows(name: str, seed: int) -> list[dict[str, Any]]:
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as folder:
        return list(_measure(name, seed, Path(folder)))


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.extension", description=__doc__)
    parser.add_argument("--tasks", nargs="+", choices=list(PROBLEMS), default=list(PROBLEMS))
    parser.add_argument("--seeds", nargs="+", type=int, default=SEEDS)
    parser.add_argument("--jobs", type=int, default=joblib.cpu_count())
    options = parser.parse_args()
    cells = (joblib.delayed(_rows)(name, seed) for name in options.tasks for seed in options.seeds)
    table = pd.DataFrame(row for rows in joblib.Parallel(options.jobs)(cells) for row in rows)
    print("Test loss and training steps, over those of a new search:")
    for keys in (["task"], ["held out"], []):
        groups = table.groupby(["longer by", *keys])[["finished", "extended", "cost"]]
        print(f"\n{groups.agg(geometric).round(3).to_string()}")


if __name__ == "__main__":
    main()
