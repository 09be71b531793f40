"""A Dask cluster and torchrun that listen on 127.0.0.1 alone, which by default neither does."""

import subprocess
import sys
from contextlib import ExitStack, contextmanager

from tests.execution.stage import ENVIRONMENT, free_port, python

LOOPBACK = "lo0" if sys.platform == "darwin" else "lo"
_PRIVATE = ("--host", "127.0.0.1", "--no-dashboard", "--dashboard-address", "127.0.0.1:0")

# torchrun's store would listen on every interface, whatever its address. It shares one that is
# already open on its port, though.
TORCHRUN = """
import socket, sys
from torch.distributed import TCPStore, run
listener = socket.create_server(("127.0.0.1", 0))
port = listener.getsockname()[1]
store = TCPStore("127.0.0.1", port, is_master=True, wait_for_workers=False, multi_tenant=True,
                 master_listen_fd=listener.detach())
addresses = ["--master-addr=127.0.0.1", f"--master-port={port}", "--local-addr=127.0.0.1"]
run.main(["--nproc-per-node=2", *addresses, *sys.argv[1:]])
"""


def torchrun(*words, **options):
    environment = ENVIRONMENT | {"GLOO_SOCKET_IFNAME": LOOPBACK, "NCCL_SOCKET_IFNAME": LOOPBACK}
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE} | options
    return python("-c", TORCHRUN, *words, env=environment, **options)


@contextmanager
def dask_cluster(folder):
    """A client of `dask scheduler` and two `dask worker`s, whose working folder is `folder`."""
    from distributed import Client

    address = f"tcp://127.0.0.1:{(port := free_port())}"
    with ExitStack() as stack:
        log = stack.enter_context((folder / "dask.log").open("w"))
        options = {"cwd": folder, "stdout": log, "stderr": log}
        stack.enter_context(python("-m", "dask", "scheduler", "--port", port, *_PRIVATE, **options))
        for _ in range(2):
            own = ("--nthreads", 2, "--memory-limit", 0, "--local-directory", folder)
            stack.enter_context(python("-m", "dask", "worker", address, *own, *_PRIVATE, **options))
        client = stack.enter_context(Client(address, timeout=90, set_as_default=False))
        client.wait_for_workers(2, timeout=90)
        yield client
