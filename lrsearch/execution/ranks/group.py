"""The ranks, and the ways in which they talk.

A rank that raises skips its next collective, and would leave the others waiting in theirs. So each
collective is preceded by a `check`, and a rank that has raised goes to that check with its error.
"""

import atexit
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from datetime import timedelta
from typing import Any, Self

import torch
import torch.distributed as dist
from torch import Tensor

from lrsearch.core.errors import RunError
from lrsearch.execution.packing import Failure, pack, unpack

_PATIENCE = timedelta(days=30)
"""For a rank that waits while another prepares or tests. A peer's death ends the wait at once."""


class ProcessGroup:
    """Rank 0 leads. `timeout` bounds the waits in training, in seconds; 0 sets no limit."""

    def __init__(self, timeout: float) -> None:
        if torch.cuda.is_available() and "LOCAL_RANK" in os.environ:
            torch.cuda.set_device(int(os.environ["LOCAL_RANK"]) % torch.cuda.device_count())
        if not dist.is_initialized():
            dist.init_process_group("gloo", timeout=_PATIENCE)
            atexit.register(_leave)
        self.rank, self.size = dist.get_rank(), dist.get_world_size()
        self.is_broken = False
        self._timeout = timedelta(seconds=timeout) if timeout else _PATIENCE
        self._orders: Any = dist.new_group(backend="gloo", timeout=_PATIENCE)
        self._checks: Any = dist.new_group(backend="gloo", timeout=self._timeout)
        self._tensors: dict[str, Any] = {}
        self._shared: BaseException | None = None

    def __deepcopy__(self, _: object) -> Self:
        return self

    @property
    def leads(self) -> bool:
        return self.rank == 0

    def group(self, device: torch.device) -> Any:
        """The group for tensors on a kind of device. All ranks must first ask for it together."""
        if device.type not in self._tensors:
            backend = "nccl" if device.type == "cuda" else "gloo"
            self._tensors[device.type] = dist.new_group(backend=backend, timeout=self._timeout)
        return self._tensors[device.type]

    def broadcast(self, value: Any = None) -> Any:
        """The leader's value, on every rank."""
        box = [pack(value) if self.leads else b""]
        with self._talking():
            dist.broadcast_object_list(box, src=0, group=self._orders)
        return value if self.leads else unpack(box[0])

    def gather(self, value: Any) -> list[Any]:
        """Every rank's value, on every rank."""
        self.check()
        return self._gather(value)

    def total(self, tensor: Tensor) -> Tensor:
        """The sum over ranks, in place. On a GPU the host does not wait for it."""
        self.check()
        dist.all_reduce(tensor, group=self.group(tensor.device))
        return tensor

    def equalize(self, tensors: Sequence[Tensor]) -> None:
        """Overwrite tensors with the leader's."""
        self.check()
        for tensor in tensors:
            dist.broadcast(dense := tensor.contiguous(), src=0, group=self.group(tensor.device))
            tensor.copy_(dense)

    def check(self, error: Exception | None = None, is_patient: bool = False) -> None:
        """If any rank has an error, raise it on all of them."""
        flag = torch.tensor(int(error is not None))
        with self._talking(error):
            dist.all_reduce(flag, group=self._orders if is_patient else self._checks)
        if flag:
            failures = self._gather(None if error is None else Failure.of(error))
            rank = next(rank for rank, failure in enumerate(failures) if failure)
            self._shared = failures[rank].rebuilt(f"rank {rank}") if rank != self.rank else error
            assert self._shared is not None
            raise self._shared

    @contextmanager
    def together(self, is_patient: bool = False) -> Iterator[None]:
        """Either every rank gets through this block, or every rank raises the same error."""
        try:
            yield
        except Exception as error:
            if error is not self._shared and not self.is_broken:
                self.check(error, is_patient)
            raise
        except BaseException:  # a second Ctrl-C: there is no time to tell anyone
            self.is_broken = True
            raise
        self.check(is_patient=is_patient)

    def close(self) -> None:
        for group in (self._orders, self._checks, *self._tensors.values()):
            dist.destroy_process_group(group)
        # Their threads last as long as any reference, and can abort a process that is exiting.
        self._orders, self._checks, self._tensors = None, None, {}

    def _gather(self, value: Any) -> list[Any]:
        packed: list[Any] = [None] * self.size
        with self._talking():
            dist.all_gather_object(packed, pack(value), group=self._checks)
        return [unpack(each) for each in packed]

    @contextmanager
    def _talking(self, own: Exception | None = None) -> Iterator[None]:
        try:
            yield
        except RuntimeError as error:
            self.is_broken = True
            if own:
                raise own from own.__cause__
            raise RunError(
                f"Rank {self.rank} lost contact with another, which died or was silent for longer "
                "than worker_timeout. The same command resumes the run."
            ) from error


def _leave() -> None:
    if dist.is_initialized():
        dist.destroy_process_group()
