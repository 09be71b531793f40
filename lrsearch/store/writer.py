"""The one writer of a run folder.

A commit writes new checkpoints (each beside its target, synced, renamed), appends the round's
record, refreshes `best.pt`, and last deletes what neither this commit nor the one before refers to.
Stopped anywhere, it leaves a folder that resumes. Commits run on a thread, one at a time, while
training goes on.
"""

import os
from collections.abc import Callable, Iterator, Mapping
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
from lrsearch.store.layout import Commit, Manifest, OpenRound, Progress
from lrsearch.store.lock import lock
from lrsearch.store.reader import StoredRun, is_run
from lrsearch.store.recovery import newest_intact


@contextmanager
def writing(folder: Path, kind: type[Exception] = RunError) -> Iterator[None]:
    """Turn a failure to write into a message that says what is safe."""
    try:
        yield
    except OSError as error:
        raise kind(
            f"Cannot write to {folder}: {error.strerror or error}. Any rounds committed so far are "
            "intact, and once that is mended the same command resumes."
        ) from error


def check_is_free(folder: Path) -> None:
    """A new run may share a folder with other files, but never takes their place."""
    names = (*layout.OWN_NAMES, f"{layout.CHECKPOINTS}/{layout.INITIAL}")
    if taken := [name for name in names if (folder / name).exists()]:
        raise InputError(
            f"{folder} is not a run folder of this kind, and a run would overwrite its "
            f"{', '.join(taken)}. Choose another output folder."
        )


class RunWriter:
    """Holds the folder's lock until `close`. `changed` is called after each commit."""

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
        self._frozen: dict[str, Any] = {}
        self._exported: CheckpointRef | None = None

    def begin(self, manifest: Manifest, initial: Export) -> StoredRun:
        """Start a run, or take up the one in the folder at its newest state that is whole."""
        with writing(self.folder, InputError):
            if not is_run(self.folder):
                self._write(layout.MANIFEST, manifest)
            run = newest_intact(StoredRun.read(self.folder))
            files.inside(self.folder, layout.CHECKPOINTS).mkdir(exist_ok=True)
            checksum = run.manifest.initial
            if checksum is None:
                checksum = files.write_tensors(self._checkpoint(layout.INITIAL), initial)
            run = replace(run, manifest=replace(manifest, initial=checksum))
            self._write(layout.MANIFEST, run.manifest)
            self._write(layout.STATUS, Progress(seconds=run.progress.seconds))
            self._write(layout.ENVIRONMENT, environment.describe(manifest.info))
            files.write_text(self.folder / layout.STUDY, yaml.dump(manifest.study))
            if run.open_round is None:
                (self.folder / layout.OPEN_ROUND).unlink(missing_ok=True)
            self._truncate_rounds(len(run.commits))
            self._commits, self._open = list(run.commits[-2:]), run.open_round
            self._frozen = run.frozen()
            if best := run.marks.get("best"):
                self._export_best(run.marks, {best: run.export("best")})
        return run

    def commit(
        self,
        round: Round,
        snapshots: Mapping[int, Snapshot],
        marks: Mapping[str, CheckpointRef],
        exports: Mapping[CheckpointRef, Export],
    ) -> None:
        """Commit a round with its survivors. `exports` are the marked weights not yet on disk."""

        def write() -> None:
            named = {layout.snapshot_name(id, round.end): each for id, each in snapshots.items()}
            record = Commit(round, dict(marks), self._store(named, marks, exports))
            with files.inside(self.folder, layout.ROUNDS).open("ab") as file:
                file.write(files.sealed_line(record))
                file.flush()
                os.fsync(file.fileno())
            self._commits, self._open = [*self._commits[-1:], record], None
            with suppress(PermissionError):  # it is out of date now, so readers ignore it anyway
                (self.folder / layout.OPEN_ROUND).unlink(missing_ok=True)
            self._tidy(marks, exports)

        self._submit(write)

    def checkpoint(
        self,
        so_far: OpenRound,
        snapshots: Mapping[int, Snapshot],
        exports: Mapping[CheckpointRef, Export],
    ) -> None:
        """Save a round that is still open, with its live branches."""

        def write() -> None:
            serial = self._open.serial + 1 if self._open else 0
            named = {layout.snapshot_name(id, s["step"], serial): s for id, s in snapshots.items()}
            checksums = self._store(named, so_far.marks, exports)
            record = replace(so_far, serial=serial, checksums=checksums)
            self._write(layout.OPEN_ROUND, record, indent=None)
            self._open = record
            self._tidy(so_far.marks, exports)

        self._submit(write)

    def end(self, progress: Progress, average: Mapping[str, Any] | None = None) -> None:
        def write() -> None:
            if average:
                files.write_tensors(self.folder / layout.AVERAGE, average)
            self._write(layout.STATUS, progress)
            self._changed()

        self._submit(write)
        self.flush()

    def flush(self) -> None:
        """Wait for the commit under way, and raise its error if it failed."""
        pending, self._pending = self._pending, None
        if pending:
            with writing(self.folder):
                pending.result()

    def close(self) -> None:
        self._thread.shutdown()
        self._lock.release()

    def _submit(self, write: Callable[[], None]) -> None:
        self.flush()
        self._pending = self._thread.submit(write)

    def _store(
        self,
        named: Mapping[str, Any],
        marks: Mapping[str, CheckpointRef],
        exports: Mapping[CheckpointRef, Export],
    ) -> dict[str, int]:
        payloads = {**named, **{layout.weights_name(mark): e for mark, e in exports.items()}}
        written = {n: files.write_tensors(self._checkpoint(n), p) for n, p in payloads.items()}
        known = self._referenced() | written
        return {name: known[name] for name in (*named, *map(layout.weights_name, marks.values()))}

    def _tidy(
        self, marks: Mapping[str, CheckpointRef], exports: Mapping[CheckpointRef, Export]
    ) -> None:
        self._export_best(marks, exports)
        needed = self._referenced()
        for path in (self.folder / layout.CHECKPOINTS).iterdir():
            if layout.DISPOSABLE.fullmatch(path.name) and path.name not in needed:
                with suppress(PermissionError):  # a reader on Windows has it open: next time
                    path.unlink()
        self._changed()

    def _export_best(
        self, marks: Mapping[str, CheckpointRef], exports: Mapping[CheckpointRef, Export]
    ) -> None:
        if (best := marks.get("best")) and best != self._exported:
            weights = exports.get(best) or files.read_tensors(
                self._checkpoint(layout.weights_name(best))
            )
            files.write_tensors(self.folder / layout.BEST, self._frozen | weights["model"])
            self._exported = best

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
