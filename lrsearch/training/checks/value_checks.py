"""Trying a searched value in advance: whether training reads it, and whether it can pass 1."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, ClassVar, NoReturn, Self

import torch
from torch import Tensor
from torch.nn.modules.batchnorm import _NormBase

from lrsearch.core.records import Branch, Values
from lrsearch.core.seeds import derive_seed
from lrsearch.training.branches.scratch import scratch_replica, simplified
from lrsearch.training.checks.rehearsal import undoing_trials
from lrsearch.training.data import BatchSource
from lrsearch.training.job import Job
from lrsearch.training.nested import cloned, copied, is_equal, tensors_in, to_host
from lrsearch.training.randomness import seed_globals
from lrsearch.training.replica import Replica
from lrsearch.training.state.attributes import named_modules, named_parameters

_BATCHES = 4


class _Unusable:
    """A value with which nothing can be done without an error."""

    __slots__ = ()

    def __bool__(self, *_: Any) -> NoReturn:
        raise TypeError("the value was used")

    __eq__ = __hash__ = __bool__


@dataclass(frozen=True)
class ValueTrials:
    """Trains throwaway replicas of a `simplified` job on a few batches, and validates on one."""

    job: Job
    training: Sequence[Any]
    validation: Any

    STEPS: ClassVar[int] = 32
    """Enough for an optimizer's later phase, or for code that runs in one step out of a few."""

    @classmethod
    @contextmanager
    def on_the_runner(cls, job: Job, source: BatchSource) -> Iterator[Self]:
        with undoing_trials(job.task):
            yield cls(simplified(job), source.opening(_BATCHES), source.first_validation())

    def fails_above_one(self, name: str) -> bool:
        """Whether a step works with a value of 0.5 but not with 1.5, as for a probability."""
        return not self._works({name: 1.5}) and self._works({name: 0.5})

    def is_ignored(self, name: str, values: Sequence[Any], others: Values) -> bool:
        """Whether training surely does the same for these two values, beside the `others`.

        A threshold that is read, but not reached yet, gives equal results too. So training must
        also get by with a value that cannot be used at all. Any doubt answers False: an error,
        noise, or state of the task's own, such as a counter that could switch the value on later.
        """
        try:
            self._replica(others | {name: _Unusable()})
            values = [_Unusable(), *values]
        except Exception:  # it is checked as it is set
            pass
        for steps in (2, self.STEPS):
            first = None
            for value in values:
                try:
                    results, has_state = self._train(others | {name: value}, steps)
                except Exception:
                    return False
                if has_state or not is_equal(results, first := first or results):
                    return False
        return True

    def _works(self, values: Values) -> bool:
        try:
            return all(each.isfinite().all() for each in self._train(values, 1)[0][0])
        except Exception:
            return False

    def _replica(self, values: Values) -> Replica:
        replica = scratch_replica(self.job)
        replica.start(Branch(0, None, replica.branch.values | values))
        return replica

    def _train(self, values: Values, steps: int) -> tuple[list[list[Tensor]], bool]:
        """The losses and the weights, and whether the task's own state changed after step one."""
        replica, seed, device = self._replica(values), self.job.study.seed, self.job.runtime.device
        for step in range(steps):
            seed_globals(derive_seed(seed, "values", step), device)
            replica.train_step(cloned(self.training[step % len(self.training)]), None)
            if step == 0:
                before = copied(_own_state(replica))
        has_state = not is_equal(before, _own_state(replica))
        weights = [p for p in named_parameters(replica.state).values() if p.requires_grad]
        with torch.no_grad(), replica.eval_weights("raw"):
            output = replica.eval_forward(cloned(self.validation))
        losses = [torch.tensor(replica.meter.mean("loss") or 0.0), *tensors_in(output.get("loss"))]
        return to_host([losses, [*tensors_in(output), *weights]]), has_state


def _own_state(replica: Replica) -> list[Any]:
    """All attributes, and all buffers but BatchNorm's statistics."""
    state, modules = replica.extra.capture(), named_modules(replica.state)
    buffers = [
        b for name, b in state["buffers"].items() if not isinstance(modules[name], _NormBase)
    ]
    return [state["attributes"], buffers]
