"""One method on one task, seed and start. Finished cells are files, so the run resumes."""

import json
import math
import re
import sys
import time
from collections.abc import Iterator, Sequence
from contextlib import redirect_stdout
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import torch

from benchmarks.quality.methods import METHODS
from benchmarks.quality.tasks import PROBLEMS

STARTS = (0.01, 1.0, 20.0)


@dataclass(frozen=True)
class Cell:
    method: str
    task: str
    seed: int
    start: float

    def path(self, cache: Path) -> Path:
        method = re.sub(r"\W+", "-", self.method)
        return cache / f"{method}_{self.task}_{self.seed}_{self.start:g}.json"

    def result(self, cache: Path) -> dict[str, Any]:
        if not (path := self.path(cache)).exists():
            cache.mkdir(parents=True, exist_ok=True)
            partial = path.with_suffix(".partial")
            partial.write_text(json.dumps(asdict(self) | self.measure()))
            partial.replace(path)
        return json.loads(path.read_text())

    def measure(self) -> dict[str, float]:
        torch.set_num_threads(1)
        problem = PROBLEMS[self.task]
        problem.loaders()  # reading the data is not part of the time
        began = time.perf_counter()
        with redirect_stdout(sys.stderr):  # some peers print
            trained = METHODS[self.method].train(problem, self.seed, problem.centre * self.start)
        seconds = time.perf_counter() - began
        loss = math.inf if trained.model is None else problem.test_loss(trained.model)
        return {"test_loss": loss, "cost": trained.cost, "seconds": seconds}


def cells(methods: Sequence[str], tasks: Sequence[str], seeds: int) -> Iterator[Cell]:
    for method in methods:
        for task in tasks:
            for seed in range(seeds * PROBLEMS[task].repeats):
                for start in STARTS if METHODS[method].uses_start else (1.0,):
                    yield Cell(method, task, seed, start)
