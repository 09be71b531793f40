"""How long a run of 10,000 branches takes to load and report.

    python -m benchmarks.report_speed

The run is simulated: the real controller on a formula, written in the real format. Each time is
that of a whole command, with Python's start.
"""

import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from tests.analysis.simulated import simulate

REPEATS = 3


def seconds(*words: object) -> float:
    began = time.perf_counter()
    command = [sys.executable, "-m", "lrsearch", *map(str, words)]
    subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
    return time.perf_counter() - began


def main() -> None:
    with tempfile.TemporaryDirectory() as scratch:
        folder, gammas = Path(scratch, "run"), {"low": 0.5, "high": 2, "count": 34, "log": True}
        result = simulate(folder, epochs=300, strategy="greedy", gammas=gammas, pruner="none")
        print(f"{result.summary['branches']:,} branches in {result.summary['rounds']} rounds")
        for command in ("show", "report"):
            times = [seconds(command, folder) for _ in range(REPEATS)]
            print(f"lrsearch {command}: {statistics.median(times):.1f} s (median of {REPEATS})")
        print(f"report.html: {(folder / 'report.html').stat().st_size / 1e6:.1f} MB")


if __name__ == "__main__":
    main()
