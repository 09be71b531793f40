"""Telling a script's downloads and caches from its outputs, by launching it a second time.

A cache is made before the first step, and the next launch does not make it again. Only a launch
that has downloaded a file, or read one that it made, is thought to have any.
"""

import re
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path

from lrsearch.execution.scripts.traces.journal import Journal, PathState

_STAMP = re.compile(r"[A-Za-z]*\d[^\W_]*")
"""The part of a name that differs between launches, such as a time or a version."""


def new_files(journal: Journal) -> dict[Path, PathState]:
    """The files and links that a trial has made so far, in their order."""
    made = (path for path, before in list(journal.before.items()) if before.kind == "nothing")
    states = {path: PathState.of(path) for path in made}
    return {path: state for path, state in states.items() if state.kind in ("file", "link")}


@dataclass(frozen=True)
class FileUse:
    """What one launch has done with files.

    Args:
        early: Those that it made and closed before its first step, and then left alone.
        written: All that it has written to, made or deleted.
        read: Those that it has read, of all that any launch has made.
        download_sizes: The sizes of what it has downloaded.
    """

    early: list[Path]
    written: set[Path]
    read: Collection[Path]
    download_sizes: Collection[int]

    def inputs(self) -> list[Path]:
        """The early files that it has downloaded or read back."""
        sizes = self.download_sizes
        return [p for p in self.early if p in self.read or p.lstat().st_size in sizes]

    def candidates(self) -> list[Path]:
        """The first input and what follows it, such as an archive and all that was in it."""
        inputs = self.inputs()
        return self.early[self.early.index(inputs[0]) :] if inputs else []

    def confirmed(self, candidates: list[Path], inputs: list[Path]) -> set[Path]:
        """Those of an earlier launch's `candidates` that this launch has shown to be caches."""
        alike = {_STAMP.sub("#", str(path)) for path in self.written - set(candidates)}
        later = set(candidates[candidates.index(inputs[-1]) + 1 :])
        kept = {
            path
            for path in candidates
            if path not in self.written
            and _STAMP.sub("#", str(path)) not in alike
            and not (path in later and path in self.read)  # a checkpoint that it resumes from
        }
        has_made_its_own = self.inputs() and kept.isdisjoint(self.read)
        return set() if kept.isdisjoint(inputs) or has_made_its_own else kept
