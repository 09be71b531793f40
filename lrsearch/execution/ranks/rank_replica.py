"""A replica that takes each step together with its counterparts on the other ranks."""

import inspect
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from lrsearch.core.errors import InputError
from lrsearch.core.protocols import Snapshot
from lrsearch.core.records import Kind
from lrsearch.core.seeds import derive_seed
from lrsearch.execution.ranks.group import ProcessGroup
from lrsearch.execution.ranks.norms import synchronize_norms
from lrsearch.execution.ranks.rank_meter import RankMeter
from lrsearch.execution.ranks.shares import Share
from lrsearch.task import Task
from lrsearch.training.job import Job
from lrsearch.training.optimizers import HyperparameterSetter
from lrsearch.training.randomness import seed_globals
from lrsearch.training.replica import Replica
from lrsearch.training.state import is_stock

_BUFFER_SWITCH = next(
    name
    for name in ("forward_sync_buffers", "broadcast_buffers")  # torch has renamed it
    if name in inspect.signature(DistributedDataParallel).parameters
)


class _ModelAndLoss(nn.Module):
    """DDP wraps the whole step, so the user's code sees the bare model, may call any of its
    methods, and may have parameters in its loss."""

    def __init__(self, task: Task) -> None:
        super().__init__()
        self.model, self.loss = task.model, task.loss

    def forward(self, compute: Callable[[], Tensor]) -> Tensor:
        return compute()


class RankReplica(Replica):
    """The optimizer sees the loss and weight of the whole batch, and the meter those of a share."""

    meter: RankMeter

    def __init__(
        self, task: Task, job: Job, setter: HyperparameterSetter, group: ProcessGroup
    ) -> None:
        device = job.runtime.device
        if job.study.sync_batchnorm:
            synchronize_norms(task.model, group)
        super().__init__(task, job, setter)
        self.meter = RankMeter(job.train_metrics, task.postprocess, job, True, group)
        self.valid_meter = RankMeter(job.valid_metrics, task.postprocess, job, False, group)
        self._group, self._step = group, _ModelAndLoss(task)
        self._wrapped: tuple[list[bool], DistributedDataParallel] | None = None
        self._is_whole = False
        self._has_weight = torch.ones((), dtype=torch.bool, device=device)
        self._guarded: set[Tensor] = set()
        self._reductions = 0
        # Whether the user's code runs after the forward pass, where it may raise on one rank only.
        self._has_late_code = (
            bool(task.callbacks or (job.train_metrics and task.postprocess))
            or not is_stock(task.optimizer)
            or not all(hasattr(metric, "lrsearch_layout") for metric in job.train_metrics.values())
        )

    def train_step(self, batch: Share, window: tuple[int, int] | None) -> None:
        self._is_whole, self.meter.own = batch.is_whole, None
        try:
            with self._group.together(checks_at_end=self._has_late_code):
                super().train_step(batch.batch, window)
        except Exception as error:
            self._wrapped = None  # it may be waiting for a backward pass that will never come
            if "Expected to have finished reduction" not in str(error):
                raise
            raise InputError(
                "Some parameters get no gradient in a step: set find_unused_parameters to true."
            ) from error

    def train_forward(self, batch: Any) -> dict[str, Any]:
        own: dict[str, Any] = {}

        def compute() -> Tensor:
            self._seed(None if self._is_whole else self._group.rank)  # dropout differs by share
            with self._job.runtime.autocast():
                own.update(self.forward.train(self.net, batch))
            self._seed(None)  # but callbacks must draw the same numbers on every rank
            return own["loss"]

        parallel, reduces = self._parallel(), self._reduces()
        # DDP's forward pass has a collective once, after the first reduction, to sort buckets.
        if self._reductions < 2 or self._job.study.sync_batchnorm:
            self._group.check()
        with nullcontext() if reduces else parallel.no_sync():
            loss = parallel(compute)
        self._reductions += reduces
        counts = self._group.leads or not self._is_whole
        if self.meter.own is None:  # LBFGS runs several forward passes a step; the first counts
            self.meter.own = own if counts else {}
        return own | self._whole_batch_output(loss, own["weight"], counts)

    def _reduces(self) -> bool:
        """Whether this batch's backward pass sends gradients. While they accumulate, none need."""
        job = self._job
        if job.needs.closure or job.study.find_unused_parameters:
            return True
        ends_epoch = (self.state.step + 1) % job.clock.steps_per_epoch == 0
        return ends_epoch or self.updater.held + 1 >= self.accumulate

    def snapshot(self) -> Snapshot:
        """Only the leader's is kept, so it must hold the gradients that all have accumulated."""
        for parameter in self._parameters.values() if self.updater.held else ():
            if (gradient := parameter.grad) is not None:
                share = gradient / self._group.size
                gradient.copy_(
                    self._group.all_reduce(share if share.is_sparse else share.contiguous())
                )
        return super().snapshot()

    def _whole_batch_output(self, loss: Tensor, weight: Any, counts: bool) -> dict[str, Tensor]:
        """The whole batch's weight and loss, scaled so that DDP's mean gives its gradient."""
        if isinstance(weight, Tensor) or not weight:
            self._guard_gradients()
        weight = torch.zeros((), device=loss.device).add_(weight * counts)
        self._has_weight.copy_(weight > 0)
        part = loss.float().reshape(()) * (counts if self.forward.sums else weight)
        part = torch.where(weight > 0, part, 0)
        total, whole = self._group.all_reduce(torch.stack([part.detach(), weight]))
        divisor = 1 if self.forward.sums else torch.where(whole > 0, whole, 1)
        return {
            "loss": (total + (part - part.detach()) * self._group.size) / divisor,
            "weight": whole,
        }

    def _guard_gradients(self) -> None:
        """Zero the NaN gradients of a share with no weight, such as one that is all padding."""
        has_weight = self._has_weight
        for parameter in self._parameters.values():
            if parameter.requires_grad and parameter not in self._guarded:
                self._guarded.add(parameter)
                parameter.register_hook(lambda g: g if g.is_sparse else g.where(has_weight, 0))
                self._structure.accept_hooks()

    def _parallel(self) -> DistributedDataParallel:
        """DDP fixes the parameters that learn when it is made, but a callback may unfreeze more."""
        flags = [parameter.requires_grad for parameter in self._parameters.values()]
        if self._wrapped is None or self._wrapped[0] != flags:
            self._wrapped, self._reductions = None, 0
            self._group.check()
            options: dict[str, Any] = {
                "process_group": self._group.for_device(self._job.runtime.device),
                "find_unused_parameters": self._job.study.find_unused_parameters,
                "init_sync": False,  # the snapshot has made the ranks equal
                _BUFFER_SWITCH: False,  # they matter only to validation: see `eval_weights`
            }
            self._wrapped = flags, DistributedDataParallel(self._step, **options)
        return self._wrapped[1]

    def _seed(self, rank: int | None) -> None:
        seed = derive_seed(self._job.study.seed, "share", self.state.step, rank)
        seed_globals(seed, self._job.runtime.device)

    def check_loss(self) -> None:
        super().check_loss()
        self.diverged = any(self._group.gather(self.diverged))

    @contextmanager
    def eval_weights(self, kind: Kind) -> Iterator[None]:
        """Each rank has gathered its own BatchNorm statistics. All validate with the leader's."""
        with super().eval_weights(kind):
            model = self.state.model
            kept = model.state_dict(keep_vars=True).keys()
            self._group.copy_from_leader([b for name, b in model.named_buffers() if name in kept])
            yield
