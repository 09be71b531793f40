"""The outbox: a copy of a commit that stays unchanged during its upload, while the run goes on.

Only the newest commit waits, so a slow link skips commits and the outbox holds two at most. The
writer and the uploader may be different processes, so they hand over by renaming a folder.
"""

import os
import shutil
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from lrsearch.core.protocols import Observer, RunStart
from lrsearch.store import files, layout
from lrsearch.store.mirror.remote import RECORDS, is_checkpoint

EXTRAS = (layout.STUDY, layout.ENVIRONMENT, layout.BEST, layout.AVERAGE, layout.LOG)
"""What is mirrored though a resume does not need it."""


def outbox_of(folder: Path) -> Path:
    return files.inside(folder, f"mirror{layout.TEMPORARY}")


def discard(path: Path) -> None:
    shutil.rmtree(path, ignore_errors=True)


class OutboxWriter(Observer):
    """Puts each commit into the outbox."""

    def run_started(self, opening: RunStart) -> None:
        self._folder, self._outbox = opening.folder, outbox_of(opening.folder)
        discard(self._outbox)
        self.folder_changed()

    def folder_changed(self) -> None:
        packing, waiting, stale = (self._outbox / name for name in ("packing", "waiting", "stale"))
        discard(packing)
        (packing / layout.CHECKPOINTS).mkdir(parents=True)
        checkpoints = (self._folder / layout.CHECKPOINTS).iterdir()
        names = [f"{layout.CHECKPOINTS}/{p.name}" for p in checkpoints if is_checkpoint(p.name)]
        for name in (*RECORDS, *EXTRAS, *names):
            if (source := files.inside(self._folder, name)).is_file():
                _link_or_copy(source, packing / name)
        with suppress(FileNotFoundError):
            waiting.rename(stale)
        packing.rename(waiting)
        discard(stale)


class OutboxCleaner(Observer):
    """Removes the outbox, so it comes after the observer that waits for the last upload."""

    def run_started(self, opening: RunStart) -> None:
        self._outbox = outbox_of(opening.folder)

    def run_ended(self, summary: Mapping[str, Any]) -> None:
        discard(self._outbox)


def take(folder: Path) -> Path | None:
    """The newest commit that is not uploaded yet. It stays until the caller discards it."""
    waiting, sending = (outbox_of(folder) / name for name in ("waiting", "sending"))
    if waiting.exists():
        discard(sending)
        with suppress(FileNotFoundError):  # a newer one is just taking its place
            waiting.rename(sending)
    return sending if sending.exists() else None


def _link_or_copy(source: Path, target: Path) -> None:
    # Tensors are replaced and never rewritten, so a hard link is a free copy. But on Windows an
    # open link would keep the writer from replacing the original.
    if source.suffix == ".pt" and os.name != "nt":
        with suppress(OSError):
            target.hardlink_to(source)
            return
    shutil.copyfile(source, target)
