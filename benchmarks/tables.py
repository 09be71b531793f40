"""How long a large table takes to load, and in how much memory, against pandas.

    python -m benchmarks.tables

pandas only reads the file. lrsearch builds the whole task: it reads, splits and standardizes.
Each load has a fresh process with the same imports. Memory is the peak above those imports.
Time is CPU time over all threads, which other work on the machine disturbs less than the clock.
"""

import argparse
import multiprocessing
import resource
import statistics
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

TABLES = {
    "numbers": {"digits": None, "texts": False, "csv": {}},
    "mixed": {"digits": 3, "texts": True, "csv": {}},
    "mixed, German": {"digits": 3, "texts": True, "csv": {"sep": ";", "decimal": ","}},
}


def write(path, rows, digits, texts, csv):
    """30 columns. A mixed table has an id, a date, 6 categories, 4 counts and gaps among them."""
    import numpy as np
    import pandas as pd

    rng = np.random.default_rng(0)
    frame = pd.DataFrame({f"x{n}": rng.normal(size=rows) for n in range(29)})
    frame["target"] = frame.x28 + rng.normal(size=rows)
    frame = frame if digits is None else frame.round(digits)
    if texts:
        frame["x0"] = [f"row-{n}" for n in range(rows)]
        frame["x1"] = np.datetime64("2020-01-01") + rng.integers(0, 1500, rows)
        for n, levels in enumerate((2, 3, 5, 10, 30, 100), 2):
            frame[f"x{n}"] = rng.choice([f"kind{level}" for level in range(levels)], rows)
        for n in range(8, 12):
            frame[f"x{n}"] = rng.integers(0, 1000, rows)
            frame[f"x{n + 4}"] = frame[f"x{n + 4}"].mask(rng.random(rows) < 0.1)
    frame.rename(columns={"x0": "id"} if texts else {}).to_csv(path, index=False, **csv)


def load(reader, path, csv):
    """CPU seconds and megabytes."""
    import pandas as pd
    import torch

    from lrsearch.config.study import Study
    from lrsearch.zoo.build import build_task

    def peak():
        unit = 1 if sys.platform == "darwin" else 1024
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit / 1e6

    data = {"name": "table", "path": path.name, "target": "target"}
    study = Study(epochs=1, data=data, model="mlp")
    torch.optim.AdamW([torch.zeros(1)])  # the first optimizer imports much of torch
    before, began = peak(), time.process_time()
    if reader == "pandas":
        pd.read_csv(path, **csv)
    else:
        build_task(study, path.parent)
    return time.process_time() - began, peak() - before


def in_new_process(function, *arguments, **keywords):
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments, **keywords).result()


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--rows", type=int, default=500_000)
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--tables", nargs="+", choices=TABLES, default=list(TABLES))
    options = parser.parse_args()
    print("| table | file | pandas | lrsearch | time | memory |\n" + "| --- " * 6 + "|")
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "table.csv"
        for name in options.tables:
            in_new_process(write, path, options.rows, **TABLES[name])
            runs = {"pandas": [], "lrsearch": []}
            for _ in range(options.repeats):
                for reader, own in runs.items():
                    own.append(in_new_process(load, reader, path, TABLES[name]["csv"]))
            theirs, ours = (
                [statistics.median(each) for each in zip(*own, strict=True)]
                for own in runs.values()
            )
            cells = [name, f"{path.stat().st_size / 1e6:.0f} MB"]
            cells += [f"{seconds:.1f} s, {size:.0f} MB" for seconds, size in (theirs, ours)]
            cells += [f"{a / b:.1f}x" for a, b in zip(ours, theirs, strict=True)]
            print(f"| {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
