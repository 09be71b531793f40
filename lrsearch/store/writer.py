"""The one writer of a run folder.

A commit writes the new checkpoints atomically, appends the round's record, updates `best.pt`, and
then deletes the checkpoints that the last two records do not need, except the last snapshot before
the rate's decay, which `extend` may go back to. A finished run keeps those of its last record only.
A kill at any point leaves a folder that resumes. Commits run on a background thread, one at a time,
while training goes on.
"""

import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from lrsearch.config import yaml
from lrsearch.core.errors import InputError, RunError
from lrsearch.core.protocols import Export, Snapshot
from lrsearch.core.records import CheckpointRef, Round
from lrsearch.store import environment, files, layout
from lrsearch.store.edits import keep_edits
from lrsearch.store.extended_folder import last_before_the_decay, winners_snapshot
from lrsearch.store.layout import Commit, Manifest, OpenRound, Progress
from lrsearch.store.lock import lock
from lrsearch.store.pace import LARGE_BYTES, Pace, size_of
from lrsearch.store.reader import StoredRun, fold_count, is_run

KeptWeights = Mapping[str, CheckpointRef]
Exports = Mapping[CheckpointRef, Export]

_SPARE_BYTES = 4 * 2**20
"""Fewer bytes than this are not worth losing a finished run's fallback for a damaged last round."""


@contextmanager
def writing(folder: Path, kind: type[Exception] = RunError) -> Iterator[None]:
    """Turn an OSError into a message that says how to go on."""
    try:
        yield
    except OSError as error:
        raise kind(
            f"Cannot write to {folder}: {error.strerror or error}. Any rounds committed so far are "
            "intact, and once that is fixed the same command resumes."
        ) from error


def check_is_free(folder: Path) -> None:
    """Refuse to start a run in a folder where it would overwrite somebody's files."""
    checkpoints = (layout.INITIAL, *layout.disposable_checkpoints(folder)[:1])
    names = (*layout.OWN_NAMES, *(f"{layout.CHECKPOINTS}/{name}" for name in checkpoints))
    taken = [name for name in names if (folder / name).exists()]
    if (folder / layout.LOCK).is_file() and (folder / layout.LOCK).stat().st_size:  # ours is empty
        taken.append(layout.LOCK)
    if taken:
        raise InputError(
            f"{folder} is not a run folder of this kind, or has lost its {layout.MANIFEST}. A run "
            f"would overwrite its {', '.join(taken)}. Choose another output folder."
        )


def mark_as_folded(folder: Path, folds: int) -> None:
    """Make this the folder of a run for each fold, unless it is one already."""
    if not fold_count(folder):
        check_is_free(folder)
        with writing(folder, InputError):
            folder.mkdir(parents=True, exist_ok=True)
            record = {"format": layout.FORMAT, "folds": folds}
            files.write_text(folder / layout.FOLDS, files.to_json(record))


class RunWriter:
    """Holds the folder's lock until `close`. `changed` is called after each commit."""

    _manifest: Manifest

    def __init__(self, folder: Path, changed: Callable[[], None] = lambda: None) -> None:
        self.folder, self._changed = folder, changed
        with writing(folder, InputError):
            if not is_run(folder):
                check_is_free(folder)
            folder.mkdir(parents=True, exist_ok=True)
            self._lock = lock(folder)
        self._thread = ThreadPoolExecutor(1, thread_name_prefix="lrsearch-writer")
        self._pending: Future[None] | None = None
        self._commits: list[Commit] = []
        self._open: OpenRound | None = None
        self._undecayed: str | None = None
        self._frozen: Callable[[], dict[str, Any]] = dict
        self._best_waits = False
        self._best_needs_snapshot = True  # after a resume, it may
        self._pace = Pace()
        self._held: list[Commit] = []
        self._held_snapshots: dict[str, Snapshot] = {}
        self._held_exports: dict[CheckpointRef, Export] = {}
        self._ahead: dict[str, int] = {}
        self._exported: CheckpointRef | None = None
        self._checksums: dict[str, int] = {}

    def begin(self, manifest: Manifest, initial: Export, run: StoredRun | None) -> StoredRun:
        """Start a run, or resume from `run`, which is the folder's newest intact state."""
        with writing(self.folder, InputError):
            if run is None:
                self._write(layout.MANIFEST, manifest)
                run = StoredRun.read(self.folder)
            keep_edits(run)
            files.inside(self.folder, layout.CHECKPOINTS).mkdir(exist_ok=True)
            checksum = run.manifest.initial
            if checksum is None:
                with self._pace.writing(size_of(initial)):
                    checksum = self._write_checkpoint(layout.INITIAL, initial)
            run = replace(run, manifest=replace(manifest, initial=checksum))
            self._write(layout.MANIFEST, run.manifest)
            self._write(layout.STATUS, Progress(seconds=run.progress.seconds))
            self._write(layout.ENVIRONMENT, environment.describe(manifest.info))
            files.write_text(self.folder / layout.STUDY, yaml.dump(manifest.study))
            if run.open_round is None:
                self._forget_open_round(run)
            self._truncate_rounds(len(run.commits))
            self._commits, self._open = list(run.resumable[-2:]), run.open_round
            self._manifest = manifest
            self._note_undecayed([commit.round for commit in run.resumable])
            # best.pt holds the frozen weights too, so with many of them it is written at the end.
            frozen = [initial["model"].get(name) for name in manifest.frozen]
            if manifest.is_best_whole:
                self._frozen, self._best_waits = run.frozen, size_of(frozen) >= LARGE_BYTES
            if best := run.marks.get("best"):
                self._export_best(run.marks, {best: run.export("best")})
            _delete(self._unneeded())  # what a kill in the middle of a commit has left
        return run

    def revise(self, run: StoredRun) -> None:
        """Before `begin`, replace the folder's records by those of `run`."""
        with writing(self.folder, InputError):
            keep_edits(StoredRun.read(self.folder))
            self._forget_open_round(run)
            self._write(layout.STATUS, run.progress)
            lines = b"".join(map(files.sealed_line, run.commits))
            files.write_atomically(self.folder / layout.ROUNDS, lambda file: file.write(lines))

    def commit(
        self,
        round: Round,
        snapshots: Mapping[int, Snapshot],
        marks: KeptWeights,
        exports: Exports,
        time_split: Mapping[str, float] | None = None,
        may_wait: bool = False,
    ) -> None:
        """Commit a round. `marks` labels all kept weights; `exports` holds the unsaved ones.

        A large commit that `may_wait` is held back until the pace allows it. If another round ends
        first, this one's record is written with that one's, and its checkpoints never are.
        """
        self._held.append(Commit(round, dict(marks), {}, False, dict(time_split or {})))
        self._held_snapshots = {layout.snapshot_name(i, round.end): s for i, s in snapshots.items()}
        unsaved = {**self._held_exports, **exports}
        self._held_exports = {ref: unsaved[ref] for ref in marks.values() if ref in unsaved}
        if not may_wait or self._held_bytes < LARGE_BYTES or self.can_afford(0):
            self._write_held()

    def can_afford(self, size: int) -> bool:
        """Whether it is time to write what is held back, and this many bytes more."""
        return self._pace.allows(self._held_bytes + size)

    def write_ahead(self, snapshots: Mapping[int, Snapshot]) -> None:
        """Write some snapshots of the next `checkpoint` at once, so that they can be freed."""
        self.flush()
        with writing(self.folder), self._pace.writing(size_of(snapshots)):
            self._ahead |= self._store(self._named(snapshots), {}, {})

    def checkpoint(
        self, so_far: OpenRound, snapshots: Mapping[int, Snapshot], exports: Exports
    ) -> None:
        """Save a round in progress, with the branches that are still training."""
        self.flush()
        serial, named = self._next_serial, self._named(snapshots)
        ahead, self._ahead = self._ahead, {}

        def write() -> None:
            with self._pace.writing(size_of(named, exports)):
                checksums = ahead | self._store(named, so_far.marks, exports)
                record = replace(so_far, serial=serial, checksums=checksums)
                self._write(layout.OPEN_ROUND, record, indent=None)
                self._open = record
                self._finish_commit(so_far.marks, exports)

        self._submit(write)

    def end(self, progress: Progress, average: Mapping[str, Any] | None = None) -> None:
        def write() -> None:
            if self._best_waits and (last := self._open or next(reversed(self._commits), None)):
                self._export_best(last.marks, {})
            if average:
                self._write_weights(layout.AVERAGE, average)
            self._write(layout.STATUS, replace(progress, checksums=self._checksums))
            if progress.status == "finished":
                self._commits = self._commits[-1:]
                spare = self._unneeded()
                if sum(path.stat().st_size for path in spare) >= _SPARE_BYTES:
                    _delete(spare)
            self._changed()

        self._write_held()
        self._submit(write)
        self._wait()

    @property
    def lost_branches(self) -> list[str]:
        """A line for each branch that has made a GPU unusable in this run."""
        path = files.inside(self.folder, layout.QUARANTINE)
        return path.read_text("utf-8", "replace").splitlines() if path.is_file() else []

    def note_lost(self, branch: str) -> None:
        text = "".join(f"{line}\n" for line in (*self.lost_branches, branch))
        files.write_text(files.inside(self.folder, layout.QUARANTINE), text)

    def flush(self) -> None:
        """Return once every commit is on disk, and raise the error of one that failed."""
        self._write_held()
        self._wait()

    def close(self) -> None:
        self._thread.shutdown()
        self._lock.release()

    @property
    def _next_serial(self) -> int:
        return self._open.serial + 1 if self._open else 0

    def _named(self, snapshots: Mapping[int, Snapshot]) -> dict[str, Snapshot]:
        serial = self._next_serial
        return {layout.snapshot_name(id, s["step"], serial): s for id, s in snapshots.items()}

    @property
    def _held_bytes(self) -> int:
        return size_of(self._held_snapshots, self._held_exports)

    def _write_held(self) -> None:
        if not self._held:
            return
        *earlier, last = self._held
        named, exports, size = self._held_snapshots, self._held_exports, self._held_bytes
        self._held, self._held_snapshots, self._held_exports = [], {}, {}

        def write() -> None:
            with self._pace.writing(size):
                checksums = self._store(named, last.marks, exports)
                record = replace(last, checksums=checksums, is_resumable=True)
                with files.inside(self.folder, layout.ROUNDS).open("ab") as file:
                    file.write(b"".join(map(files.sealed_line, (*earlier, record))))
                    file.flush()
                    os.fsync(file.fileno())
                self._commits, self._open = [*self._commits[-1:], record], None
                self._note_undecayed([record.round])
                with suppress(PermissionError):  # it is out of date now, so readers ignore it
                    (self.folder / layout.OPEN_ROUND).unlink(missing_ok=True)
                self._finish_commit(last.marks, exports)

        self._submit(write)

    def _submit(self, write: Callable[[], None]) -> None:
        self._wait()
        self._pending = self._thread.submit(write)

    def _wait(self) -> None:
        pending, self._pending = self._pending, None
        if pending:
            with writing(self.folder):
                pending.result()

    def _store(self, named: dict[str, Any], marks: KeptWeights, exports: Exports) -> dict[str, int]:
        """This empties `named`, so that each snapshot's memory is freed once it is written."""
        weights = {layout.weights_name(ref): export for ref, export in exports.items()}
        best = marks.get("best")
        if best and (name := layout.weights_name(best)) in weights:
            parts = self._repeated_parts(weights[name], marks, named)
            weights[name] = weights[name] | dict.fromkeys(parts) | {"in_snapshot": parts}
            self._best_needs_snapshot = bool(parts)
        snapshots = {name: self._write_checkpoint(name, named.pop(name)) for name in list(named)}
        known = self._referenced() | snapshots
        known |= {name: self._write_checkpoint(name, each) for name, each in weights.items()}
        needed = [*snapshots, *map(layout.weights_name, marks.values())]
        if best and self._best_needs_snapshot and layout.snapshot_beside(best) in known:
            needed.append(layout.snapshot_beside(best))
        return {name: known[name] for name in needed}

    def _repeated_parts(
        self, export: Export, marks: KeptWeights, snapshots: Mapping[str, Snapshot]
    ) -> list[str]:
        """The parts of the best weights' file that it can leave to the snapshot beside it."""
        best = marks["best"]
        snapshot = snapshots.get(layout.snapshot_beside(best))
        state = export.get("optimizer")
        if not (snapshot and state and files.are_equal(state, snapshot["optimizer"])):
            return []
        # Weights with a second label may outlive the snapshot, which stays only for the best.
        names = [layout.weights_name(ref) for ref in marks.values()]
        is_only_best = names.count(layout.weights_name(best)) == 1
        if is_only_best and files.are_equal(export["model"], snapshot["model"]):
            return ["optimizer", "model"]
        is_last = best.step == self._manifest.info.clock.total  # that snapshot stays anyway
        return ["optimizer"] if is_last else []

    def _finish_commit(self, marks: KeptWeights, exports: Exports) -> None:
        if not self._best_waits:
            self._export_best(marks, exports)
        _delete(self._unneeded())
        self._changed()

    def _note_undecayed(self, rounds: Sequence[Round]) -> None:
        """Note the snapshot that `extend` may go back to. A replay cannot be extended."""
        round = last_before_the_decay(self._manifest.info.clock, rounds)
        if round and not self._manifest.study["search"]["schedule"]:
            self._undecayed = winners_snapshot(round)

    def _unneeded(self) -> list[Path]:
        needed = {*self._referenced(), self._undecayed}
        on_disk = layout.disposable_checkpoints(self.folder)
        return [self._checkpoint(name) for name in on_disk if name not in needed]

    def _export_best(self, marks: KeptWeights, exports: Exports) -> None:
        if (best := marks.get("best")) and best != self._exported:
            weights = exports.get(best) or StoredRun.read(self.folder).kept(best)
            if not self._manifest.info.script:  # a tuned script keeps its own weights
                self._write_weights(layout.BEST, self._frozen() | weights["model"])
            self._exported = best

    def _write_checkpoint(self, name: str, content: Mapping[str, Any]) -> int:
        return files.write_tensors(self._checkpoint(name), {**content, "format": layout.FORMAT})

    def _write_weights(self, name: str, weights: Mapping[str, Any]) -> None:
        self._checksums[name] = files.write_tensors(self.folder / name, weights)

    def _forget_open_round(self, run: StoredRun) -> None:
        if not run.commits:  # weights without a record would look like a loss of records
            (self.folder / layout.BEST).unlink(missing_ok=True)
            for name in layout.disposable_checkpoints(self.folder):
                self._checkpoint(name).unlink()
        (self.folder / layout.OPEN_ROUND).unlink(missing_ok=True)

    def _referenced(self) -> dict[str, int]:
        records: list[Commit | OpenRound] = [*self._commits, *([self._open] if self._open else [])]
        return {name: checksum for r in records for name, checksum in r.checksums.items()}

    def _truncate_rounds(self, count: int) -> None:
        with files.inside(self.folder, layout.ROUNDS).open("a+b") as file:
            file.seek(0)
            file.truncate(sum(len(file.readline()) for _ in range(count)))

    def _checkpoint(self, name: str) -> Path:
        return self.folder / layout.CHECKPOINTS / name

    def _write(self, name: str, record: Any, indent: int | None = 2) -> None:
        files.write_text(self.folder / name, files.to_json(record, indent) + "\n")


def _delete(paths: list[Path]) -> None:
    for path in paths:
        with suppress(PermissionError):  # it is open in a reader on Windows
            path.unlink()
