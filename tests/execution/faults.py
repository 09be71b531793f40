"""Ways for a worker to go wrong. Workers import this, so it imports little."""

import os
import time
from pathlib import Path

import psutil

import lrsearch


class Fault(lrsearch.Callback):
    """Kills or hangs the process that trains `branch` at `step`, once or every time.

    `trace` is a file that gets a line for each time.
    """

    def __init__(self, trace, how, branch, step, event="batch", times=1):
        self.plan = Path(trace).resolve(), how, (event, branch, step), times

    def state_dict(self):
        return {}

    def on_batch_end(self, state):
        self._trigger("batch", state)

    def on_eval_batch_end(self, state):
        self._trigger("validation", state)

    def on_round_end(self, state):
        self._trigger("finalize", state)

    def _trigger(self, event, state):
        trace, how, when, times = self.plan
        if (event, state.branch, state.step) != when:
            return
        before = trace.read_text() if trace.exists() else ""
        if len(before.split()) >= times:
            return
        trace.write_text(f"{before}{os.getpid()}\n")
        if how == "kill":
            psutil.Process().kill()
        elif how == "raise":
            raise KeyError("the user's own")
        while trace.exists():
            time.sleep(0.1)
