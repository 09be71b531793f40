"""Sending commits to the mirror, in an order that leaves it resumable wherever it is cut.

That is the order of the folder's own writer: checkpoints, then the records that refer to them, then
the status, and last the removal of what nothing refers to.
"""

from dataclasses import replace
from pathlib import Path

from lrsearch.core.trackers import Alive, RunState
from lrsearch.store import files, layout
from lrsearch.store.mirror import outbox
from lrsearch.store.mirror.remote import Mirror, OccupiedError, checkpoints_of, progress_of
from lrsearch.store.reader import StoredRun

_WRITTEN_AT_START = (layout.STUDY, layout.ENVIRONMENT)


class Uploader:
    def __init__(self, mirror: Mirror) -> None:
        self._mirror = mirror
        self._sent: dict[str, object] = {}

    def __call__(self, state: RunState, alive: Alive) -> None:
        if commit := outbox.take(state.opening.folder):
            self.send(StoredRun.read(commit), alive)
            outbox.discard(commit)

    def send(self, run: StoredRun, alive: Alive) -> None:
        mirror = self._mirror
        # Asked each time, for another machine may have taken the run over since.
        if (there := mirror.read_run(alive)) is None:
            self._claim(run, alive)
        elif there.info.uid != run.info.uid:
            raise OccupiedError("it holds a different run, which is left as it is")
        elif progress_of(there) > progress_of(run):
            raise OccupiedError("it holds a later state of this run, which is left as it is")
        if mirror.fold is not None and layout.FOLDS not in mirror.root.names():
            marker = {"format": layout.FORMAT, "folds": run.study["folds"]}
            _put_record(mirror.root, marker, run.folder / layout.FOLDS, alive)

        present = mirror.names(layout.CHECKPOINTS)
        known = checkpoints_of(there, commits=1) if there else {}
        for name, checksum in checkpoints_of(run, commits=1).items():
            if name not in present or known.get(name) != checksum:
                self._put(run, f"{layout.CHECKPOINTS}/{name}", alive)
        if there is None or there.manifest != run.manifest:
            mirror.remove(layout.STATUS)  # "finished" is no longer true of a run made longer
            self._put(run, layout.MANIFEST, alive)
        for name in (layout.ROUNDS, layout.OPEN_ROUND, *outbox.EXTRAS, layout.STATUS):
            if name == layout.BEST:
                self._put_if_new(run, name, run.marks.get("best"), alive)
            elif name in _WRITTEN_AT_START:
                self._put_if_new(run, name, run.manifest, alive)
            else:
                self._put(run, name, alive)

        if run.open_round is None:
            mirror.remove(layout.OPEN_ROUND)
        # Keep the previous commit's checkpoints as a fallback, if they were fully uploaded.
        needed = checkpoints_of(run, commits=1).keys() | (checkpoints_of(run, 2).keys() & known)
        for name in filter(layout.DISPOSABLE.fullmatch, present - needed):
            mirror.remove(f"{layout.CHECKPOINTS}/{name}")

    def _claim(self, run: StoredRun, alive: Alive) -> None:
        """Mark the mirror as this run's before anything else arrives, with an empty manifest."""
        self._sent.clear()
        path = run.folder / "claim" / layout.MANIFEST
        path.parent.mkdir(exist_ok=True)
        _put_record(self._mirror, replace(run.manifest, initial=None), path, alive)

    def _put(self, run: StoredRun, name: str, alive: Alive) -> None:
        if (run.folder / name).is_file():
            self._mirror.put(run.folder / name, name, alive)

    def _put_if_new(self, run: StoredRun, name: str, version: object, alive: Alive) -> None:
        if self._sent.get(name) != version:
            self._put(run, name, alive)
            self._sent[name] = version


def _put_record(mirror: Mirror, record: object, scratch: Path, alive: Alive) -> None:
    scratch.write_text(files.to_json(record), encoding="utf-8")
    mirror.put(scratch, scratch.name, alive)
