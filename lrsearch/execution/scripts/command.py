"""Starting the user's command with the hook injected, and hearing from its processes."""

import json
import os
import re
import shutil
import socketserver
import subprocess
import sys
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from itertools import takewhile
from pathlib import Path
from typing import Any

import psutil

from lrsearch.core.errors import InputError
from lrsearch.execution.scripts.processes import TOKEN_VARIABLE

STARTUP_FOLDER = str(Path(__file__).with_name("startup"))
_POLL_SECONDS = 0.02


def start_command(
    words: Sequence[str],
    folder: Path,
    settings: Mapping[str, Any],
    variables: Mapping[str, str],
    **options: Any,
) -> "subprocess.Popen[bytes]":
    """`settings` reach the hook in each Python process, and `options` are those of `Popen`."""
    env = {**os.environ, **variables, "PWD": str(folder)}
    env["PYTHONPATH"] = os.pathsep.join(filter(None, [STARTUP_FOLDER, env.get("PYTHONPATH")]))
    env |= {"LRSEARCH_HOOK": json.dumps(settings), TOKEN_VARIABLE: settings["token"]}
    program = shutil.which(folder / words[0] if os.path.dirname(words[0]) else words[0])  # noqa: PTH120
    if not program:
        hint = f" To run it, write: python {words[0]}" if words[0].endswith(".py") else ""
        if words[0] == "python" and not hint:
            hint = f" lrsearch itself runs in {sys.executable}."
        raise InputError(f"There is no command {words[0]!r}.{hint}")
    try:
        return subprocess.Popen([program, *words[1:]], cwd=folder, env=env, **options)
    except OSError as error:
        raise InputError(f"{words[0]} cannot be started: {error.strerror}.") from None


def refuse_unhooked(pid: int) -> None:
    """Refuse a Python at or under a process that the hook cannot have reached."""
    with suppress(psutil.Error):
        process = psutil.Process(pid)
        if not process.name().lower().startswith("python"):
            for child in process.children():
                refuse_unhooked(child.pid)
            return
        flags = takewhile(lambda word: re.fullmatch(r"-[^-cm]\w*", word), process.cmdline()[1:])
        variables = process.environ()
        if any(set(flag) & set("IES") for flag in flags if flag[1] not in "WX"):
            raise InputError("Python's options -I, -E and -S keep lrsearch's hook out. Drop them.")
        if variables and STARTUP_FOLDER not in variables.get("PYTHONPATH", ""):
            raise InputError(
                "The command replaces PYTHONPATH, which keeps lrsearch's hook out of Python. "
                'Add to it instead, as in PYTHONPATH="src:$PYTHONPATH".'
            )


@contextmanager
def answering(token: str, answer: Callable[[str, dict[str, Any]], Any]) -> Iterator[int]:
    """Call `answer(kind, content)` for each message of the hook. Gives the port, on loopback.

    Each process has a thread of its own here, and waits for as long as `answer` does.
    """

    class Line(socketserver.StreamRequestHandler):
        disable_nagle_algorithm = True

        def handle(self) -> None:
            with suppress(OSError, ValueError, LookupError, TypeError):  # cut off, or a stranger
                for message in map(json.loads, self.rfile):
                    if message["token"] != token:
                        return
                    reply = answer(message["kind"], message["content"])
                    self.wfile.write(json.dumps(reply).encode() + b"\n")

    class Server(socketserver.ThreadingTCPServer):
        daemon_threads, request_queue_size = True, 128

    with Server(("127.0.0.1", 0), Line) as server:
        threading.Thread(target=server.serve_forever, args=[_POLL_SECONDS], daemon=True).start()
        try:
            yield server.server_address[1]
        finally:
            server.shutdown()
