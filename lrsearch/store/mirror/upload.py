"""Sending a run's commits to its mirror.

Each commit is first copied aside, so that it stays unchanged during its upload while the run goes
on. Only the newest copy waits, so a slow link skips commits.

An upload leaves the mirror resumable wherever it is cut, by keeping the order of the folder's own
writer: checkpoints, the records that refer to them, the status, and last the removal of the rest.
"""

import os
import shutil
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from lrsearch.core.protocols import Observer, RunStart
from lrsearch.core.trackers import Alive, RunState
from lrsearch.store import files, layout
from lrsearch.store.mirror import contents
from lrsearch.store.mirror.contents import EXTRAS, RECORDS, checkpoints_of, progress_of
from lrsearch.store.mirror.lease import Lease
from lrsearch.store.mirror.remote import OccupiedError, Remote
from lrsearch.store.reader import StoredRun


class Uploader(Observer):
    """As an observer it copies each commit aside, and as a tracker it uploads the newest copy."""

    def __init__(self, remote: Remote, lease: Lease, folder: Path) -> None:
        self._remote, self._lease, self._folder = remote, lease, folder
        self._staging: Path | None = None
        self._sent_best: object = None

    def run_started(self, opening: RunStart) -> None:
        self._staging = contents.staging_of(self._folder)
        self.close()
        self.folder_changed()

    def folder_changed(self) -> None:
        assert self._staging
        packing, waiting, stale = (self._staging / name for name in ("packing", "waiting", "stale"))
        shutil.rmtree(packing, ignore_errors=True)
        (packing / layout.CHECKPOINTS).mkdir(parents=True)
        found = (path.name for path in (self._folder / layout.CHECKPOINTS).glob("*"))
        checkpoints = [f"{layout.CHECKPOINTS}/{n}" for n in filter(contents.is_checkpoint, found)]
        for name in (*RECORDS, *EXTRAS, *checkpoints):
            if (source := files.inside(self._folder, name)).is_file():
                _link_or_copy(source, packing / name)
        with suppress(FileNotFoundError):
            waiting.rename(stale)
        packing.rename(waiting)
        shutil.rmtree(stale, ignore_errors=True)

    def __call__(self, state: RunState, alive: Alive) -> None:
        assert self._staging
        waiting, sending = self._staging / "waiting", self._staging / "sending"
        if waiting.exists():
            shutil.rmtree(sending, ignore_errors=True)
            with suppress(FileNotFoundError):  # a newer one is just taking its place
                waiting.rename(sending)
        if sending.exists():  # if this upload fails, the copy stays for the next try
            self._send(StoredRun.read(sending), replace(self._remote, alive=alive))
            shutil.rmtree(sending, ignore_errors=True)

    def close(self) -> None:
        """Remove the copies. Until the run has started, any there are another process's."""
        if self._staging:
            shutil.rmtree(self._staging, ignore_errors=True)

    def _send(self, run: StoredRun, remote: Remote) -> None:
        def put(name: str) -> None:
            if (run.folder / name).is_file():
                remote.put(run.folder / name, name)

        self._lease.check()  # another machine may have taken the run over
        if (there := _claim(remote, run)) is None:
            self._sent_best = None
        present = remote.names(layout.CHECKPOINTS)
        known = checkpoints_of(there, commits=1) if there else {}
        for name, checksum in checkpoints_of(run, commits=1).items():
            if name not in present or known.get(name) != checksum:
                put(f"{layout.CHECKPOINTS}/{name}")
        self._lease.check()  # the checkpoints may have taken long
        if there is None or there.manifest != run.manifest:
            remote.remove(layout.STATUS)  # "finished" is no longer true of a run made longer
            put(layout.MANIFEST)
        # best.pt is large and seldom new. With frozen weights, it is written when the run stops.
        best = run.marks.get("best"), run.manifest.frozen and run.progress.checksums
        for name in (layout.ROUNDS, layout.OPEN_ROUND, *EXTRAS, layout.STATUS):
            if name != layout.BEST or best != self._sent_best:
                put(name)
        self._sent_best = best
        if run.open_round is None:
            remote.remove(layout.OPEN_ROUND)
        # The previous commit's checkpoints are a fallback, for as long as the folder keeps them.
        kept = {path.name for path in (run.folder / layout.CHECKPOINTS).glob("*")}
        needed = checkpoints_of(run, 1).keys() | (checkpoints_of(run, 2).keys() & known & kept)
        for name in filter(layout.DISPOSABLE.fullmatch, present - needed):
            remote.remove(f"{layout.CHECKPOINTS}/{name}")


def _claim(remote: Remote, run: StoredRun) -> StoredRun | None:
    """What the mirror holds of `run`. An empty mirror is marked as this run's."""

    def put_record(place: Remote, name: str, record: object) -> None:
        scratch = run.folder / f"record{layout.TEMPORARY}"
        scratch.write_text(files.to_json(record), encoding="utf-8")
        place.put(scratch, name)

    if (there := contents.read_run(remote)) is None:
        put_record(remote, layout.MANIFEST, replace(run.manifest, initial=None))
    elif there.info.uid != run.info.uid:
        raise OccupiedError("it holds a different run, which is left as it is")
    elif progress_of(there) > progress_of(run):
        raise OccupiedError("it holds a later state of this run, which is left as it is")
    if remote.folder and layout.FOLDS not in remote.root.names():
        marker = {"format": layout.FORMAT, "folds": run.study["folds"]}
        put_record(remote.root, layout.FOLDS, marker)
    return there


def _link_or_copy(source: Path, target: Path) -> None:
    # Tensors are replaced and never rewritten, so a hard link is a free copy. But on Windows an
    # open link would keep the writer from replacing the original.
    if source.suffix == ".pt" and os.name != "nt":
        with suppress(OSError):
            target.hardlink_to(source)
            return
    shutil.copyfile(source, target)
