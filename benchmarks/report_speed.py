"""How long a run of 10,000 branches takes to load and report.

    python -m benchmarks.report_speed

The run is simulated: the real controller on a formula, written in the real format. Each figure is
the CPU time of a whole command, with Python's start.
"""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

from tests.analysis.simulated import simulate


def seconds(*words: object) -> float:
    before = sum(os.times()[2:4])
    command = [sys.executable, "-m", "lrsearch", *map(str, words)]
    subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
    return sum(os.times()[2:4]) - before


def main() -> None:
    with tempfile.TemporaryDirectory() as scratch:
        folder, gammas = Path(scratch, "run"), {"low": 0.5, "high": 2, "count": 34, "log": True}
        result = simulate(folder, epochs=300, strategy="greedy", gammas=gammas, pruner="none")
        print(f"{result.summary['branches']:,} branches in {result.summary['rounds']} rounds")
        for command in ("show", "report"):
            print(f"lrsearch {command}: {seconds(command, folder):.1f} s")
        print(f"report.html: {(folder / 'report.html').stat().st_size / 1e6:.1f} MB")


if __name__ == "__main__":
    main()
