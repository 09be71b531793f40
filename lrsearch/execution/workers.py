"""What the pool needs from a place that has workers: bytes in, bytes out, and a way to give up."""

from collections.abc import Sequence
from typing import Protocol


class WorkerLostError(Exception):
    """A worker died or fell silent, and its branches are gone. The message says which it was."""


class Worker(Protocol):
    """A process that runs a `Host`. It has one request at a time."""

    name: str
    device: str

    def send(self, request: bytes) -> None:
        """Hand over a request without waiting, whatever state the worker is in."""

    def receive(self, timeout: float) -> bytes:
        """The reply. Raises TimeoutError if it is late, and WorkerLostError if none can come."""

    def dismiss(self) -> None:
        """Give up on this worker. Its fleet never lists it again."""


class WorkerBackend(Protocol):
    def workers(self) -> Sequence[Worker]:
        """The workers that there are now, with new ones for the dismissed where that can be."""

    def close(self) -> None:
        """End whatever the fleet started."""
