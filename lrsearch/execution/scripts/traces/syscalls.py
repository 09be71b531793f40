"""Holding a command at each system call that changes a file, with Linux's seccomp notifications.

This sees shells and compiled libraries as it sees Python, and it needs no privileges. Other calls
run at full speed. If lrsearch dies, the held calls fail, so the command can change no new file.
"""

import ctypes
import os
import platform
import re
import select
import struct
import sys
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import TypeVar

from lrsearch.execution.scripts.traces.journal import How

T = TypeVar("T")
OnChange = Callable[[How, list[str]], bool]
"""Hears of the paths of one call, and says whether it may go ahead."""


@dataclass(frozen=True)
class _Call:
    """`paths` holds the places among its arguments of each path, and of that path's folder."""

    x86_64: int
    aarch64: int | None
    how: How
    paths: tuple[tuple[int, int | None], ...]
    flags: int | None = None


_CALLS = {
    "open": _Call(2, None, "write", ((0, None),), flags=1),
    "openat": _Call(257, 56, "write", ((1, 0),), flags=2),
    "creat": _Call(85, None, "write", ((0, None),)),
    "truncate": _Call(76, 45, "write", ((0, None),)),
    "chmod": _Call(90, None, "write", ((0, None),)),
    "fchmodat": _Call(268, 53, "write", ((1, 0),)),
    "utimensat": _Call(280, 88, "write", ((1, 0),)),
    "mkdir": _Call(83, None, "change", ((0, None),)),
    "mkdirat": _Call(258, 34, "change", ((1, 0),)),
    "mknodat": _Call(259, 33, "change", ((1, 0),)),
    "rmdir": _Call(84, None, "change", ((0, None),)),
    "unlink": _Call(87, None, "change", ((0, None),)),
    "unlinkat": _Call(263, 35, "change", ((1, 0),)),
    "symlink": _Call(88, None, "change", ((1, None),)),
    "symlinkat": _Call(266, 36, "change", ((2, 1),)),
    "link": _Call(86, None, "change", ((0, None), (1, None))),
    "linkat": _Call(265, 37, "change", ((1, 0), (3, 2))),
    "rename": _Call(82, None, "move", ((0, None), (1, None))),
    "renameat": _Call(264, 38, "move", ((1, 0), (3, 2))),
    "renameat2": _Call(316, 276, "move", ((1, 0), (3, 2))),
}
_UNREADABLE = (425, 437)
"""io_uring and openat2 hide their arguments. They are newer, so programs can do without them."""
_MACHINES = {"x86_64": (0xC000003E, 317), "aarch64": (0xC00000B7, 277)}
"""The kernel's name for each, and the number of the call `seccomp`."""
_WRITING_FLAGS = os.O_WRONLY | os.O_RDWR | os.O_CREAT | os.O_TRUNC

# From linux/filter.h, linux/seccomp.h, linux/prctl.h and linux/fcntl.h.
_LOAD, _IF_EQUAL, _IF_ANY_BIT, _RETURN = 0x20, 0x15, 0x45, 0x06
_ALLOW, _NOTIFY, _NO_SUCH_CALL = 0x7FFF0000, 0x7FC00000, 0x00050000 | 38
_SET_FILTER, _NEW_LISTENER, _IGNORE_SIGNALS, _NO_NEW_PRIVILEGES = 1, 8, 32, 38
_RECEIVE, _SEND, _CONTINUE, _NOT_PERMITTED, _WORKING_FOLDER = 0xC0502100, 0xC0182101, 1, -1, -100
_NOTICE, _ANSWER = struct.Struct("QIIiIQ6Q"), struct.Struct("QqiI")


@cache
def is_available() -> bool:
    """False on other systems, before Linux 5.5, and in sandboxes that forbid it."""
    if sys.platform != "linux" or platform.machine() not in _MACHINES or _kernel() < (5, 5):
        return False
    try:
        with ThreadPoolExecutor(1) as thread:
            os.close(thread.submit(_hold_this_thread).result())
    except OSError:
        return False
    return True


@contextmanager
def holding(start: Callable[[], T], on_change: OnChange) -> Iterator[T]:
    """Call `start` on a thread of its own, whose child processes are then held at each change."""
    over = threading.Event()
    with ThreadPoolExecutor(1) as thread:
        listener = thread.submit(_hold_this_thread).result()
        server = threading.Thread(target=_serve, args=(listener, on_change, over), daemon=True)
        server.start()
        started = thread.submit(start)
    try:
        yield started.result()
    finally:
        over.set()
        server.join()
        os.close(listener)


def _kernel() -> tuple[int, ...]:
    return tuple(map(int, re.findall(r"\d+", platform.release())[:2]))


@cache
def _calls_by_number() -> dict[int, _Call]:
    numbered = ((getattr(call, platform.machine()), call) for call in _CALLS.values())
    return {number: call for number, call in numbered if number is not None}


def _hold_this_thread() -> int:
    """Returns the handle from which the held calls are read."""
    machine, seccomp = _MACHINES[platform.machine()]
    allow, notify = (_RETURN, 0, 0, _ALLOW), (_RETURN, 0, 0, _NOTIFY)
    program = [(_LOAD, 0, 0, 4), (_IF_EQUAL, 1, 0, machine), allow, (_LOAD, 0, 0, 0)]
    for number in _UNREADABLE:
        program += [(_IF_EQUAL, 0, 1, number), (_RETURN, 0, 0, _NO_SUCH_CALL)]
    for number, call in _calls_by_number().items():
        body = [notify]
        if call.flags is not None:
            load_flags = (_LOAD, 0, 0, 16 + 8 * call.flags)
            body = [load_flags, (_IF_ANY_BIT, 0, 1, _WRITING_FLAGS), notify, allow]
        program += [(_IF_EQUAL, 0, len(body), number), *body]
    program.append(allow)
    code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *line) for line in program))
    header = struct.pack("HP", len(program), ctypes.addressof(code))
    flags = _NEW_LISTENER | (_IGNORE_SIGNALS if _kernel() >= (5, 19) else 0)
    libc = ctypes.CDLL(None, use_errno=True)
    libc.prctl(_NO_NEW_PRIVILEGES, *map(ctypes.c_ulong, (1, 0, 0, 0)))
    if (listener := libc.syscall(*map(ctypes.c_long, (seccomp, _SET_FILTER, flags)), header)) < 0:
        raise OSError(ctypes.get_errno(), "seccomp is not available")
    return listener


def _serve(listener: int, on_change: OnChange, over: threading.Event) -> None:
    import fcntl

    poll = select.poll()
    poll.register(listener, select.POLLIN)
    while not over.is_set():
        events = sum(event for _, event in poll.poll(50))
        if events & select.POLLHUP:  # every process has ended
            return
        if events:
            with suppress(OSError):  # the caller was interrupted or killed meanwhile
                fcntl.ioctl(listener, _RECEIVE, notice := bytearray(_NOTICE.size))
                id, pid, _, number, _, _, *arguments = _NOTICE.unpack(notice)
                may_go_on = _may_go_on(_calls_by_number()[number], pid, arguments, on_change)
                answer = (0, _CONTINUE) if may_go_on else (_NOT_PERMITTED, 0)
                fcntl.ioctl(listener, _SEND, _ANSWER.pack(id, 0, *answer))


def _may_go_on(call: _Call, pid: int, arguments: list[int], on_change: OnChange) -> bool:
    paths = []
    try:
        for place, folder_place in call.paths:
            if not arguments[place]:  # the call is on a file that is open already
                continue
            with Path(f"/proc/{pid}/mem").open("rb", buffering=0) as memory:
                text = os.pread(memory.fileno(), 4096, arguments[place]).partition(b"\0")[0]
            path = os.fsdecode(text)
            if not path.startswith("/"):
                handle = _WORKING_FOLDER if folder_place is None else arguments[folder_place]
                handle = ctypes.c_int(handle).value
                folder = "cwd" if handle == _WORKING_FOLDER else f"fd/{handle}"
                path = f"{Path(f'/proc/{pid}/{folder}').readlink()}/{path}"
            paths.append(path)
    except (OSError, OverflowError):  # a change that cannot be seen could not be undone
        return False
    return on_change(call.how, paths)
