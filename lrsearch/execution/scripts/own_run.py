"""The script's own run at the chosen rate, with the terminal, the files and the signals."""

import os
import signal
import tempfile
import threading
import time
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from lrsearch.config.secrets import revealed
from lrsearch.config.study import Study
from lrsearch.core.records import Values
from lrsearch.core.script_facts import LastRun, ScriptFacts, filled
from lrsearch.execution.scripts.guard import guarded
from lrsearch.execution.scripts.injection import answering, starter
from lrsearch.execution.scripts.processes import end_processes
from lrsearch.execution.scripts.stdin import standard_input

_GRACE_SECONDS = 3.0
_PASSED_ON = ("SIGINT", "SIGTERM", "SIGUSR1", "SIGUSR2", "SIGHUP")


def run_to_the_end(study: Study, facts: ScriptFacts, values: Values, root: Path) -> LastRun:
    """The exit code is as a shell would give it. Whatever the script leaves running is ended."""
    steps, began = [], time.monotonic()

    def answer(kind: str, content: dict[str, Any]) -> None:
        steps.append(content.get("step", 0))

    with guarded() as token, answering(token, answer) as port, ExitStack() as undo:
        factor = facts.hook_factor(values["lr"])
        settings = {"is_trial": False, "token": token, "port": port, "factor": factor}
        words, stdin = filled(revealed(study.command or ()), values), standard_input()
        scratch = Path(undo.enter_context(tempfile.TemporaryDirectory()))
        process = starter(words, root, scratch, settings, {}, stdin=stdin.for_launch(False))()
        undo.callback(process.wait)
        undo.callback(end_processes, token, grace=_GRACE_SECONDS)
        stdin.feed(process.stdin)

        def pass_on(number: int, _: object) -> None:
            if not (number == signal.SIGINT and _is_at_a_terminal()):
                process.send_signal(number)

        if threading.current_thread() is threading.main_thread():
            for number in (getattr(signal, name) for name in _PASSED_ON if hasattr(signal, name)):
                if signal.getsignal(number) != signal.SIG_IGN:  # as under nohup
                    undo.callback(signal.signal, number, signal.signal(number, pass_on))
        code = process.wait()
    return LastRun(
        128 - code if code < 0 else code, max(steps, default=None), time.monotonic() - began
    )


def _is_at_a_terminal() -> bool:
    """A terminal gives Ctrl-C to the script itself. A second one would cut its saving short."""
    try:
        with Path("/dev/tty").open() as terminal:
            return os.tcgetpgrp(terminal.fileno()) == os.getpgrp()
    except OSError:
        return os.name == "nt"
