"""The job of a task that lrsearch's own runner trains."""

from contextlib import AbstractContextManager

from lrsearch.engine.jobs.tried_job import OpenJob
from lrsearch.training.branches import dry_run, simplified
from lrsearch.training.checks import (
    Footprint,
    ValueTrials,
    measure,
    runners_first_step,
    runners_steps,
)
from lrsearch.training.runner import Runner


class RunnerJob(OpenJob):
    takes_other_loaders = stores_a_large_base = True

    def runner(self) -> Runner:
        return Runner(self.job, self.batch_source)

    def try_steps(self, count: int) -> tuple[float, list[float]]:
        return runners_steps(self.job, self.batch_source, count)

    def first_step(self) -> dict[str, float]:
        return runners_first_step(self.job, self.batch_source)

    def value_trials(self) -> AbstractContextManager[ValueTrials]:
        return ValueTrials.on_the_runner(self.job, self.batch_source)

    def can_score_a_part(self) -> bool:
        return self.batch_source.subset(self.job.study.search.rung_data) is not None

    def check_a_step(self) -> None:
        if not self.job.task.callbacks:  # a step may need them, and a dry run does not call them
            dry_run(simplified(self.job), self.batch_source.opening(1)[0], steps=1)

    def footprint(self) -> Footprint:
        return measure(self.job, self.batch_source)
