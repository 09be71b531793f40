"""Workers on a Dask cluster."""

import threading
import warnings
from typing import Any

from lrsearch.child_process import WorkerLostError
from lrsearch.core.errors import RunError, StudyError, import_extra
from lrsearch.execution.workers.backend import Worker

_TRANSFER_SECONDS = 600
"""How long a reply that is ready may take to arrive. It can be a snapshot of many gigabytes."""


class DaskWorker(Worker):
    """Its server is a Dask actor, which is never spilled or moved, and is freed with the client.

    Requests are plain tasks, which go through the scheduler: an actor's own methods would need a
    route from this machine to every worker. Their functions are local, and so sent by value, or
    the scheduler would import lrsearch and torch.
    """

    def __init__(self, client: Any, address: str, device: str) -> None:
        def new_server(name: str) -> Any:
            from lrsearch.execution.workers.server import WorkerServer

            return WorkerServer(name, device)

        self.name, self.is_closed = f"Dask worker at {address}", False
        self._client, self._address = client, address
        self._server = self._submit(new_server, self.name, actor=True)
        self._reply: Any = None
        self._is_done = threading.Event()

    @property
    def is_stuck(self) -> bool:
        return self._reply is not None and not self._reply.done()

    def send(self, request: bytes) -> None:
        def answer(server: Any, request: bytes) -> bytes:
            from distributed import get_worker

            actors: dict[Any, Any] = get_worker().state.actors
            return actors[server.key].answer(request)

        self._reply = self._submit(answer, self._server, request)
        self._is_done = is_done = threading.Event()
        self._reply.add_done_callback(lambda _: is_done.set())

    def receive(self, timeout: float) -> bytes:
        try:
            if not self._is_done.wait(timeout):
                raise TimeoutError
            reply = self._reply.result(_TRANSFER_SECONDS)
        except TimeoutError:
            # A task that is tied to a departed worker would wait for it for ever.
            if self._address in _addresses(self._client):
                raise
            self._reply = None
            raise WorkerLostError("left the cluster") from None
        except ImportError as error:
            raise RunError(f"The {self.name} needs lrsearch installed: {error}") from error
        except Exception as error:  # a server never raises, so Dask itself reports a loss
            raise WorkerLostError(f"was lost ({type(error).__name__}: {error})") from error
        self._reply = None
        return reply

    def close(self) -> None:
        """The cluster is the user's, so a hung worker is left alone rather than restarted."""
        self.is_closed, self._server = True, None

    def _submit(self, function: Any, *arguments: Any, **options: Any) -> Any:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Sending large graph")
            return self._client.submit(
                function, *arguments, workers=[self._address], pure=False, retries=0, **options
            )


class DaskBackend:
    """All the workers of a cluster, those that join later too. A given client stays open."""

    def __init__(self, cluster: Any, device: str) -> None:
        distributed = import_extra("distributed", "dask")
        self._device, self._is_ours = device, not isinstance(cluster, distributed.Client)
        if not (isinstance(cluster, str | distributed.Client) or hasattr(cluster, "get_client")):
            message = f"should be a scheduler's address or a Client, not {type(cluster).__name__}"
            raise StudyError.at(("cluster",), message)
        if not cluster:  # given no address, Dask would start a cluster of its own
            raise StudyError.at(("cluster",), "must not be empty")
        try:
            self._client = (
                distributed.Client(cluster, set_as_default=False) if self._is_ours else cluster
            )
        except (OSError, ValueError) as error:
            raise StudyError.at(("cluster",), f"cannot reach a Dask scheduler: {error}") from error
        self._workers: dict[str, DaskWorker] = {}

    def workers(self) -> list[DaskWorker]:
        known, self._workers = self._workers, {}
        for address in _addresses(self._client):
            worker = known.get(address)
            if worker is None or (worker.is_closed and not worker.is_stuck):
                worker = DaskWorker(self._client, address, self._device)
            self._workers[address] = worker
        return [worker for worker in self._workers.values() if not worker.is_closed]

    def close(self) -> None:
        self._workers.clear()
        if self._is_ours:
            self._client.close()


def _addresses(client: Any) -> list[str]:
    try:
        return sorted(client.nthreads())
    except Exception as error:  # a closed client raises a bare Exception
        raise RunError(f"The Dask scheduler cannot be reached: {error}") from error
