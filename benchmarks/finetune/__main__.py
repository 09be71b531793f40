"""Measure on one thread, and print a row for each task and method.

The sweep does not depend on lrsearch, so it is cached. The search is run each time, and so is the
plain run that its time is set against.
"""

import argparse
import sys
import tempfile
from collections.abc import Callable
from contextlib import redirect_stdout
from functools import partial
from pathlib import Path

import torch

from benchmarks.finetune import methods
from benchmarks.finetune.tasks import SEEDS, SWEEPS, TASKS
from benchmarks.quality.outcomes import Outcome, cached


def _measure(method: Callable[[Path], Outcome]) -> Outcome:
    with tempfile.TemporaryDirectory() as folder, redirect_stdout(sys.stderr):  # trainers print
        return method(Path(folder))


def _plain(cache: Path, task: str, seed: int, rate: float | None) -> Outcome:
    method = partial(methods.plain, task, seed, rate)
    return cached(cache / task / f"{seed}-{rate or 'default'}.json", partial(_measure, method))


def _print_row(name: str, outcome: Outcome, runs: float, seconds: str = "") -> None:
    cells = [
        name,
        f"{outcome.chosen['lr']:.2g}",
        f"{outcome.test_loss:.4f}",
        f"{runs:.2f}",
        seconds,
    ]
    print(f"| {' | '.join(cells)} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.finetune", description=__doc__)
    parser.add_argument("--tasks", nargs="+", choices=TASKS, default=list(TASKS))
    parser.add_argument("--seeds", nargs="+", type=int, default=SEEDS)
    parser.add_argument("--no-search", action="store_true", help="only fill the cache")
    cache = Path.home() / ".cache" / "lrsearch-benchmarks" / "finetune"
    parser.add_argument("--cache", type=Path, default=cache)
    options = parser.parse_args()
    torch.set_num_threads(1)
    print("| task, seed, method | rate | test loss | runs, by steps | CPU time, over a plain run |")
    print("| --- " * 5 + "|")
    for task in options.tasks:
        for seed in options.seeds:
            sweep = [_plain(options.cache, task, seed, rate) for rate in (None, *SWEEPS[task])]
            name, best = f"{task}, {seed}", min(sweep, key=lambda each: each.valid_loss)
            _print_row(f"{name}, defaults", sweep[0], 1)
            _print_row(f"{name}, sweep", best, len(sweep))
            if not options.no_search:
                unit = _measure(partial(methods.plain, task, seed, None)).cpu_seconds
                found = _measure(partial(methods.search, task, seed))
                seconds = (
                    f"{found.cpu_seconds:.0f} s / {unit:.0f} s = {found.cpu_seconds / unit:.2f}"
                )
                _print_row(f"{name}, lrsearch", found, found.cost, seconds)


if __name__ == "__main__":
    main()
