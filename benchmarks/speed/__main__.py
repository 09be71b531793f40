"""python -m benchmarks.speed [--device cuda] [--repeats N] [NAME ...]"""

import argparse
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import psutil
import torch
from joblib.externals import loky
from torch import nn

import lrsearch
from benchmarks.speed import by_hand, workloads

Row = tuple[str, str, str]


class Bench:
    def __init__(self, device: str, repeats: int, scratch: Path) -> None:
        self.device, self.repeats, self.scratch = device, repeats, scratch

    def seconds(self, *actions: Callable[[], object]) -> list[float]:
        """Each action's median time. They take turns, so that a slow minute hits all alike."""
        times: list[list[float]] = [[] for _ in actions]
        for _ in range(self.repeats):
            for own, action in zip(times, actions, strict=True):
                began = time.perf_counter()
                action()
                own.append(time.perf_counter() - began)
        return [statistics.median(own) for own in times]

    def builder(self, make: Callable[[], nn.Module], tuned: bool = False) -> by_hand.Build:
        def build() -> tuple[nn.Module, torch.optim.Optimizer]:
            model = make().to(self.device)
            if tuned:
                model.to(memory_format=torch.channels_last)  # type: ignore[call-overload]
            return model, torch.optim.AdamW(model.parameters(), 1e-3, fused=tuned or None)

        return build

    def run(self, study: dict[str, Any], **settings: Any) -> lrsearch.Result:
        """A whole call, from reading the data to the last checkpoint."""
        output = tempfile.mkdtemp(dir=self.scratch)
        return lrsearch.run(study, output=output, quiet=True, device=self.device, **settings)

    def search(self, build: by_hand.Build, loaders: Any, **settings: Any) -> lrsearch.Result:
        return self.run(
            {"task": lrsearch.Task(*build(), nn.CrossEntropyLoss(), *loaders)}, **settings
        )

    def against_hand(
        self, build: by_hand.Build, loaders: Any, branches: int, *others: Any
    ) -> list[str]:
        """The speed-up of a search of the same objects, and of `others` that do the same."""
        settings = greedy(branches, epochs=3)
        hand = partial(by_hand.search, build, *loaders, 3, settings["gammas"], self.device)
        ours = [partial(self.search, build, loaders), *others]
        actions = [hand, *(partial(each, **settings) for each in ours)]
        baseline, *rest = self.seconds(*actions)
        return [f"{baseline / own:.2f}x ({baseline:.1f} s against {own:.1f} s)" for own in rest]


def greedy(branches: int, epochs: int) -> dict[str, Any]:
    gammas = [0.5 * 4 ** (index / (branches - 1)) for index in range(branches)]
    return {"strategy": "greedy", "gammas": gammas, "pruner": "none", "epochs": epochs}


def jpeg(bench: Bench) -> Iterator[Row]:
    workloads.write_photos(folder := bench.scratch / "photos")
    build, loaders = bench.builder(workloads.cnn), workloads.photos(folder)
    crop = [{"name": "RandomCrop", "size": 64}]
    study = {
        "data": {"name": "image_folder", "path": str(folder), "batch_size": 64, "transforms": crop},
        "model": "benchmarks.speed.workloads:cnn",
        "optimizer": {"name": "adamw", "lr": 1e-3},
        "metrics": [],
    }
    own_loader, built_in = bench.against_hand(build, loaders, 5, partial(bench.run, study))
    yield "JPEG folder, small CNN, 5 branches, `image_folder`", "3.5x", built_in
    yield "the same through the baseline's own DataLoader", "", own_loader
    plain, whole = bench.seconds(
        partial(by_hand.one_run, build, *loaders, 8, bench.device),
        partial(bench.run, study, epochs=8),
    )
    measured = f"{whole / plain:.2f}x ({whole:.1f} s against {plain:.1f} s)"
    yield (
        "the default search on the JPEGs, against one plain run",
        "at most 1.5x the time",
        measured,
    )


def mlp(bench: Bench) -> Iterator[Row]:
    [measured] = bench.against_hand(bench.builder(workloads.mlp), workloads.tensors(), 8)
    yield "small MLP on tensors, 8 branches", "3x", measured


def cnn(bench: Bench) -> Iterator[Row]:
    build = bench.builder(partial(workloads.cnn, 1, 10))
    yield (
        "small CNN on Fashion-MNIST, 3 branches",
        "1.5x",
        *bench.against_hand(build, workloads.fashion(), 3),
    )


def single(bench: Bench) -> Iterator[Row]:
    """The bare loop has channels-last, a fused optimizer and batches that are ready made."""
    build = bench.builder(partial(workloads.cnn, 1, 10), tuned=True)
    loaders = [list(loader) for loader in workloads.fashion(6400)]
    bare, ours = bench.seconds(
        partial(by_hand.one_run, build, *loaders, 3, bench.device),
        partial(bench.search, build, loaders, strategy="fixed", epochs=3, precision="fp32"),
    )
    measured = f"{ours / bare - 1:+.1%} ({ours:.1f} s against {bare:.1f} s)"
    yield "one branch, against a bare tuned loop", "at most +5%", measured


def _plain_epochs(device: str) -> None:
    torch.set_num_threads(1)
    build = Bench(device, 1, Path()).builder(partial(workloads.cnn, 1, 10), tuned=True)
    by_hand.one_run(build, *workloads.fashion(), 3, device)


def workers(bench: Bench) -> Iterator[Row]:
    build, loaders = bench.builder(partial(workloads.cnn, 1, 10)), workloads.fashion()
    rounds: dict[int, list[float]] = {1: [], 2: []}

    def run(count: int) -> None:
        result = bench.search(build, loaders, workers=count, threads=1, **greedy(4, 4))
        rounds[count] += [round.seconds for round in result._stored.rounds[1:]]

    alone, together = bench.seconds(partial(run, 1), partial(run, 2))
    one, two = map(statistics.median, rounds.values())
    measured = f"{one / two:.2f}x a round ({one:.1f} s against {two:.1f} s); "
    measured += f"{alone / together:.2f}x with start-up"
    yield "2 single-thread workers against 1, 4 branches", "1.7x", measured


def ceiling(bench: Bench) -> Iterator[Row]:
    with loky.ProcessPoolExecutor(2) as pool:

        def run(count: int) -> None:
            list(pool.map(_plain_epochs, [bench.device] * count))

        run(2)  # to start both
        alone, together = bench.seconds(partial(run, 1), partial(run, 2))
    yield (
        "the machine's ceiling: two unrelated plain loops against one",
        "",
        f"{2 * alone / together:.2f}x",
    )


class _PeakMemory(lrsearch.Callback):
    peak = 0

    def on_round_end(self, state: Any) -> None:
        _PeakMemory.peak = max(_PeakMemory.peak, psutil.Process().memory_info().rss)


def growth(bench: Bench) -> Iterator[Row]:
    def run(rounds: int = 3, branches: int = 3, samples: int = 1280) -> None:
        bench.search(build, workloads.tensors(samples), stack=False, **greedy(branches, rounds))

    build = bench.builder(workloads.mlp)
    larger = {"rounds": 30, "branches": 30, "samples": 12_800}
    base, *rest = bench.seconds(run, *(partial(run, **{key: n}) for key, n in larger.items()))
    for key, own in zip(larger, rest, strict=True):
        yield f"10x the {key}: time", "at most 10x", f"{own / base:.1f}x"
    build, memory, disk = bench.builder(partial(workloads.mlp, 1024)), [], []
    for rounds in (10, 100):
        _PeakMemory.peak = 0
        result = bench.search(
            build, workloads.tensors(64), callbacks=[_PeakMemory()], **greedy(3, rounds)
        )
        memory.append(_PeakMemory.peak)
        disk.append(sum(path.stat().st_size for path in result.folder.rglob("*") if path.is_file()))
    yield (
        "10x the rounds: peak memory; disk",
        "flat",
        f"{memory[1] / memory[0]:.2f}x; {disk[1] / disk[0]:.2f}x",
    )


def commands(bench: Bench) -> Iterator[Row]:
    folder = bench.search(bench.builder(workloads.mlp), workloads.tensors(640), epochs=16).folder
    for words, target in ((["--help"], "0.3 s"), (["show", str(folder)], "1.5 s")):
        line = [sys.executable, "-m", "lrsearch", *words]
        [seconds] = bench.seconds(partial(subprocess.run, line, check=True, capture_output=True))
        yield f"`{words[0]}`", target, f"{seconds:.2f} s"


MEASUREMENTS = {
    each.__name__: each for each in (jpeg, mlp, cnn, single, workers, ceiling, growth, commands)
}


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help=f"of {', '.join(MEASUREMENTS)}; by default all")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--repeats", type=int, default=1, help="each time is the median of these")
    options = parser.parse_args(arguments)
    with tempfile.TemporaryDirectory() as scratch:
        bench = Bench(options.device, options.repeats, Path(scratch))
        bench.search(bench.builder(workloads.mlp), workloads.tensors(64), epochs=1)  # the imports
        print("| workload | target | measured |\n| --- | --- | --- |")
        for name in options.names or MEASUREMENTS:
            for row in MEASUREMENTS[name](bench):
                print(f"| {' | '.join(row)} |", flush=True)


if __name__ == "__main__":
    main()
