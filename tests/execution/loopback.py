"""A Dask cluster and torchrun that listen on 127.0.0.1 alone, which by default neither does.

Importing torch takes longer than the tests, so on Linux their processes are forked from one that
has imported it.
"""

import subprocess
import sys
from contextlib import ExitStack, contextmanager

from tests.execution.stage import ENVIRONMENT, free_port, python

LOOPBACK = "lo0" if sys.platform == "darwin" else "lo"
_PRIVATE = ("--host", "127.0.0.1", "--no-dashboard", "--dashboard-address", "127.0.0.1:0")

_DASK_WORKERS = """
import sys, dask
from distributed.cli.dask_worker import main
from distributed.utils import get_mp_context
if sys.platform == "linux":
    dask.config.set({"distributed.worker.multiprocessing-method": "forkserver"})
    preloaded = ["distributed", "torch._dynamo", "lrsearch.execution.workers"]
    get_mp_context().set_forkserver_preload(preloaded)
main()
"""


def torchrun(*words, **options):
    """Two ranks. `words` are -m, a module and its arguments."""
    environment = ENVIRONMENT | {"GLOO_SOCKET_IFNAME": LOOPBACK, "NCCL_SOCKET_IFNAME": LOOPBACK}
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE} | options
    return python("-m", "tests.execution.launcher", *words, env=environment, **options)


@contextmanager
def dask_cluster(folder):
    """A client of `dask scheduler` and two `dask worker`s, whose working folder is `folder`."""
    from distributed import Client

    address = f"tcp://127.0.0.1:{(port := free_port())}"
    with ExitStack() as stack:
        log = stack.enter_context((folder / "dask.log").open("w"))
        options = {"cwd": folder, "stdout": log, "stderr": log}
        stack.enter_context(python("-m", "dask", "scheduler", "--port", port, *_PRIVATE, **options))
        own = ("--nworkers", 2, "--nthreads", 2, "--memory-limit", 0, "--local-directory", folder)
        stack.enter_context(python("-c", _DASK_WORKERS, address, *own, *_PRIVATE, **options))
        client = stack.enter_context(Client(address, timeout=90, set_as_default=False))
        client.wait_for_workers(2, timeout=180)
        yield client
