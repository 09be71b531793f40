"""Sending commits to the mirror, through an outbox.

The outbox is a copy of a commit that stays unchanged during its upload, while the run goes on.
Only the newest commit waits, so a slow link skips commits and the outbox holds two at most. The
writer and the uploader may be different processes, so they hand over by renaming a folder.

An upload leaves the mirror resumable wherever it is cut, by keeping the order of the folder's own
writer: checkpoints, the records that refer to them, the status, and last the removal of the rest.
"""

import os
import shutil
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from lrsearch.core.protocols import Observer, RunStart
from lrsearch.core.trackers import Alive, RunState
from lrsearch.store import files, layout
from lrsearch.store.mirror.lease import check_lock
from lrsearch.store.mirror.remote import (
    RECORDS,
    Mirror,
    OccupiedError,
    checkpoints_of,
    is_checkpoint,
    progress_of,
)
from lrsearch.store.reader import StoredRun

EXTRAS = (
    layout.STUDY,
    layout.ENVIRONMENT,
    layout.BEST,
    layout.AVERAGE,
    layout.LOG,
    layout.QUARANTINE,
)
"""What is mirrored though a run can resume without it."""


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


class Uploader:
    def __init__(self, mirror: Mirror) -> None:
        self._mirror = mirror
        self._sent: dict[str, object] = {}

    def __call__(self, state: RunState, alive: Alive) -> None:
        if commit := take(state.opening.folder):
            self.send(StoredRun.read(commit), alive)
            discard(commit)

    def send(self, run: StoredRun, alive: Alive) -> None:
        mirror = self._mirror
        # Asked each time, for another machine may have taken the run over since.
        check_lock(mirror, alive)
        if (there := mirror.read_run(alive)) is None:
            # Mark the mirror as this run's before anything else arrives, with an empty manifest.
            self._sent.clear()
            _put_record(mirror, layout.MANIFEST, replace(run.manifest, initial=None), run, alive)
        elif there.info.uid != run.info.uid:
            raise OccupiedError("it holds a different run, which is left as it is")
        elif progress_of(there) > progress_of(run):
            raise OccupiedError("it holds a later state of this run, which is left as it is")
        if mirror.fold is not None and layout.FOLDS not in mirror.root.names():
            marker = {"format": layout.FORMAT, "folds": run.study["folds"]}
            _put_record(mirror.root, layout.FOLDS, marker, run, alive)

        present = mirror.names(layout.CHECKPOINTS)
        known = checkpoints_of(there, commits=1) if there else {}
        for name, checksum in checkpoints_of(run, commits=1).items():
            if name not in present or known.get(name) != checksum:
                self._put(run, f"{layout.CHECKPOINTS}/{name}", alive)
        check_lock(mirror, alive)  # checkpoints may have taken long
        if there is None or there.manifest != run.manifest:
            mirror.remove(layout.STATUS)  # "finished" is no longer true of a run made longer
            self._put(run, layout.MANIFEST, alive)
        # These seldom change, so each is sent again only when what it derives from is new.
        # With frozen weights, best.pt may be written only when the run stops.
        stopped = run.progress.checksums.get(layout.BEST) if run.manifest.frozen else None
        versions: dict[str, object] = {layout.BEST: (run.marks.get("best"), stopped)}
        versions |= dict.fromkeys((layout.STUDY, layout.ENVIRONMENT), run.manifest)
        for name in (layout.ROUNDS, layout.OPEN_ROUND, *EXTRAS, layout.STATUS):
            if name not in versions or self._sent.get(name) != versions[name]:
                self._put(run, name, alive)
                self._sent[name] = versions.get(name)

        if run.open_round is None:
            mirror.remove(layout.OPEN_ROUND)
        # Keep the previous commit's checkpoints as a fallback, if they were fully uploaded.
        needed = checkpoints_of(run, commits=1).keys() | (checkpoints_of(run, 2).keys() & known)
        for name in filter(layout.DISPOSABLE.fullmatch, present - needed):
            mirror.remove(f"{layout.CHECKPOINTS}/{name}")

    def _put(self, run: StoredRun, name: str, alive: Alive) -> None:
        if (run.folder / name).is_file():
            self._mirror.put(run.folder / name, name, alive)


def _put_record(mirror: Mirror, name: str, record: object, run: StoredRun, alive: Alive) -> None:
    scratch = run.folder / f"record{layout.TEMPORARY}"
    scratch.write_text(files.to_json(record), encoding="utf-8")
    mirror.put(scratch, name, alive)
