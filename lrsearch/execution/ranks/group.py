"""The processes of a torchrun (ranks), and the collective operations between them.

A rank that raises skips its next collective, and would leave the others waiting in theirs. So each
collective begins with a `check`, which a rank that has raised joins to report its error.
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

_LONG_TIMEOUT = timedelta(days=30)
"""How long a rank waits while another prepares or tests. A peer's death ends the wait at once."""


class ProcessGroup:
    """Rank 0 leads. `timeout` bounds the waits in training, in seconds; 0 sets no limit."""

    def __init__(self, timeout: float) -> None:
        if torch.cuda.is_available() and "LOCAL_RANK" in os.environ:
            torch.cuda.set_device(int(os.environ["LOCAL_RANK"]) % torch.cuda.device_count())
        if not dist.is_initialized():
            dist.init_process_group("gloo", timeout=_LONG_TIMEOUT)
            atexit.register(_destroy_default_group)
        self.rank, self.size = dist.get_rank(), dist.get_world_size()
        self.is_broken = False
        self._timeout = timedelta(seconds=timeout) if timeout else _LONG_TIMEOUT
        self._untimed: Any = dist.new_group(backend="gloo", timeout=_LONG_TIMEOUT)
        self._timed: Any = dist.new_group(backend="gloo", timeout=self._timeout)
        self._by_device: dict[str, Any] = {}
        self._shared_error: BaseException | None = None

    def __deepcopy__(self, _: object) -> Self:
        return self

    @property
    def leads(self) -> bool:
        return self.rank == 0

    def for_device(self, device: torch.device) -> Any:
        """The group for tensors on a kind of device. All ranks must first ask for it together."""
        if device.type not in self._by_device:
            backend = "nccl" if device.type == "cuda" else "gloo"
            self._by_device[device.type] = dist.new_group(backend=backend, timeout=self._timeout)
        return self._by_device[device.type]

    def broadcast(self, value: Any = None) -> Any:
        """The leader's value, on every rank."""
        box = [pack(value) if self.leads else b""]
        with self._detecting_loss():
            dist.broadcast_object_list(box, src=0, group=self._untimed)
        return value if self.leads else unpack(box[0])

    def gather(self, value: Any) -> list[Any]:
        """Every rank's value, on every rank."""
        self.check()
        return self._gather(value)

    def all_reduce(self, tensor: Tensor) -> Tensor:
        """The sum over ranks, in place. On a GPU the host does not wait for it."""
        self.check()
        dist.all_reduce(tensor, group=self.for_device(tensor.device))
        return tensor

    def copy_from_leader(self, tensors: Sequence[Tensor]) -> None:
        """Overwrite tensors with the leader's."""
        self.check()
        for tensor in tensors:
            dense = tensor.contiguous()
            dist.broadcast(dense, src=0, group=self.for_device(tensor.device))
            tensor.copy_(dense)

    def check(self, error: Exception | None = None, is_patient: bool = False) -> None:
        """If any rank has an error, raise it on all of them."""
        flag = torch.tensor(int(error is not None), device="cpu")
        with self._detecting_loss(error):
            dist.all_reduce(flag, group=self._untimed if is_patient else self._timed)
        if flag:
            failures = self._gather(None if error is None else Failure.of(error))
            rank = next(rank for rank, failure in enumerate(failures) if failure)
            if error is None or rank != self.rank:
                self._shared_error = failures[rank].rebuilt(f"rank {rank}")
            else:
                self._shared_error = error
            raise self._shared_error

    @contextmanager
    def together(self, is_patient: bool = False, checks_at_end: bool = True) -> Iterator[None]:
        """Either every rank gets through this block, or every rank raises the same error.

        Without a check at the end, an error after the block's last collective reaches the other
        ranks only at their next one.
        """
        try:
            yield
        except Exception as error:
            if error is not self._shared_error and not self.is_broken:
                self.check(error, is_patient)
            raise
        except BaseException:  # a second Ctrl-C: there is no time to tell anyone
            self.is_broken = True
            raise
        if checks_at_end:
            self.check(is_patient=is_patient)

    def close(self) -> None:
        for group in (self._untimed, self._timed, *self._by_device.values()):
            dist.destroy_process_group(group)
        # A group's threads live while it is referenced, and can abort an exiting process.
        self._untimed, self._timed, self._by_device = None, None, {}

    def _gather(self, value: Any) -> list[Any]:
        packed: list[Any] = [None] * self.size
        with self._detecting_loss():
            dist.all_gather_object(packed, pack(value), group=self._timed)
        return [unpack(each) for each in packed]

    @contextmanager
    def _detecting_loss(self, own: Exception | None = None) -> Iterator[None]:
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


def _destroy_default_group() -> None:
    if dist.is_initialized():
        dist.destroy_process_group()
