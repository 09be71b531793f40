"""Finding and ending all of a command's processes.

They are known by a token in their environment, since a daemon leaves its parent and its group.
The first is also known by its number, since setting a process's title hides its environment.
"""

import time
from contextlib import suppress
from pathlib import Path

import psutil

TOKEN_VARIABLE = "LRSEARCH_COMMAND"
_LONGEST_DEATH = 60.0


def processes_of(token: str, first: int | None = None) -> list[psutil.Process]:
    """The living processes with a token, the process `first`, and all their children."""
    found = set()
    for process in psutil.process_iter():
        with suppress(psutil.Error, OSError):
            if process.pid == first or process.environ().get(TOKEN_VARIABLE) == token:
                found |= {process} if process in found else {process, *process.children(True)}
    return [process for process in found if _is_alive(process)]


def end_processes(token: str, first: int | None = None, grace: float = 0.0) -> None:
    """Kill them, after they have had `grace` seconds to end by themselves, and again when asked."""
    if grace:
        for process in psutil.wait_procs(processes_of(token, first), grace)[1]:
            with suppress(psutil.Error):
                process.terminate()
        psutil.wait_procs(processes_of(token, first), grace)
    ended: set[psutil.Process] = set()
    while living := set(processes_of(token, first)) - ended:
        # All stop before any dies, or a shell would go on to its next line.
        for signal in (psutil.Process.suspend, psutil.Process.kill):
            for process in living:
                with suppress(psutil.Error):
                    signal(process)
        ended |= living
    deadline = time.monotonic() + _LONGEST_DEATH
    while any(map(_is_alive, ended)) and time.monotonic() < deadline:
        time.sleep(0.005)


def open_files(processes: list[psutil.Process]) -> set[Path]:
    """The files that they have open, and unless the system does not tell, open for writing."""
    files = set()
    for process in processes:
        with suppress(psutil.Error):
            files |= {Path(f.path) for f in process.open_files() if getattr(f, "mode", "") != "r"}
    return files


def _is_alive(process: psutil.Process) -> bool:
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.Error:
        return False
