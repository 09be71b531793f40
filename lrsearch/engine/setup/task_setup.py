"""The set-up of a task whose model is in this process, trained by the runner or by a framework."""

import logging
import time
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, closing, contextmanager
from dataclasses import dataclass, replace
from typing import Any

from lrsearch.config.resolved import plain
from lrsearch.config.secrets import scrub
from lrsearch.config.study import Study
from lrsearch.controller import Space, is_worth_screening
from lrsearch.core.envelope import Envelope
from lrsearch.core.errors import InputError
from lrsearch.core.protocols import Executor, Export
from lrsearch.core.records import Objective, RunInfo, Scores, Values
from lrsearch.engine import jobs
from lrsearch.engine.automatic import added_dimensions
from lrsearch.engine.setup.averaging import average_of_the_best
from lrsearch.engine.setup.base import Fingerprint, Setup, SetupRequest
from lrsearch.engine.setup.dimension_checks import own_values, refuse_ignored, with_limits
from lrsearch.engine.variants import Survey, find_root_keys, survey_variants, variants_of
from lrsearch.execution import choice
from lrsearch.execution.quarantine import quarantining, without_a_lost_stack
from lrsearch.store.pace import LARGE_BYTES, size_of
from lrsearch.store.reader import StoredRun
from lrsearch.store.writer import RunWriter
from lrsearch.training.checks import frozen_in_all, settings_fingerprint
from lrsearch.training.data import BatchSource
from lrsearch.training.job import Job
from lrsearch.training.metrics import is_stateful
from lrsearch.training.nested import to_host
from lrsearch.training.optimizers import optimizer_settings
from lrsearch.training.state import initial_state

log = logging.getLogger(__name__)

_STATE_SIZE = 4
"""A snapshot is about this many times its weights, with Adam's state and the mean weights."""


@dataclass(frozen=True, kw_only=True)
class TaskSetup(Setup):
    """`opened` holds the job of the whole run, with all the variants of the `survey`."""

    request: SetupRequest
    opened: jobs.OpenJob
    survey: Survey

    @property
    def job(self) -> Job:
        return self.opened.job

    @property
    def batch_source(self) -> BatchSource:
        return self.opened.batch_source

    def facts(self) -> dict[str, Any]:
        task, earlier = self.job.task, self.request.inherited.task
        data = self.opened.data_fingerprint | {"steps per epoch": self.survey.counted_steps}
        is_replay = earlier and self.request.schedule
        return {
            "choices": self.survey.choices,
            "notes": tuple(map(scrub, (*task.notes, *self.survey.notes))),
            "fingerprint": settings_fingerprint(task) | {"data": data} | self.survey.fingerprint,
            "class_to_index": plain(task.class_to_index),
            "about": plain(task.about),
            "pretrained": task.pretrained,
            "keys_set_by_task": tuple(task.settings),
            "borrowed_from": earlier.lender_to(self.starts[0]) if earlier and is_replay else {},
        }

    @contextmanager
    def executor(self, info: RunInfo, writer: RunWriter) -> Iterator[Executor]:
        job, source = without_a_lost_stack(self.job, writer.lost_branches), self.batch_source
        own = self.request.open_executor
        with closing(own(job, source, info) if own else choice.open_executor(job, source)) as inner:
            if choice.uses_workers(job.study):  # a pool replaces a worker whose device is lost
                yield inner
                return
            with quarantining(
                inner, job.runtime, writer.lost_branches, writer.note_lost
            ) as guarded:
                yield guarded

    def check_candidates(self, candidates: Sequence[Values]) -> None:
        for values in candidates:
            own_values(self.job, self.job.task, values, {})
        if not (self.request.inherited.task or self.request.schedule):
            refuse_ignored(self.opened, self.space, [self.starts[0], *candidates])

    def may_screen(self, objective: Objective) -> bool:
        """A callback may read each branch's scores, and a function may fail on part of a set."""
        job, batches = self.job, self.batch_source.valid_length
        has_functions = not all(map(is_stateful, job.valid_metrics.values()))
        if job.task.callbacks or (has_functions and objective.monitor != "valid_loss"):
            return False
        is_dear = is_worth_screening(job.study, job.clock.steps_per_epoch, batches)
        return is_dear and self.opened.can_score_a_part()

    def data_differences(self, stored: StoredRun, now: Fingerprint) -> list[str]:
        return jobs.data_differences(self.opened, stored, now)

    def load_start(self, given: Export | None, stored: StoredRun | None) -> Export:
        jobs.load_start(self.job, given, stored)
        return initial_state(self.job.task)

    def code_fingerprint(self) -> Fingerprint:
        return jobs.code_fingerprint(self.opened)

    def code_differences(self, stored: StoredRun, now: Fingerprint, is_final: bool) -> list[str]:
        return jobs.code_differences(self.opened, stored, now, is_final)

    def validate(self, stored: StoredRun, label: str) -> Scores:
        return self.opened.score(stored, label, "valid") if self.opened.can_validate else {}

    def final_scores(
        self, stored: StoredRun, executor: Executor
    ) -> tuple[dict[str, Scores], dict[str, Any] | None]:
        results, average = {}, None
        if self.study.average_best:
            export = average_of_the_best(stored, self.job)
            scores = executor.evaluate(stored.values_of("average"), export, "valid")
            results["average"] = {f"valid_{name}": value for name, value in scores.items()}
            average = export["model"]
        if self.job.task.test_loader is not None:
            try:
                scores = executor.evaluate(stored.values_of("best"), stored.export("best"), "test")
                results["test"] = {f"test_{name}": value for name, value in scores.items()}
            except InputError as error:  # the search itself is sound, so its result must stand
                log.warning("There is no test score. %s", error)
        return results, average

    def finish(self, stored: StoredRun) -> None:
        """Callbacks see the last winner in the caller's own process, wherever it was trained."""
        if self.job.task.callbacks:
            winner = stored.rounds[-1].winner.branch
            with closing(self.opened.runner()) as runner:
                runner.place([winner], stored.latest())
                runner.replica(winner.id).call_hooks("on_run_end")


@contextmanager
def open_task(request: SetupRequest) -> Iterator[TaskSetup]:
    """Build and try each variant of the task, and lay out the space and the length of its run."""
    source, schedule, inherited = request.source, request.schedule, request.inherited
    began = time.monotonic()
    maker = jobs.TaskMaker.of(request.study, source.base, request.fold, inherited.task)
    root_keys = find_root_keys(maker, schedule)
    variants = variants_of(request.study, Space(request.study.search, None, root_keys), schedule)
    width, envelope = _width(request.study, root_keys), _envelope(request)

    def open_variant(values: Values) -> AbstractContextManager[jobs.OpenJob]:
        return jobs.open_job(source, values, inherited, maker, envelope=envelope, width=width)

    with open_variant(variants[0]) as first:
        if inherited.data_of:
            jobs.check_same_data(inherited.data_of, source, first)
        study, task = first.job.study, first.job.task  # with the settings that the task brings
        added = added_dimensions(task, study, bool(schedule), len(variants) > 1)
        space = Space(with_limits(first), added, root_keys)
        roots = variants_of(study, space, schedule)  # `optimizer: auto` has added to them
        found = survey_variants(first, roots if space.has_variants else roots[:1], open_variant)

        starts, frozen = _starts(found.job, space, roots)
        clock, timing = found.job.clock, None
        if not study.epochs and study.search.budget_seconds:
            timing = inherited.task.timing if inherited.task else None
            timing = timing or jobs.time_steps(replace(first, job=found.job), roots, began)
            clock = jobs.clock_for(study, timing, clock.steps_per_epoch, envelope)

        job = replace(found.job, clock=clock, frozen=frozen)
        frozen_bytes = size_of([t for n, t in task.model.state_dict().items() if n in frozen])
        yield TaskSetup(
            study=study,
            clock=clock,
            space=space,
            starts=starts,
            columns=first.columns,
            optimizer_settings=plain(optimizer_settings(task.optimizer)),
            timing=timing,
            variants=found.variants,
            sample=to_host(first.first_batches["training"]),
            frozen=frozen,
            snapshot_bytes=_STATE_SIZE * (job.model_bytes - frozen_bytes),
            is_best_whole=first.stores_a_large_base or frozen_bytes < LARGE_BYTES,
            stopwatch=job.stopwatch,
            task=task,
            request=request,
            opened=replace(first, job=job),
            survey=found,
        )


def _starts(job: Job, space: Space, roots: Sequence[Values]) -> tuple[list[Values], frozenset[str]]:
    """The values that each variant starts from, and the weights that are frozen in them all."""
    starts, frozen = [], job.frozen
    for root in roots:
        task = job.task if root is roots[0] else job.for_variant(root).task
        starts.append(space.start(own_values(job, task, space.movable, root)) | root)
        if task is not job.task:
            frozen &= frozen_in_all(job, task)
    return starts, frozen


def _envelope(request: SetupRequest) -> Envelope | None:
    """The envelope of the schedule or of the run that goes on, if that replaces the study's."""
    if request.schedule:
        envelope = request.schedule.clock.envelope
        # A schedule may leave out its table of factors, which the study's envelope then fills.
        return None if envelope.shape == "table" and not envelope.table else envelope
    inherited, is_auto = request.inherited, request.study.search.envelope.name == "auto"
    is_settled = inherited.extension or (inherited.goes_on and is_auto)
    return inherited.task.clock.envelope if inherited.task and is_settled else None


def _width(study: Study, root_keys: Sequence[str]) -> int:
    """About how many branches a round has."""
    search = study.search
    if not search.forks or search.budget_runs == 1:
        return 1
    rates = max([len(search.gammas or range(3)), *map(len, search.planned_lrs)])
    movable = search.dimensions.keys() - set(root_keys)
    return (search.branches or rates + 2 * len(movable)) * search.beam
