"""A Python that starts at once: a fork of this process, which has imported torch already.

A real interpreter needs seconds for that, and a search launches a dozen. Within `forking()`, the
command `python` is such a fork. It reads its environment and `sitecustomize` as a real one does.
"""

import atexit
import io
import os
import runpy
import signal
import subprocess
import sys
import tempfile
import traceback
from contextlib import contextmanager
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import torch._dynamo  # noqa: F401 (each optimizer imports it)

from lrsearch.execution.scripts import injection, trial


class ForkedPython:
    """As much of `subprocess.Popen` as lrsearch uses."""

    stdin = returncode = None

    def __init__(self, words, cwd, env, stdout=None, **_):
        sys.stdout.flush()
        self.pid = os.fork()
        if not self.pid:
            os._exit(_run(words[1:], cwd, env, stdout))

    def poll(self):
        return self.wait(os.WNOHANG)

    def wait(self, flags=0):
        if self.returncode is None and (ended := os.waitpid(self.pid, flags))[0]:
            self.returncode = os.waitstatus_to_exitcode(ended[1])
        return self.returncode

    def send_signal(self, number):
        os.kill(self.pid, number)


def _run(arguments, folder, env, output):
    code = 0
    try:
        atexit._clear()
        for number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(number, signal.SIG_DFL)
        for handle in (1, 2) if output else ():
            os.dup2(output.fileno(), handle)
        sys.stdout = sys.stderr = io.TextIOWrapper(io.FileIO(1, "w"), write_through=True)
        os.chdir(folder)
        os.environ.update(env)
        sys.argv = arguments
        if (
            startup := injection.STARTUP_FOLDER in env.get("PYTHONPATH", "")
            and injection.STARTUP_FOLDER
        ):
            sys.modules.pop("sitecustomize", None)
            sys.path.insert(0, startup)
            __import__("sitecustomize")
        sys.path.insert(0, str(Path(arguments[0]).absolute().parent))
        if arguments[0] == "-m":
            sys.argv = arguments[1:]
            runpy.run_module(arguments[1], run_name="__main__", alter_sys=True)
        else:
            runpy.run_path(arguments[0], run_name="__main__")
    except SystemExit as ending:
        code = ending.code if isinstance(ending.code, int) else int(bool(ending.code))
    except BaseException:
        traceback.print_exc()
        code = 1
    atexit._run_exitfuncs()
    return code


def _start(words, **options):
    is_python = Path(words[0]).name == "python"
    return (ForkedPython if is_python else subprocess.Popen)(words, **options)


@contextmanager
def forking():
    """The system shows a fork with its parent's environment, which has no hook: so no check."""
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    with (
        mock.patch.object(injection, "subprocess", SimpleNamespace(Popen=_start)),
        mock.patch.object(trial, "refuse_unhooked", lambda pid: None),
        mock.patch.dict(os.environ, PATH=path),
    ):
        yield


def by_hand(*arguments):
    """The output of `python *arguments`, with no hook."""
    with tempfile.TemporaryFile() as output:
        code = ForkedPython(["python", *map(str, arguments)], Path.cwd(), {}, output).wait()
        output.seek(0)
        text = output.read().decode()
    assert code == 0, text
    return text
