"""python -m benchmarks.quality [--jobs N] [--plot FILE.png]

It resumes where it was stopped. After a change to lrsearch, delete the cache.
"""

import argparse
from pathlib import Path

import joblib
import pandas as pd

from benchmarks.quality import report
from benchmarks.quality.cells import Cell, cells
from benchmarks.quality.methods import METHODS, UNIT
from benchmarks.quality.tasks import PROBLEMS

TIMED_TASKS = ("mnist1d", "overfit", "regression")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--jobs", type=int, default=joblib.cpu_count())
    parser.add_argument("--seeds", type=int, default=3, help="mnist1d gets four times as many")
    parser.add_argument("--cache", type=Path, default=Path(__file__).parents[1] / ".cache")
    parser.add_argument("--plot", type=Path)
    options = parser.parse_args()

    methods = [name for name in METHODS if name != UNIT]
    wanted = cells(methods, list(PROBLEMS), options.seeds)
    measured = joblib.Parallel(options.jobs, verbose=1)(
        joblib.delayed(cell.result)(options.cache / "quality") for cell in wanted
    )
    # Cells that run side by side slow each other down, so wall time has a pass of its own.
    Cell(UNIT, TIMED_TASKS[0], 0, 1.0).measure()  # the imports
    alone = [Cell(method, task, 0, 1.0) for task in TIMED_TASKS for method in METHODS]
    timed = pd.DataFrame([cell.result(options.cache / "timing") for cell in alone])

    results = report.with_ratios(pd.DataFrame(measured))
    print(report.tables(results, timed))
    if options.plot:
        report.plot(results, timed, options.plot)


if __name__ == "__main__":
    main()
