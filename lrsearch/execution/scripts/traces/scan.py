"""Finding the changes that nobody announced, where the kernel cannot hold a trial."""

import os
from collections.abc import Callable
from pathlib import Path

from lrsearch.execution.scripts.traces.journal import PathState

_MOST_PATHS = 20_000


def states_under(root: Path, is_ignored: Callable[[Path], bool]) -> dict[Path, PathState]:
    """What is in a folder, nearest first, without hidden folders and the depths of a data set."""
    states, folders = dict[Path, PathState](), [root]
    for folder in folders:
        paths = sorted(folder.iterdir()) if os.access(folder, os.R_OK) else []
        if len(states) + len(paths) > _MOST_PATHS:
            continue
        for path in paths:
            if not (path.name.startswith(".") or is_ignored(path)):
                states[path] = PathState.of(path)
                if states[path].kind == "folder" and not (path / "pyvenv.cfg").exists():
                    folders.append(path)
    return states
