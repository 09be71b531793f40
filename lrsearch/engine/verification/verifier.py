"""The loop of `verify`: both rivals on one seed after another, and a verdict after each."""

import shutil
import time
import zlib
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from pathlib import Path

from rich.console import Console

from lrsearch.analysis import summarize
from lrsearch.config.source import StudySource
from lrsearch.core.errors import InputError
from lrsearch.core.records import Objective
from lrsearch.core.words import brief, counted, duration, printable
from lrsearch.engine.stopping import Stopper
from lrsearch.engine.verification.baselines import Baseline
from lrsearch.engine.verification.descriptions import describe_recipe, describe_seeds
from lrsearch.engine.verification.rivals import CONSTANT, Rival, found_and_original
from lrsearch.engine.verification.seed_runs import Scored, train
from lrsearch.engine.verification.significance import judged, sample_noise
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
from lrsearch.task import PreparedTask, Task
from lrsearch.tracking import Display

_NO_SCHEDULER = (
    "Your optimizer had a scheduler, but lrsearch cannot tell how your loop steps it, so there "
    "will be no verdict. For one, name the scheduler and its interval in the baseline."
)


@dataclass(frozen=True)
class Verifier:
    """Verifies a folder's run, or its folds in turn. `sources` are their studies, to run again."""

    folder: Path
    runs: Sequence[StoredRun]
    sources: Sequence[StudySource]
    baseline: Baseline
    console: Console

    def run(self, seeds: int) -> Verification:
        """Add pairs until there are `seeds`."""
        max_time = self.sources[0].validate().max_time
        stopper = Stopper(None if max_time is None else time.monotonic() + max_time)
        rivals_of = lru_cache(1)(
            lambda n: found_and_original(self.runs[n], self.sources[n], self.baseline)
        )
        _, original = rivals_of(0)  # what can be refused is refused before anything is written
        first = self._first_record(original)
        if original.task.test_loader is None and "test" in self.runs[0].progress.results:
            raise InputError("The run was scored on test data, which this task lacks.")
        if len((record := self._so_far(first)).pairs) >= seeds:
            return record
        self._say(_cost(self.runs, len(record.pairs), seeds))
        self._say(f"To compare with: {record.recipe}.")
        if record.lacks_scheduler:
            self._say(_NO_SCHEDULER)
        work = files.inside(self.folder, layout.VERIFICATION)
        # All that verify ever deletes is in a folder whose name marks it as lrsearch's.
        drafts = files.inside(work, f"seeds{layout.TEMPORARY}")
        own = drafts / f"{zlib.crc32(first.run.encode(), first.checksum):08x}"
        with writing(work, InputError):
            work.mkdir(exist_ok=True)
        held = lock(work)
        try:
            record = self._so_far(first)
            for number in range(len(record.pairs), seeds):
                fold = number % len(self.runs)
                record = self._add_pair(record, fold, rivals_of(fold), own, stopper)
                write_verification(self.folder, record)
                shutil.rmtree(drafts, ignore_errors=True)
        finally:
            held.release()
        return record

    def _so_far(self, first: Verification) -> Verification:
        stored = read_verification(self.folder, self.runs)
        is_same = stored and (stored.checksum, stored.column) == (first.checksum, first.column)
        return stored if stored and is_same else first

    def _first_record(self, original: Rival) -> Verification:
        stored = self.runs[0]
        objective = _compared(stored, original.task)
        rival = "the baseline" if self.baseline.model_fields_set else "the original recipe"
        return Verification(
            identity(self.runs),
            objective.monitor,
            objective.direction,
            describe_recipe(original, stored),
            seeds_change="",
            rival=f"{rival} {CONSTANT}" if original.rates == CONSTANT else rival,
            lacks_scheduler=original.lacks_scheduler,
            checksum=original.checksum(),
        )

    def _add_pair(
        self, record: Verification, fold: int, rivals: Sequence[Rival], work: Path, stopper: Stopper
    ) -> Verification:
        stored = self.runs[fold]
        seed = stored.study["seed"] + len(record.pairs) + 1
        tasks = [rival.task_for(seed) for rival in rivals]
        change = describe_seeds(rivals[0].task, tasks, has_folds=len(self.runs) > 1)

        def scored(name: str, rival: Rival, task: PreparedTask) -> Scored:
            observers = [] if self.console.quiet else [Display(self.console, lists_rounds=False)]
            folder = work / f"seed-{seed}-{name}"
            own = train(rival, task, seed, record.column, folder, observers, stopper)
            score = own.scores and f"{record.column} {brief(own.scores[record.column])}"
            self._say(f"seed {seed}, {name}: {score or 'diverged'}")
            return own

        # The original goes first, so that a wrong name in a baseline costs no training.
        original = scored("original", rivals[1], tasks[1])
        found = scored("found", rivals[0], tasks[0])
        noise, parts = sample_noise(found.parts, original.parts), len(found.parts)
        pair = SeedPair(seed, found.scores, original.scores, stored.info.fold, noise, parts)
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


def _cost(runs: Sequence[StoredRun], done: int, seeds: int) -> str:
    """What the missing seeds will take, judged by the pace of the search itself."""
    summaries = [summarize(runs[number % len(runs)]) for number in range(done, seeds)]
    lengths = [each["epochs_run"] + each["epochs"] for each in summaries]
    paces = (each["seconds"] / each["cost_epochs"] for each in summaries)
    seconds = sum(epochs * pace for epochs, pace in zip(lengths, paces, strict=True))
    reused = f", beside {counted(done, 'seed')} from before" if done else ""
    return (
        f"This will cost {2 * len(summaries)} runs, or {sum(lengths):.0f} epochs, in about "
        f"{duration(seconds)}: the found schedule and the original recipe on "
        f"{counted(len(summaries), 'new seed')}{reused}."
    )
