"""python -m benchmarks.scripts [--group development] [--seeds 0 1] [--give-steps] [--real]

A figure is the script's test loss at the rate that `tune` chose, over that at the best rate of its
own sweep: rates 2x apart, chosen by validation. The search was worked out on the development group.
Launches are forks of this process, unless `--real` starts an interpreter for each.
"""

import argparse
import hashlib
import math
import shutil
import tempfile
import time
from contextlib import chdir, nullcontext
from pathlib import Path
from statistics import fmean

import torch

import lrsearch
from benchmarks import data
from benchmarks.scripts.forked import by_hand, forking

PROGRAMS = Path(__file__).with_name("programs")
GROUPS = {
    "development": {
        "char_transformer": 2000,
        "fashion_constant": 3000,
        "signals_cosine": 2400,
        "fashion_overfits": 2000,
    },
    "held-out": {
        "char_mlp": 4000,
        "fashion_vae": 2250,
        "housing_one_cycle": 3000,
        "signals_overfits": 2400,
    },
}
"""Each script, with the steps of its run."""
_CACHE = Path.home() / ".cache" / "lrsearch-benchmarks"


def write_data(folder):
    def save(name, sizes, *columns):
        parts = zip(*(column[: sum(sizes)].split(sizes) for column in columns), strict=True)
        torch.save([[column.clone() for column in part] for part in parts], folder / f"{name}.pt")

    folder.mkdir(parents=True, exist_ok=True)
    text = data.bible()[: 17 * 200_000].reshape(-1, 17)
    order = torch.randperm(len(text), generator=torch.Generator().manual_seed(0))
    save("text", [190_000, 1500, 3000], text[order])
    images, labels = data.fashion_mnist()
    small = torch.nn.functional.avg_pool2d(images, 2).flatten(1)
    save("fashion", [48_000, 4000, 8000], small, labels)
    save("signals", [12_800, 3200, 4000], *map(torch.tensor, data.mnist1d(20_000)))
    table = data.table("housing")
    table = table.clip(table.quantile(0.005), table.quantile(0.995), axis=1)
    table = (table - table.mean()) / table.std()
    price = torch.tensor(table.pop("MedHouseVal").to_numpy()).float()
    save("housing", [12_800, 3800, 4000], torch.tensor(table.to_numpy()).float(), price)


def result(name, seed, rate):
    """The script's validation and test loss, when it is run by hand at a rate. It is kept."""
    source = hashlib.sha256((PROGRAMS / f"{name}.py").read_bytes()).hexdigest()[:12]
    kept = _CACHE / "scripts-results" / f"{name}-{source}-{seed}-{rate:.3g}"
    if not kept.exists():
        output = by_hand(f"{name}.py", "--seed", seed, "--lr", f"{rate:.3g}")
        kept.parent.mkdir(exist_ok=True)
        kept.write_text(output.rpartition("result")[2])
    losses = map(float, kept.read_text().split())
    return tuple(loss if math.isfinite(loss) else math.inf for loss in losses)


def sweep(name, seed, own, near):
    """The best rate of own x 2^k, by a walk from `near` until it has a worse one on each side."""
    best, tried = round(math.log2(near / own)), {0: result(name, seed, own)}
    while missing := [power for power in (best, best - 1, best + 1) if power not in tried]:
        tried |= {power: result(name, seed, own * 2**power) for power in missing}
        best = min(tried, key=tried.get)
    return own * 2**best


def measure(name, steps, seed, arguments):
    began = time.monotonic()
    with nullcontext() if arguments.real else forking():
        found = lrsearch.tune(
            ["python", f"{name}.py", "--seed", seed],
            steps=steps if arguments.give_steps else None,
            metric=r"val loss (\S+)" if name.endswith("overfits") else None,
            train=False,
            quiet=not arguments.verbose,
        )
    seconds, script = time.monotonic() - began, found.summary["script"]
    own, chosen = script["own_lr"], found.best_params["lr"]
    best = sweep(name, seed, own, chosen)
    as_written, tuned = (
        result(name, seed, r)[1] / result(name, seed, best)[1] for r in (own, chosen)
    )
    cost = 1 + script["trial_steps"] / steps
    print(
        f"{name:18} {seed:4} {own:8.3g} {best:8.3g} {chosen:8.3g} {as_written:10.3f} {tuned:6.3f} "
        f"{cost:5.2f} {script['trials']:6} {seconds:7.0f}",
        flush=True,
    )
    return as_written, tuned, cost


def main():
    parser = argparse.ArgumentParser(usage=__doc__)
    parser.add_argument("--group", choices=GROUPS)
    parser.add_argument("--scripts", nargs="+")
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1])
    for flag in ("--give-steps", "--real", "--verbose"):
        parser.add_argument(flag, action="store_true")
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    if not (_CACHE / "scripts" / "housing.pt").exists():
        write_data(_CACHE / "scripts")
    with tempfile.TemporaryDirectory() as folder, chdir(folder):
        for source in (PROGRAMS, _CACHE / "scripts"):
            shutil.copytree(source, folder, dirs_exist_ok=True)
        print(
            f"{'script':18} seed      own    sweep   chosen as written  tuned  cost trials seconds"
        )
        for group in [arguments.group] if arguments.group else GROUPS:
            scripts = {n: s for n, s in GROUPS[group].items() if n in (arguments.scripts or [n])}
            rows = [
                measure(name, steps, seed, arguments)
                for name, steps in scripts.items()
                for seed in arguments.seeds
            ]
            for title, summary in (("mean", fmean), ("worst", max)) if rows else ():
                as_written, tuned, cost = map(summary, zip(*rows, strict=True))
                print(f"{f'{group}, {title}':50} {as_written:10.3f} {tuned:6.3f} {cost:5.2f}")


if __name__ == "__main__":
    main()
