"""Starting the user's command with the hook injected, and hearing from its processes."""

import json
import os
import re
import shlex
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
_LAUNCHERS = ("python", "python3", "torchrun", "accelerate")
_STAND_IN = """#!/bin/sh
here=${{0%/*}} path=:$PATH:
path=${{path%%:"$here":*}}:${{path#*:"$here":}}
path=${{path#:}}
PATH=${{path%:}} PYTHONPATH={startup}${{PYTHONPATH:+:$PYTHONPATH}} exec "${{0##*/}}" "$@"
"""
"""Runs the next program of its name, with the hook's folder on PYTHONPATH again."""


def starter(
    words: Sequence[str],
    folder: Path,
    scratch: Path,
    settings: Mapping[str, Any],
    variables: Mapping[str, str],
    **options: Any,
) -> Callable[[], "subprocess.Popen[bytes]"]:
    """A function that starts the command in `folder`, and changes no file itself.

    `settings` reach the hook in each Python process, and `options` are those of `Popen`.
    """
    program = shutil.which(words[0] if Path(words[0]).name == words[0] else folder / words[0])
    if not program:
        raise InputError(f"There is no command {words[0]!r}.{_how_to_run(words[0], folder)}")
    env = {**os.environ, **variables, "PWD": str(folder)}
    env["PYTHONPATH"] = os.pathsep.join(filter(None, [STARTUP_FOLDER, env.get("PYTHONPATH")]))
    env |= {"LRSEARCH_HOOK": json.dumps(settings), TOKEN_VARIABLE: settings["token"]}
    if os.name == "posix" and not Path(program).name.startswith(_LAUNCHERS):
        env["PATH"] = f"{_write_stand_ins(scratch / 'bin')}:{env.get('PATH', os.defpath)}"

    def start() -> "subprocess.Popen[bytes]":
        try:
            return subprocess.Popen([program, *words[1:]], cwd=folder, env=env, **options)
        except OSError as error:
            raise InputError(f"{words[0]} cannot be started: {error.strerror}.") from None

    return start


def _how_to_run(name: str, folder: Path) -> str:
    if name.endswith((".py", ".sh")) and (folder / name).is_file():
        return f" To run that file, write: {'python' if name.endswith('.py') else 'bash'} {name}"
    if "=" in name:
        return " Set variables before lrsearch, or write: env NAME=VALUE python train.py"
    if " " in name:
        return " Write its words after --, with no quotes around them all."
    return f" lrsearch itself runs in {sys.executable}." if name.startswith("python") else ""


def _write_stand_ins(folder: Path) -> Path:
    """Many shell scripts replace PYTHONPATH before they start Python."""
    folder.mkdir(exist_ok=True)
    for name in filter(shutil.which, _LAUNCHERS):
        (folder / name).write_text(_STAND_IN.format(startup=shlex.quote(STARTUP_FOLDER)))
        (folder / name).chmod(0o700)
    return folder


def refuse_unhooked(pid: int) -> None:
    """Refuse a Python at or under a process that the hook cannot have reached."""
    with suppress(psutil.Error):
        process = psutil.Process(pid)
        if not process.name().lower().startswith("python"):
            for child in process.children():
                refuse_unhooked(child.pid)
            return
        words, variables = process.cmdline(), process.environ()
        if "-c" in words:  # a tool asks its interpreter a question
            return
        flags = takewhile(lambda word: re.fullmatch(r"-[^-m]\w*", word), words[1:])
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
