"""The loop of `verify`: both rivals on one seed after another, and a verdict after each."""

import shutil
import time
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import lru_cache
from pathlib import Path

from rich.console import Console

from lrsearch.analysis.paired import judged
from lrsearch.config.source import StudySource
from lrsearch.core.errors import InputError
from lrsearch.core.records import Objective, Scores
from lrsearch.core.words import brief, printable
from lrsearch.engine.stopping import Stopper
from lrsearch.engine.verification.descriptions import describe_recipe, describe_seeds
from lrsearch.engine.verification.rivals import Rival, found_and_original
from lrsearch.engine.verification.training import study_for, train
from lrsearch.store import files, layout
from lrsearch.store.lock import lock
from lrsearch.store.reader import StoredRun
from lrsearch.store.verification import (
    SeedPair,
    Verification,
    identity,
    read_verification,
    write_verification,
)
from lrsearch.store.writer import writing
from lrsearch.task import Task
from lrsearch.tracking.display import Display


@dataclass(frozen=True)
class Verifier:
    """Verifies a folder's run, or its folds in turn. `sources` are their studies, to run again."""

    folder: Path
    runs: Sequence[StoredRun]
    sources: Sequence[StudySource]
    console: Console

    def run(self, seeds: int) -> Verification:
        """Add pairs until there are `seeds` of them."""
        max_time = self.sources[0].validate().max_time
        stopper = Stopper(None if max_time is None else time.monotonic() + max_time)
        rivals_of = lru_cache(1)(lambda n: found_and_original(self.runs[n], self.sources[n]))
        _, original = rivals_of(0)  # what can be refused is refused before anything is written
        work = files.inside(self.folder, layout.VERIFICATION)
        with writing(work, InputError):
            work.mkdir(exist_ok=True)
        with ExitStack() as stack:
            stack.callback(lock(work).release)
            record = read_verification(self.folder, self.runs) or self._first_record(original)
            self._say(f"The original recipe: {record.recipe}.")
            for number in range(len(record.pairs), seeds):
                fold = number % len(self.runs)
                record = self._add_pair(record, fold, rivals_of(fold), work, stopper)
                write_verification(self.folder, record)
                for finished in work.glob("seed-*"):
                    shutil.rmtree(finished, ignore_errors=True)
        return record

    def _first_record(self, original: Rival) -> Verification:
        stored = self.runs[0]
        objective = _compared(stored, original.task)
        recipe = describe_recipe(original, stored)
        return Verification(identity(self.runs), objective.monitor, objective.direction, recipe, "")

    def _add_pair(
        self, record: Verification, fold: int, rivals: Sequence[Rival], work: Path, stopper: Stopper
    ) -> Verification:
        stored, scores = self.runs[fold], list[Scores | None]()
        seed = stored.study["seed"] + len(record.pairs) + 1
        tasks = [rival.task_for(seed) for rival in rivals]
        if record.column.startswith("test_") and tasks[0].test_loader is None:
            raise InputError("The earlier seeds were scored on test data, which this task lacks.")
        change = describe_seeds(rivals[0].task, tasks, has_folds=len(self.runs) > 1)
        for name, rival, task in zip(("found", "original"), rivals, tasks, strict=True):
            source = study_for(rival, task, seed)
            observers = [] if self.console.quiet else [Display(self.console, lists_rounds=False)]
            own = train(rival, source, work / f"seed-{seed}-{name}", observers, stopper)
            if own and record.column not in own:
                raise InputError(f"The {name} recipe has no {record.column} to be compared by.")
            score = f"{record.column} {brief(own[record.column])}" if own else "diverged"
            self._say(f"seed {seed}, {name}: {score}")
            scores.append(own)
        pair = SeedPair(seed, scores[0], scores[1], stored.info.fold)
        return judged(replace(record, pairs=(*record.pairs, pair), seeds_change=change))

    def _say(self, text: str) -> None:
        self.console.print(printable(text), soft_wrap=True)


def _compared(stored: StoredRun, task: Task) -> Objective:
    """The monitor, on test data if there is some. A score on the training data proves nothing."""
    objective = stored.info.objective
    if not objective.monitor.startswith("valid_"):
        objective = Objective()
    if task.test_loader is None:
        return objective
    column = "test_" + objective.monitor.removeprefix("valid_")
    if column not in stored.progress.results.get("test", [column]):
        return Objective("test_loss")
    return replace(objective, monitor=column)
