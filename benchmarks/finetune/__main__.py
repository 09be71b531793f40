"""Measure what the cache lacks, on one thread, and print a row for each method.

After a change to lrsearch, delete the cache's folder `lrsearch`.
"""

import argparse
import sys
import tempfile
from contextlib import redirect_stdout
from functools import partial
from pathlib import Path
from statistics import fmean

import torch

from benchmarks.finetune.methods import METHODS
from benchmarks.finetune.task import SEEDS, new_trainer
from benchmarks.quality.outcomes import Outcome, cached


def _measure(method: str, seed: int) -> Outcome:
    with tempfile.TemporaryDirectory() as folder, redirect_stdout(sys.stderr):  # Trainers print
        return METHODS[method](new_trainer(seed, Path(folder)), Path(folder))


def _row(method: str, outcomes: list[Outcome]) -> str:
    cells = [
        method,
        f"{fmean(each.test_loss for each in outcomes):.3f}",
        ", ".join(f"{each.test_loss:.3f}" for each in outcomes),
        f"{fmean(each.cost for each in outcomes):.2f}",
        f"{fmean(each.chosen['steps'] for each in outcomes):,.0f}",
        f"{fmean(each.cpu_seconds for each in outcomes):.0f} s",
        f"{fmean(each.seconds for each in outcomes):.0f} s",
    ]
    return f"| {' | '.join(cells)} |"


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.finetune", description=__doc__)
    parser.add_argument("--methods", nargs="+", choices=METHODS, default=list(METHODS))
    parser.add_argument("--seeds", nargs="+", type=int, default=SEEDS)
    cache = Path(__file__).parents[1] / ".cache" / "finetune"
    parser.add_argument("--cache", type=Path, default=cache)
    options = parser.parse_args()
    torch.set_num_threads(1)
    print("| method | test loss | by seed | cost | steps | CPU time | wall time |")
    print("| --- " * 7 + "|")
    for method in options.methods:
        outcomes = [
            cached(options.cache / method / f"{seed}.json", partial(_measure, method, seed))
            for seed in options.seeds
        ]
        print(_row(method, outcomes), flush=True)


if __name__ == "__main__":
    main()
