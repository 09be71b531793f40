"""One trial, as lrsearch sees it: a launch of the command that stops at the steps it is told to."""

import os
import subprocess
import tempfile
import threading
import time
from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from lrsearch.config.secrets import revealed
from lrsearch.config.study import Study
from lrsearch.core.errors import InputError
from lrsearch.core.records import Values
from lrsearch.core.script_facts import filled
from lrsearch.core.words import duration, joined
from lrsearch.execution.scripts.guard import guarded, trials_folder
from lrsearch.execution.scripts.injection import answering, refuse_unhooked, starter
from lrsearch.execution.scripts.output import TrialOutput
from lrsearch.execution.scripts.stdin import standard_input
from lrsearch.execution.scripts.traces.workspace import Workspace

_VARIABLES = {
    "PYTHONUNBUFFERED": "1",
    "PYTHONIOENCODING": "utf-8",
    "MPLBACKEND": "agg",
    "WANDB_MODE": "disabled",
    "SWANLAB_MODE": "disabled",
    "NEPTUNE_MODE": "offline",
    "COMET_START_ONLINE": "0",
    "COMET_MODE": "offline",
    "CLEARML_OFFLINE_MODE": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
}
_ELSEWHERE = ("docker", "podman", "apptainer", "singularity", "ssh", "sbatch", "srun", "kubectl")
"""These run a program where neither the hook nor the journal would reach it."""
_POLL_SECONDS = 0.02


@dataclass(frozen=True)
class Launcher:
    """Starts the trials of a study's command."""

    study: Study
    workspace: Workspace

    @contextmanager
    def trial(self, values: Values, **settings: Any) -> Iterator["Trial"]:
        """`values` fill the command's placeholders. `settings` are the hook's."""
        workspace, study = self.workspace, self.study
        trial = Trial(workspace, TrialOutput(workspace.folder / "output", study.metric))
        variables = _VARIABLES | {
            "PYTHONHASHSEED": os.environ.get("PYTHONHASHSEED", str(study.seed % 2**32)),
            "MLFLOW_TRACKING_URI": f"sqlite:///{tempfile.gettempdir()}/{workspace.token}.db",
        }
        words = filled(revealed(study.command or ()), values)
        with ExitStack() as stack:
            settings = {
                "is_trial": True,
                "token": workspace.token,
                "port": stack.enter_context(answering(workspace.token, trial.answer)),
                "announces": not workspace.is_held_by_the_kernel,
                "allowed": study.allow,
                "seed": study.seed,
                "seeds": {},
                "peaks": [],
                "reads_since": None,
                **settings,
            }
            stack.callback(trial.release)
            options = {
                "stdin": standard_input().for_launch(is_trial=True),
                "stdout": stack.enter_context(trial.output.path.open("wb")),
                "stderr": subprocess.STDOUT,
                "start_new_session": True,  # Ctrl-C is for lrsearch, which ends the trial
            }
            start = starter(words, workspace.root, workspace.folder, settings, variables, **options)
            trial.process = stack.enter_context(workspace.running(start))
            standard_input().feed(trial.process.stdin)
            yield trial


@contextmanager
def open_launcher(study: Study, root: Path) -> Iterator[Launcher]:
    program = Path((study.command or ("",))[0]).stem
    if program in _ELSEWHERE:
        raise InputError(
            f"{program} would run the script where lrsearch can neither steer a trial nor undo "
            f"it. Put lrsearch inside: {program} ... lrsearch tune -- python train.py"
        )
    root = root.resolve()
    with guarded(root) as token, trials_folder(root, token) as folder:
        workspace = Workspace(root, folder, token, study.allow)
        try:
            yield Launcher(study, workspace)
        finally:
            workspace.journal.undo()


class Trial:
    """Each rank stops after its first step, and then wherever `order` says.

    Attributes:
        step: How far it has come.
        losses: One for each step, averaged over the ranks; None where there was no `backward`.
        stop: What the first rank has told of its last stop.
        heard: Its other messages, by their kind.
    """

    process: "subprocess.Popen[bytes]"

    def __init__(self, workspace: Workspace, output: TrialOutput) -> None:
        self._workspace, self.output = workspace, output
        self.step = 0
        self.losses: list[float | None] = []
        self.stop: dict[str, Any] = {}
        self.heard: dict[str, list[dict[str, Any]]] = defaultdict(list)
        self._orders: list[Mapping[str, Any]] = []
        self._stops: dict[int, list[dict[str, Any]]] = defaultdict(list)
        self._stops_taken, self._is_over = 0, False
        self._changed, self._rank = threading.Condition(), threading.local()
        self._heard_at = time.monotonic()

    @property
    def is_stopped(self) -> bool:
        return self._stops_taken > len(self._orders)

    @property
    def exit_code(self) -> int | None:
        return self.process.returncode

    @property
    def seconds_waited(self) -> float:
        return time.monotonic() - self._heard_at

    def order(self, until: float, *actions: str) -> None:
        """Go on to a step, after the `actions`, which are methods of the injected `TrialHook`."""
        with self._changed:
            self._orders.append({"until": until, "actions": actions})
            self._heard_at = time.monotonic()
            self._changed.notify_all()

    def wait(self, seconds: float) -> bool:
        """Whether it has stopped or ended within that time."""
        deadline = time.monotonic() + seconds
        while not self.is_stopped:
            has_ended = self.process.poll() is not None
            with self._changed:
                if self._changed.wait_for(
                    self._all_have_stopped, 0 if has_ended else _POLL_SECONDS
                ):
                    self._take_stop()
            self._raise_any_refusal()
            if not (self.step or has_ended):
                refuse_unhooked(self.process.pid)
            if has_ended:
                self.step = max([self.step, *(each["step"] for each in self.heard["end"])])
                return True
            if time.monotonic() > deadline:
                break
        return self.is_stopped

    def error(self, problem: str) -> InputError:
        """An error that ends with the script's output."""
        if hosts := sorted({each["host"] for each in self.heard["dropped"]}):
            problem += f" What it sent to {joined(hosts)} was held back; --allow HOST lets it out."
        tail = self.output.tail()
        if "EOFError" in tail:
            problem += " A trial cannot ask at the terminal, so pipe its answers into lrsearch."
        return InputError(problem + tail)

    def crash(self) -> InputError:
        when = f"after step {self.step}" if self.step else "before its first step"
        return self.error(f"The script has exited with code {self.exit_code} {when}.")

    def missing_metric(self) -> InputError:
        until = f"{self.step:,} steps (--steps sets how long it waits)" if self.is_stopped else ""
        return self.error(
            f"--metric has found no number in the output of {until or 'a whole run'}."
        )

    def silence(self, seconds: float) -> InputError:
        return self.error(
            f"The script has taken no optimizer step in {duration(seconds)}. If it needs longer, "
            "raise --timeout."
        )

    def answer(self, kind: str, content: dict[str, Any]) -> Any:
        if kind == "change":
            is_allowed = self._workspace.may_change(content["how"], content["paths"])
        elif kind == "stop":
            return self._next_order(content)
        elif kind == "alive":
            self._heard_at, is_allowed = time.monotonic(), True
        else:
            self.heard[kind].append(content)
            is_allowed = kind != "refusal"
        with self._changed:
            self._changed.wait_for(lambda: is_allowed or self._is_over)
        return None

    def release(self) -> None:
        """End the threads that its processes were waiting on."""
        with self._changed:
            self._is_over = True
            self._changed.notify_all()

    def _next_order(self, stop: dict[str, Any]) -> Any:
        number = self._rank.stops = getattr(self._rank, "stops", -1) + 1
        with self._changed:
            self._stops[number].append(stop)
            self._changed.notify_all()
            self._changed.wait_for(lambda: self._is_over or number < len(self._orders))
            return None if self._is_over else self._orders[number]

    def _all_have_stopped(self) -> bool:
        stops = self._stops[self._stops_taken]
        return bool(stops) and len(stops) >= stops[0]["ranks"]

    def _take_stop(self) -> None:
        stops = self._stops.pop(self._stops_taken)
        self.stop, self.step = stops[0], stops[0]["step"]
        for losses in zip(*(stop["losses"] for stop in stops[: self.stop["ranks"]]), strict=False):
            known = sorted(loss for loss in losses if loss is not None)
            self.losses.append(sum(known) / len(known) if known else None)
        self._stops_taken += 1

    def _raise_any_refusal(self) -> None:
        for reason in (self._workspace.refusal, *(r["reason"] for r in self.heard["refusal"])):
            if reason:
                raise InputError(reason)
