"""The names in a run folder, and the records that its JSON files hold."""

import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from lrsearch.core.records import (
    CheckpointRef,
    EvalResult,
    Round,
    RunInfo,
    Scores,
    Status,
    TrainRequest,
)

FORMAT = 2

MANIFEST = "run.json"
FOLDS = "folds.json"
STUDY = "study.resolved.yaml"
ENVIRONMENT = "environment.json"
STATUS = "status.json"
ROUNDS = "rounds.jsonl"
OPEN_ROUND = "open-round.json"
LOG = "run.log"
JOURNAL = "optuna.journal"
TENSORBOARD = "tensorboard"
LOCK = "run.lock"
QUARANTINE = "failed-branches.txt"
BEST = "best.pt"
AVERAGE = "average.pt"
CHECKPOINTS = "checkpoints"
INITIAL = "initial.pt"
VERIFICATION = "verification"
VERIFICATION_RECORD = "result.json"

OWN_NAMES = (FOLDS, STUDY, ENVIRONMENT, STATUS, ROUNDS, OPEN_ROUND, LOG, JOURNAL, BEST, AVERAGE)
TEMPORARY = ".lrsearch-tmp"
DAMAGED = ".damaged"

# The checkpoints that lrsearch may delete once no record needs them. No other file matches.
DISPOSABLE = re.compile(
    rf"(latest|live\d+|raw|mean|ema)-branch\d+-step\d+\.pt({re.escape(TEMPORARY)})?"
)


def snapshot_name(branch: int, step: int, serial: int | None = None) -> str:
    """The file of a survivor's snapshot. With `serial`: of a branch in the middle of a round."""
    return f"{'latest' if serial is None else f'live{serial}'}-branch{branch}-step{step}.pt"


def snapshot_step(name: str) -> int:
    """The step in the name of a survivor's snapshot, or 0 for any other file."""
    match = re.fullmatch(r"latest-branch\d+-step(\d+)\.pt", name)
    return int(match[1]) if match else 0


def disposable_checkpoints(folder: Path) -> list[str]:
    paths = (folder / CHECKPOINTS).glob("*")
    return sorted(path.name for path in paths if DISPOSABLE.fullmatch(path.name))


def weights_name(ref: CheckpointRef) -> str:
    return f"{ref.kind}-branch{ref.branch}-step{ref.step}.pt"


def snapshot_beside(ref: CheckpointRef) -> str:
    """The snapshot of the same branch and step. The best weights' file may leave parts to it."""
    return snapshot_name(ref.branch, ref.step)


def fold_name(fold: int) -> str:
    return f"fold-{fold + 1}"


@dataclass(frozen=True)
class Manifest:
    """run.json. `initial` is initial.pt's checksum; other checkpoints omit `frozen` weights.

    So does best.pt, unless it `is_best_whole`.
    """

    format: int
    info: RunInfo
    study: dict[str, Any]
    initial: int | None = None
    frozen: tuple[str, ...] = ()
    is_best_whole: bool = True


@dataclass(frozen=True)
class Commit:
    """A line of rounds.jsonl: a round, the kept weights by label, and each file's checksum.

    A round that was written together with a later one has no checkpoints, so it is not resumable.
    `time_split` is the run's wall time so far, by activity.
    """

    round: Round
    marks: dict[str, CheckpointRef]
    checksums: dict[str, int]
    is_resumable: bool = True
    time_split: dict[str, float] = field(default_factory=dict)
    format: int = FORMAT


@dataclass(frozen=True)
class OpenRound:
    """open-round.json: a checkpoint in the middle of a round.

    `legs` are the training requests so far, each with its results (None if it was interrupted).
    `live` maps each branch that is still training to its step. A round that is not resumable is
    played again from its start.
    """

    round: Round
    legs: tuple[tuple[TrainRequest, tuple[EvalResult, ...] | None], ...]
    live: dict[int, int]
    marks: dict[str, CheckpointRef]
    serial: int = 0
    checksums: dict[str, int] = field(default_factory=dict)
    time_split: dict[str, float] = field(default_factory=dict)
    is_resumable: bool = True
    format: int = FORMAT


@dataclass(frozen=True)
class Progress:
    """status.json. `results` are the final evaluations, such as "test".

    `checksums` are those of best.pt and average.pt. They are recorded when the run stops, so a
    running or killed run has none.
    """

    status: Status = "running"
    reason: str = ""
    seconds: float = 0.0
    rounds: int = 0
    results: dict[str, Scores] = field(default_factory=dict)
    checksums: dict[str, int] = field(default_factory=dict)
    time_split: dict[str, float] = field(default_factory=dict)
