"""The names in a run folder, and the records that its JSON files hold."""

import re
from dataclasses import dataclass, field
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

FORMAT = 1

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
BEST = "best.pt"
AVERAGE = "average.pt"
CHECKPOINTS = "checkpoints"
INITIAL = "initial.pt"

OWN_NAMES = (FOLDS, STUDY, ENVIRONMENT, STATUS, ROUNDS, OPEN_ROUND, LOG, JOURNAL, BEST, AVERAGE)
TEMPORARY = ".lrsearch-tmp"

# Checkpoint names are made of numbers alone, so no record can point outside the folder.
DISPOSABLE = re.compile(
    rf"(latest|live\d+|raw|mean|ema)-branch\d+-step\d+\.pt({re.escape(TEMPORARY)})?"
)


def snapshot_name(branch: int, step: int, serial: int | None = None) -> str:
    """A survivor's snapshot, or with a `serial`, that of a branch in an open round."""
    return f"{'latest' if serial is None else f'live{serial}'}-branch{branch}-step{step}.pt"


def weights_name(mark: CheckpointRef) -> str:
    return f"{mark.kind}-branch{mark.branch}-step{mark.step}.pt"


def fold_name(fold: int) -> str:
    return f"fold-{fold + 1}"


@dataclass(frozen=True)
class Manifest:
    """`initial` is the checksum of the initial state. `frozen` weights are stored only there."""

    format: int
    info: RunInfo
    study: dict[str, Any]
    initial: int | None = None
    frozen: tuple[str, ...] = ()


@dataclass(frozen=True)
class Commit:
    """One line of the rounds file: a round, and all checkpoints in force once it was over."""

    round: Round
    marks: dict[str, CheckpointRef]
    checksums: dict[str, int]


@dataclass(frozen=True)
class OpenRound:
    """A checkpoint inside a round: the legs so far, and the step of each live branch.

    The last leg has no readings if it was cut short.
    """

    round: Round
    legs: tuple[tuple[TrainRequest, tuple[EvalResult, ...] | None], ...]
    live: dict[int, int]
    marks: dict[str, CheckpointRef]
    serial: int = 0
    checksums: dict[str, int] = field(default_factory=dict)


@dataclass(frozen=True)
class Progress:
    """How a run stands. `results` are the evaluations made at its end, such as "test"."""

    status: Status = "running"
    reason: str = ""
    seconds: float = 0.0
    rounds: int = 0
    results: dict[str, Scores] = field(default_factory=dict)
