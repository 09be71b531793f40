"""torchrun with two ranks, on loopback: python -m tests.execution.launcher -m MODULE ..."""

import ctypes
import gc
import importlib
import os
import runpy
import socket
import sys
import threading

import torch
from torch.distributed import TCPStore, run


def launch(words):
    # torchrun's store would listen on every interface, whatever its address. It shares one that
    # is already open on its port, though.
    listener = socket.create_server(("127.0.0.1", 0))
    port = listener.getsockname()[1]
    shared = {"multi_tenant": True, "master_listen_fd": listener.detach()}
    _store = TCPStore("127.0.0.1", port, is_master=True, wait_for_workers=False, **shared)
    addresses = ["--master-addr=127.0.0.1", f"--master-port={port}", "--local-addr=127.0.0.1"]
    if sys.platform == "linux" and not torch.cuda.device_count():
        for module in ("torch._dynamo", "lrsearch.api.launching", "lrsearch.engine.torchrun"):
            importlib.import_module(module)
        importlib.import_module(words[1])
        gc.freeze()
        words = ["--start-method=fork", "--run-path", __file__, *words]
    run.main(["--nproc-per-node=2", *addresses, *words])


def be_a_forked_rank(words):
    ctypes.CDLL(None).prctl(1, 0)  # like any other rank, get no signal when torchrun dies
    sys.modules.pop(words[1])
    sys.argv = words[1:]
    try:
        runpy.run_module(words[1], run_name="__main__")
    finally:  # it then hands torchrun its result, and would wait for ever if that is stopping
        (timer := threading.Timer(1, os._exit, [0])).daemon = True
        timer.start()


if __name__ == "__main__":
    (be_a_forked_rank if "LOCAL_RANK" in os.environ else launch)(sys.argv[1:])
