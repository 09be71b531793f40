"""How one search over six variants compares with a search of its own for each of them.

    python -m benchmarks.variants

A figure is a test loss, divided by that of the variant whose own search validates best.
"""

import argparse
import itertools
import statistics
import tempfile
from pathlib import Path

import lrsearch
from benchmarks.data import table

HIDDEN, BATCH_SIZES = ([16], [64, 64], [256, 256]), (32, 256)
SPACE = {"model.hidden": HIDDEN, "data.batch_size": BATCH_SIZES}
BUDGETS = (2, 4)


def tasks(folder):
    table("housing").to_csv(path := folder / "housing.csv", index=False)
    return {
        "housing": {"name": "table", "path": path, "target": "MedHouseVal", "test": 0.2},
        "fashion": {"name": "fashion_mnist", "size": 14},
    }


def search(data, seed, folder, hidden=HIDDEN[0], batch_size=BATCH_SIZES[0], **settings):
    study = {
        "data": data | {"limit": 4000, "batch_size": batch_size},
        "model": {"name": "mlp", "hidden": hidden},
        "train_metrics": [],
        "epochs": 10,
    }
    output = tempfile.mkdtemp(dir=folder)
    return lrsearch.run(study, seed=seed, output=output, quiet=True, **settings).summary


def each_in_full(data, seed, folder):
    variants = itertools.product(HIDDEN, BATCH_SIZES)
    return [search(data, seed, folder, *variant) for variant in variants]


def compare(data, seed, folder):
    """By method, its test loss beside that of the best variant, and its cost in runs."""
    full = each_in_full(data, seed, folder)
    best = min(full, key=lambda summary: summary["best_value"])["test"]["test_loss"]
    costs = [summary["cost_runs"] for summary in full]
    usual = statistics.fmean(summary["test"]["test_loss"] for summary in full)
    found = {
        "each variant in full": (1.0, sum(costs)),
        "one variant, on average": (usual / best, statistics.fmean(costs)),
    }
    for budget in BUDGETS:
        summary = search(data, seed, folder, space=SPACE, budget=budget)
        found[f"budget {budget}"] = summary["test"]["test_loss"] / best, summary["cost_runs"]
    return found


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=3)
    seeds = range(parser.parse_args().seeds)
    with tempfile.TemporaryDirectory() as folder:
        print("| task | method | test loss, by seed | mean | cost in runs |\n" + "| --- " * 5 + "|")
        for name, data in tasks(Path(folder)).items():
            runs = [compare(data, seed, folder) for seed in seeds]
            for method in runs[0]:
                ratios, costs = zip(*(run[method] for run in runs), strict=True)
                listed = ", ".join(f"{ratio:.3f}" for ratio in ratios)
                means = f"{statistics.fmean(ratios):.3f} | {statistics.fmean(costs):.1f}"
                print(f"| {name} | {method} | {listed} | {means} |", flush=True)


if __name__ == "__main__":
    main()
