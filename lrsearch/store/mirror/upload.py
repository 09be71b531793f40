"""Sending commits to the mirror, in an order that leaves it resumable wherever it is cut.

That is the order of the folder's own writer: checkpoints, then the records that refer to them, then
the status, and last the removal of what nothing refers to.
"""

from dataclasses import replace
from pathlib import Path

from lrsearch.core.trackers import Alive, RunState
from lrsearch.store import files, layout
from lrsearch.store.mirror import outbox
from lrsearch.store.mirror.remote import OccupiedError, Remote, checkpoints_of, headway
from lrsearch.store.reader import StoredRun

_FIXED_FOR_A_PROCESS = (layout.STUDY, layout.ENVIRONMENT)


class Uploader:
    def __init__(self, remote: Remote) -> None:
        self._remote = remote
        self._sent: dict[str, object] = {}

    def __call__(self, story: RunState, alive: Alive) -> None:
        if commit := outbox.take(story.opening.folder):
            self.send(StoredRun.read(commit), alive)
            outbox.discard(commit)

    def send(self, run: StoredRun, alive: Alive) -> None:
        remote = self._remote
        # Asked each time, for another machine may have taken the run over since.
        if (there := remote.look(alive)) is None:
            self._claim(run, alive)
        elif there.info.uid != run.info.uid:
            raise OccupiedError("it holds a different run, which is left as it is")
        elif headway(there) > headway(run):
            raise OccupiedError("it holds a later state of this run, which is left as it is")
        if remote.fold is not None and layout.FOLDS not in remote.top.names():
            marker = {"format": layout.FORMAT, "folds": run.study["folds"]}
            _put_record(remote.top, marker, run.folder / layout.FOLDS, alive)

        present = remote.names(layout.CHECKPOINTS)
        known = checkpoints_of(there, commits=1) if there else {}
        for name, checksum in checkpoints_of(run, commits=1).items():
            if name not in present or known.get(name) != checksum:
                self._put(run, f"{layout.CHECKPOINTS}/{name}", alive)
        if there is None or there.manifest != run.manifest:
            remote.remove(layout.STATUS)  # "finished" is no longer true of a run made longer
            self._put(run, layout.MANIFEST, alive)
        for name in (layout.ROUNDS, layout.OPEN_ROUND, *outbox.EXTRAS, layout.STATUS):
            if name == layout.BEST:
                self._put_if_new(run, name, run.marks.get("best"), alive)
            elif name in _FIXED_FOR_A_PROCESS:
                self._put_if_new(run, name, run.manifest, alive)
            else:
                self._put(run, name, alive)

        if run.open_round is None:
            remote.remove(layout.OPEN_ROUND)
        # Of the commit before, only what is known to be whole is worth falling back on.
        needed = checkpoints_of(run, commits=1).keys() | (checkpoints_of(run, 2).keys() & known)
        for name in filter(layout.DISPOSABLE.fullmatch, present - needed):
            remote.remove(f"{layout.CHECKPOINTS}/{name}")

    def _claim(self, run: StoredRun, alive: Alive) -> None:
        """Say whose place this is before anything else arrives, as a run with no state yet."""
        self._sent.clear()
        path = run.folder / "claim" / layout.MANIFEST
        path.parent.mkdir(exist_ok=True)
        _put_record(self._remote, replace(run.manifest, initial=None), path, alive)

    def _put(self, run: StoredRun, name: str, alive: Alive) -> None:
        if (run.folder / name).is_file():
            self._remote.put(run.folder / name, name, alive)

    def _put_if_new(self, run: StoredRun, name: str, version: object, alive: Alive) -> None:
        if self._sent.get(name) != version:
            self._put(run, name, alive)
            self._sent[name] = version


def _put_record(remote: Remote, record: object, scratch: Path, alive: Alive) -> None:
    scratch.write_text(files.to_json(record), encoding="utf-8")
    remote.put(scratch, scratch.name, alive)
