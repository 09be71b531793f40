"""One method on one task, seed and start, and where its outcome is kept."""

import sys
from collections.abc import Iterator, Sequence
from contextlib import redirect_stdout
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from urllib.parse import quote, unquote

import torch
from ruamel.yaml import YAML

from benchmarks.quality import outcomes, peers, searches
from benchmarks.quality.methods import METHODS, Peer
from benchmarks.quality.outcomes import Outcome
from benchmarks.quality.tasks import PROBLEMS

_SPACE_SEEDS = (0, 1)
"""TPE's 32 runs for each cell are too dear for more."""


@dataclass(frozen=True)
class Cell:
    """`changes` are settings beyond the method's own, each as "name=value" with a YAML value."""

    method: str
    task: str
    seed: int
    start: float = 1.0
    changes: tuple[str, ...] = ()

    @property
    def label(self) -> str:
        return " ".join([self.method, *self.changes])

    def of(self, peer: str) -> "Cell":
        return Cell(peer, self.task, self.seed)


def cells(
    method: str,
    tasks: Sequence[str],
    seeds: Sequence[int],
    starts: Sequence[float] | None,
    changes: Sequence[str],
) -> Iterator[Cell]:
    """`starts` replace the method's own, if it has any. Peers take no `changes`."""
    own = METHODS[method]
    if own.needs_space:
        tasks = [task for task in tasks if PROBLEMS[task].has_space]
        seeds = [seed for seed in seeds if seed in _SPACE_SEEDS]
    for seed in seeds:
        for task in tasks:
            for start in (starts or own.starts) if own.starts else (1.0,):
                yield Cell(method, task, seed, start, () if isinstance(own, Peer) else (*changes,))


def parse_change(text: str) -> tuple[str, Any]:
    name, value = text.split("=", 1)
    return name, YAML(typ="safe").load(value)


@dataclass(frozen=True)
class Cache:
    """Peers do not change with lrsearch, so only lrsearch's cells are kept apart by a `tag`."""

    folder: Path
    tag: str
    keeps_run_folders: bool = False

    def outcome(self, cell: Cell) -> Outcome:
        return outcomes.cached(self._path(cell), lambda: self._measure(cell))

    def finished(self) -> dict[Cell, Outcome]:
        found = {}
        for folder in (self._peers, self._tagged):
            for path in sorted(folder.glob("*/*.json")):
                method, *changes = map(unquote, path.parent.name.split(","))
                task, seed, start = path.stem.split("_")
                cell = Cell(method, task, int(seed), float(start), tuple(changes))
                found[cell] = outcomes.read(path)
        return found

    def plain_run(self, cell: Cell) -> Outcome:
        """The unit of time. Each tag has its own, as the machine's load may have changed since."""
        if isinstance(METHODS[cell.method], Peer):
            return self._runs(cell).get(self.outcome(cell.of("oracle")).chosen["lr"])
        torch.set_num_threads(1)
        return peers.Runs(cell.task, 0, self._tagged / "runs").get(PROBLEMS[cell.task].centre)

    @property
    def _peers(self) -> Path:
        return self.folder / "peers"

    @property
    def _tagged(self) -> Path:
        return self.folder / "tags" / self.tag

    def _runs(self, cell: Cell) -> peers.Runs:
        return peers.Runs(cell.task, cell.seed, self.folder / "runs")

    def _path(self, cell: Cell) -> Path:
        folder = self._peers if isinstance(METHODS[cell.method], Peer) else self._tagged
        name = ",".join(quote(word, safe="=") for word in (cell.method, *cell.changes))
        return folder / name / f"{cell.task}_{cell.seed}_{cell.start:g}.json"

    def _measure(self, cell: Cell) -> Outcome:
        torch.set_num_threads(1)
        method = METHODS[cell.method]
        if isinstance(method, Peer):
            with redirect_stdout(sys.stderr):  # some peers print
                return method.run(self._runs(cell), *([cell.start] if method.starts else []))
        settings = method.settings(PROBLEMS[cell.task]) | dict(map(parse_change, cell.changes))
        keep_in = self._path(cell).with_suffix(".run") if self.keeps_run_folders else None
        return searches.search(cell.task, cell.seed, cell.start, settings, keep_in)
