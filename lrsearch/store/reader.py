"""Reading a run folder, which may be untrusted, damaged or still being written."""

import json
import logging
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Annotated, Any, Self, TypeVar

from pydantic import BeforeValidator

from lrsearch.config.secrets import hidden, scrub
from lrsearch.core.caller import start_anew
from lrsearch.core.envelope import Clock
from lrsearch.core.errors import InputError, did_you_mean
from lrsearch.core.lineage import schedule_of
from lrsearch.core.protocols import Export, Snapshot
from lrsearch.core.records import OPTIMIZER, CheckpointRef, Round, RunInfo, Scores, Values
from lrsearch.core.schedule import Schedule
from lrsearch.store import files, layout, migrate
from lrsearch.store.files import DamagedError
from lrsearch.store.layout import Commit, Manifest, OpenRound, Progress
from lrsearch.store.lock import is_locked

log = logging.getLogger(__name__)
T = TypeVar("T")

_ANY_MANIFEST: Any = Annotated[Manifest, BeforeValidator(migrate.manifest)]
_ANY_COMMIT: Any = Annotated[Commit, BeforeValidator(migrate.commit)]
_ANY_OPEN_ROUND: Any = Annotated[OpenRound, BeforeValidator(migrate.open_round)]


def is_run(folder: Path) -> bool:
    return (folder / layout.MANIFEST).is_file()


def fold_count(folder: Path) -> int:
    """The number of folds, if this folder holds a run for each; otherwise 0."""
    if not (folder / layout.FOLDS).is_file():
        return 0
    count = _read_versioned(folder, layout.FOLDS).get("folds")
    if not isinstance(count, int) or not 0 < count <= 1000:
        raise DamagedError(f"{folder / layout.FOLDS} is damaged.")
    return count


def verify_weights(path: Path) -> None:
    """Check a weights file from anywhere, as far as it or its run folder has checksums."""
    status = _record(path.parent, layout.STATUS, Progress) if is_run(path.parent) else None
    if status and path.name in status.checksums:
        files.verify(path, status.checksums[path.name])
        return
    with path.open("rb") as file:
        is_archive = file.read(4) == b"PK\x03\x04"  # safetensors and torch's oldest format are not
    if is_archive:
        files.verify_archive(path)


def _read_versioned(folder: Path, name: str) -> dict[str, Any]:
    try:
        data = json.loads(files.inside(folder, name).read_bytes())
        is_newer = data["format"] > layout.FORMAT
    except InputError:
        raise
    except (OSError, ValueError, KeyError, TypeError, RecursionError):
        raise DamagedError(f"{folder / name} is damaged, or was not written by lrsearch.") from None
    if is_newer:
        raise InputError(
            f"{folder} is in run folder format {data['format']}, and this lrsearch reads up to "
            f"format {layout.FORMAT}. Upgrade lrsearch to open it."
        )
    return data


@dataclass(frozen=True)
class StoredRun:
    """A run folder as it was at one moment. Reading it runs no code that it names."""

    folder: Path
    manifest: Manifest
    commits: tuple[Commit, ...]
    open_round: OpenRound | None
    progress: Progress

    @classmethod
    def read(cls, folder: Path) -> Self:
        if not is_run(folder):
            problem = f"has no {layout.MANIFEST}" if folder.exists() else "does not exist"
            raise InputError(f"{folder} is not a run folder: it {problem}.")
        _read_versioned(folder, layout.MANIFEST)
        if (manifest := _record(folder, layout.MANIFEST, _ANY_MANIFEST)) is None:
            raise DamagedError(f"{folder / layout.MANIFEST} is damaged.")
        is_live = is_locked(folder)  # first: a writer saves its last status and then unlocks
        progress = _record(folder, layout.STATUS, Progress) or Progress()
        hidden(manifest.study)  # so that `scrub` knows any secret that the folder holds
        progress = replace(progress, reason=scrub(progress.reason))
        if progress.status == "running" and not is_live:
            progress = replace(progress, status="interrupted", reason="its process was killed")
        open_round = _record(folder, layout.OPEN_ROUND, _ANY_OPEN_ROUND)
        commits, is_torn = _commits(folder)
        commits = up_to_a_checkpoint(commits)
        if is_torn and not is_live:
            log.warning("Ignoring the torn (incomplete) last line of %s.", folder / layout.ROUNDS)
        if progress.status == "finished" and len(commits) < progress.rounds:
            reason = "its last record was lost"
            progress = replace(progress, status="interrupted", reason=reason, results={})
        if open_round and open_round.round.index != len(commits) + 1:
            open_round = None
        return cls(folder, manifest, commits, open_round, progress)

    @property
    def info(self) -> RunInfo:
        return self.manifest.info

    @cached_property
    def study(self) -> dict[str, Any]:
        """The resolved study, without secrets even if the folder holds some."""
        return dict(hidden(self.manifest.study))

    @property
    def clock(self) -> Clock:
        """The run's length. Without `epochs`, that is as long as its budget turned out to allow."""
        trained = [round for round in self.rounds if round.phase == "train"]
        if not (self.info.is_open_ended and trained):
            return self.info.clock
        ramps = (outcome.branch.ramp for outcome in trained[-1].outcomes)
        end = max(trained[-1].end, *(ramp.end for ramp in ramps if ramp), 1)
        return replace(self.info.clock, epochs=self.info.clock.epoch_of(end))

    def schedule(self, mark: CheckpointRef | None = None) -> Schedule:
        """How the weights at `mark`, or else the last winner's, were trained, in their steps."""
        schedule = schedule_of(self.clock, self.rounds, mark)
        values = schedule.segments[0].values if schedule.segments else self.info.start
        steps = self.info.steps_per_epoch_of(values)
        return schedule.stretched(replace(self.clock, steps_per_epoch=steps))

    @cached_property
    def rounds(self) -> tuple[Round, ...]:
        """The finished rounds, followed by the one in progress (which has no survivors yet)."""
        return tuple(record.round for record in self._records)

    @property
    def resumable(self) -> tuple[Commit, ...]:
        """The commits that were written with checkpoints. The last commit is always one."""
        return tuple(commit for commit in self.commits if commit.is_resumable)

    @property
    def time_split(self) -> dict[str, float]:
        """Seconds by activity."""
        records = (self.progress, *self._records[-1:])
        return max((record.time_split for record in records), key=lambda s: sum(s.values()))

    @property
    def marks(self) -> dict[str, CheckpointRef]:
        """The weights that are kept, by label: "best", "epoch-5", "best-valid_f1" and so on."""
        return self._records[-1].marks if self._records else {}

    @property
    def environment(self) -> dict[str, Any]:
        return _record(self.folder, layout.ENVIRONMENT, dict[str, Any]) or {}

    @property
    def _records(self) -> tuple[Commit | OpenRound, ...]:
        return (*self.commits, self.open_round) if self.open_round else self.commits

    def checkpoint(self, name: str) -> Any:
        """Load a checkpoint file, after verifying its checksum."""
        known = (r.checksums[name] for r in reversed(self._records) if name in r.checksums)
        path = files.inside(self.folder, layout.CHECKPOINTS, name)
        files.verify(path, self.manifest.initial if name == layout.INITIAL else next(known, None))
        return migrate.checkpoint(files.read_tensors(path))

    def latest(self) -> Snapshot:
        """The last winner's snapshot."""
        if not (trained := [c.round for c in self.commits if c.round.phase == "train"]):
            raise InputError(f"{self.folder} has no finished round of training yet.")
        return self.checkpoint(layout.snapshot_name(trained[-1].survivors[0], trained[-1].end))

    def kept(self, ref: CheckpointRef) -> Export:
        """The file of some kept weights, with the parts that it leaves to the snapshot beside it.

        Weights that are no longer the best may have lost that snapshot, and so their optimizer.
        """
        found, name = self.checkpoint(layout.weights_name(ref)), layout.snapshot_beside(ref)
        parts = found.pop("in_snapshot", ())
        if "model" in parts or (parts and name in self._records[-1].checksums):
            snapshot = self.checkpoint(name)
            found |= {part: snapshot[part] for part in parts}
        return found

    def export(self, label: str) -> Export:
        """The full weights with this label, and the optimizer's state if it was kept with them."""
        if label == "average" and "average" in self.progress.results:
            return {"model": files.read_tensors(self._verified(layout.AVERAGE))}
        if label == "initial":
            return self.checkpoint(layout.INITIAL)
        if label == "latest":
            found = self.latest()
        elif label in self.marks:
            found = self._kept_or_rescued(self.marks[label])
        elif label == "best":
            raise InputError(f"{self.folder} has no validated weights yet.")
        else:
            known = [name for name in (*self.marks, "latest", "initial") if "@" not in name]
            raise InputError(f"The run kept no weights named {label!r}{did_you_mean(label, known)}")
        others: Export = {key: found[key] for key in ("groups", "loss", "state") if key in found}
        model = self.frozen() | found["model"]
        return {"model": model, "optimizer": found.get("optimizer"), **others}

    def damaged_weights(self) -> dict[str, DamagedError]:
        """What is wrong with best.pt and average.pt, by name. This reads both files."""
        expected = {
            layout.BEST: self._is_best_exported or (self.folder / layout.BEST).exists(),
            layout.AVERAGE: "average" in self.progress.results,
        }
        damaged = {}
        for name in filter(expected.get, expected):
            try:
                self._verified(name)
            except DamagedError as error:
                damaged[name] = error
        return damaged

    def is_in_best_pt(self, checkpoint: str) -> bool:
        """Whether best.pt is intact and holds the weights of this checkpoint."""
        if not self._is_best_exported:
            return False
        names = layout.weights_name(self.marks["best"]), layout.snapshot_beside(self.marks["best"])
        return checkpoint in names and layout.BEST not in self.damaged_weights()

    def values_of(self, label: str) -> Values:
        """The hyperparameters that the weights with this label were trained with."""
        if ref := self.marks.get("top-1" if label == "average" else label):
            return self.rounds[ref.round - 1].outcome(ref.branch).branch.values
        has_winner = self.commits and label == "latest"
        return self.commits[-1].round.winner.branch.values if has_winner else self.info.start

    def scores_of(self, ref: CheckpointRef) -> Scores:
        """The history's columns for some kept weights, on all the validation data."""
        results = (r for round in self.rounds[ref.round - 1 : ref.round] for r in round.readings)
        own = (r for r in results if (r.branch, r.step) == (ref.branch, ref.step) and not r.partial)
        return next((result.columns(ref.kind) for result in own), {})

    @property
    def chooses_optimizer(self) -> bool:
        """Whether the optimizer was `auto`. A task of the user's own varies it only so."""
        is_auto = (self.study.get("optimizer") or {}).get("name") == "auto"
        return OPTIMIZER in self.info.start and (is_auto or self.study.get("task") is not None)

    def differs_from_the_first(self, values: Values) -> bool:
        """Whether these values are of another task than the first variant's, `auto` apart."""
        alike = {OPTIMIZER: None} if self.chooses_optimizer else {}
        return self.info.variant_of(values | alike) != self.info.variant_of(self.info.start | alike)

    def frozen(self) -> dict[str, Any]:
        initial = self.checkpoint(layout.INITIAL)["model"] if self.manifest.frozen else {}
        return {name: initial[name] for name in self.manifest.frozen}

    @property
    def _is_best_exported(self) -> bool:
        """Whether best.pt must hold the weights that the records call the best."""
        if self.info.script:  # a tuned script keeps its own weights
            return False
        # It may be ahead of the records if one was lost, or behind them if a kill came between a
        # commit and the update of best.pt.
        if not (best := self.marks.get("best")) or self.progress.rounds > len(self.commits):
            return False
        written = self.resumable if self.open_round else self.resumable[:-1]
        is_old = bool(written) and written[-1].marks.get("best") == best
        # With frozen weights, it may also be waiting for the run to stop.
        return (is_old and not self.manifest.frozen) or self.progress.status == "finished"

    def _verified(self, name: str) -> Path:
        path = files.inside(self.folder, name)
        if name in self.progress.checksums:
            files.verify(path, self.progress.checksums[name])
        else:
            files.verify_archive(path)
        return path

    def _kept_or_rescued(self, ref: CheckpointRef) -> Export:
        try:
            return self.kept(ref)
        except DamagedError as error:
            if self.is_in_best_pt(layout.weights_name(ref)):
                log.warning("%s Using best.pt, which lacks the optimizer's state.", error)
                return {"model": files.read_tensors(self.folder / layout.BEST)}
            problems = " ".join(map(str, [error, *self.damaged_weights().values()]))
            advice = "Restore the folder from a copy, or train its schedule again with replay."
            raise DamagedError(f"{problems} {advice}") from None


def up_to_a_checkpoint(commits: tuple[Commit, ...]) -> tuple[Commit, ...]:
    """Rounds that were written together count only if the last of them, with the weights, does."""
    count = max((n for n, commit in enumerate(commits, 1) if commit.is_resumable), default=0)
    return commits[:count]


def _record(folder: Path, name: str, kind: type[T]) -> T | None:
    path = files.inside(folder, name)
    try:
        return files.from_json(kind, path.read_bytes())
    except FileNotFoundError:
        return None
    except (OSError, ValueError):
        log.warning("%s is damaged and is ignored.", path)
        return None


def _commits(folder: Path) -> tuple[tuple[Commit, ...], bool]:
    """The intact records, and whether a partly written one follows them."""
    path = files.inside(folder, layout.ROUNDS)
    lines = path.read_bytes().splitlines(keepends=True) if path.exists() else []
    commits = []
    for number, line in enumerate(lines, start=1):
        try:
            commits.append(files.from_sealed_line(_ANY_COMMIT, line))
        except ValueError:
            if number == len(lines):
                return tuple(commits), True
            raise DamagedError(
                f"{path}:{number} is damaged. The rounds before it are intact; restore the file "
                f"from a copy, or {start_anew()}."
            ) from None
        if commits[-1].round.index != number:
            raise DamagedError(
                f"{path}:{number} holds round {commits[-1].round.index}: lines are missing or out "
                f"of order. Restore the file from a copy, or {start_anew()}."
            )
    return tuple(commits), False
