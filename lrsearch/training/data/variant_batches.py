"""A variant's own batches, and its own count of steps.

The run counts in steps of the variant with the smallest batch. A branch of another variant is at
the run's step when it has seen as many samples.
"""

from collections.abc import Callable, Iterator
from contextlib import closing
from dataclasses import dataclass, replace

from lrsearch.core.records import Branch, TrainRequest, Values
from lrsearch.training.data.batch_source import BatchSource
from lrsearch.training.job import Job


@dataclass(frozen=True)
class StepScale:
    """Converts steps. An epoch has `own` batches of a variant, and `usual` steps of the run."""

    own: int
    usual: int

    @classmethod
    def of(cls, job: Job, values: Values) -> "StepScale":
        tried, usual = job.tried(values), job.clock.steps_per_epoch
        return cls(tried.steps_per_epoch if tried else usual, usual)

    def own_step(self, step: int) -> int:
        """This rounds as `Schedule.stretched` does, so that a replay takes the same steps."""
        return round(step * self.own / self.usual)

    def run_step(self, step: int, until: int) -> int:
        """Where a branch at its own `step` stands, on the way to the run's step `until`."""
        return until if step == self.own_step(until) else round(step * self.usual / self.own)

    def branch(self, branch: Branch) -> Branch:
        if not (ramp := branch.ramp):
            return branch
        own = replace(ramp, start=self.own_step(ramp.start), end=self.own_step(ramp.end))
        return replace(branch, ramp=own)

    def request(self, request: TrainRequest) -> TrainRequest:
        window = request.window
        window = window and (self.own_step(window[0]), self.own_step(window[1]))
        return replace(request, until=self.own_step(request.until), window=window)


@dataclass(frozen=True)
class Batches:
    """Where a variant's branches get their batches. Those with equal ones can share a wave."""

    training: BatchSource
    validation: BatchSource
    scale: StepScale


class VariantBatches:
    """Opens a source for each variant that cannot use the `common` one.

    Under torchrun, `divide` makes a rank's source from that of whole batches.
    """

    def __init__(
        self,
        job: Job,
        common: BatchSource,
        divide: Callable[[Job, BatchSource], BatchSource] = lambda job, whole: whole,
    ) -> None:
        self._job, self._common, self._divide = job, common, divide
        self._own: dict[str, BatchSource] = {}
        self._active = common

    def of(self, values: Values, job: Job) -> Batches:
        """`job` is the variant's own."""
        tried, scale = self._job.tried(values), StepScale.of(self._job, values)
        if not tried or (tried.shares_training and tried.shares_validation):
            return Batches(self._common, self._common, scale)
        if (key := repr(tried.values)) not in self._own:
            whole = BatchSource(job.task, job.study.seed, job.runtime.device, job.study.valid_steps)
            whole.train_length, whole.passes_are_even = tried.passes
            self._own[key] = self._divide(job, whole)
        return Batches(
            self._common if tried.shares_training else self._own[key],
            self._common if tried.shares_validation else self._own[key],
            scale,
        )

    def turn_to(self, batches: Batches) -> None:
        """Variants may share a sampler or a stream, so only one of them has a pass open."""
        if batches.training is not self._active:
            self._active.end_pass()
            self._active = batches.training

    def each(self) -> Iterator[tuple[Job, BatchSource]]:
        """The job and the training batches of each variant in turn, to measure it."""
        if not self._job.variants:
            yield self._job, self._common
        for tried in self._job.variants:
            job = self._job.for_variant(tried.values)
            with closing(self):
                yield job, self.of(tried.values, job).training

    def close(self, but: list[Values] | None = None) -> None:
        """Close the sources of all variants `but` these."""
        for key in self._own.keys() - set(map(repr, but or ())):
            source = self._own.pop(key)
            for each in {source, source.undivided}:
                each.close()
