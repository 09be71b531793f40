"""One run, from top to bottom: begin or resume; play and commit each round; finish."""

import logging
import time
import traceback
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from dataclasses import replace
from pathlib import Path

from lrsearch.analysis import summarize
from lrsearch.config.secrets import scrub
from lrsearch.core.errors import InputError, RunError
from lrsearch.core.protocols import Executor, Observer, RunStart
from lrsearch.core.records import Status
from lrsearch.core.words import run_length
from lrsearch.engine import resuming
from lrsearch.engine.loop.rounds import RoundPlayer
from lrsearch.engine.loop.saved_rounds import OutdatedError
from lrsearch.engine.plan import RunPlan
from lrsearch.engine.stopping import Interrupted, Stopper, StopRequested
from lrsearch.store.layout import Progress
from lrsearch.store.reader import StoredRun
from lrsearch.store.writer import RunWriter
from lrsearch.tracking import Observers, RunLog

log = logging.getLogger(__name__)

_ENDINGS = {"patience": "patience ran out", "callback": "a callback stopped the run"}


class Engine:
    """Owns the run folder while a run goes on. However the run ends, it can be resumed."""

    def __init__(
        self, plan: RunPlan, folder: Path, observers: Sequence[Observer], stopper: Stopper
    ) -> None:
        self._plan, self._folder, self._stopper, self._log = plan, folder, stopper, RunLog()
        self._observer = Observers([*observers, self._log])
        self._began = time.monotonic()

    def run(self, probes_only: bool = False) -> None:
        """Search until the run is over or stopped. Raises `Interrupted` after a signal."""
        plan, setup, controller = self._plan, self._plan.setup, self._plan.controller
        writer = RunWriter(self._folder, self._observer.folder_changed)
        with closing(writer), self._stopper.listening():
            stored = resuming.begin(plan, writer)
            for commit in stored.commits:
                controller.history.add(commit.round)
            self._began -= summarize(stored)["seconds"]
            setup.stopwatch.reset(stored.time_split)
            with self._recording_a_stop(writer):
                self._announce(stored)
                with setup.executor(stored.info, writer) as executor:
                    self._play(stored, executor, writer, probes_only)
                    if probes_only:
                        writer.end(self._progress("interrupted", "only the probes were asked for"))
                        return
                    writer.flush()
                    stored = StoredRun.read(self._folder)
                    with setup.stopwatch.on("validation"):
                        results, average = setup.final_scores(stored, executor)
                setup.finish(stored)  # only now is there room for it on the device
                writer.end(replace(self._ending(stored), results=results), average)

    def _play(
        self, stored: StoredRun, executor: Executor, writer: RunWriter, probes_only: bool
    ) -> None:
        controller = self._plan.controller
        player = RoundPlayer(self._plan, stored, executor, writer, self._observer, self._stopper)
        while (round := controller.next_round()) and not (probes_only and round.phase == "train"):
            try:
                decided = player.play(round)
            except OutdatedError:
                log.warning("The round's candidates have changed, so it starts again.")
                continue
            controller.history.add(decided)
            player.commit(controller.history.rounds)
            self._observer.round_ended(decided)

    def _announce(self, stored: StoredRun) -> None:
        info, rounds = stored.info, [commit.round for commit in stored.commits]
        setup = self._plan.setup
        self._observer.run_started(
            RunStart(self._folder, info, stored.study, rounds, setup.sample, setup.stopwatch)
        )
        plan = "trials" if info.script else f"{run_length(info)} with the {info.strategy} strategy"
        log.info("%s: %s. The run folder is %s.", info.name, plan, self._folder)
        if (device := info.choices.get("device")) and (precision := info.choices.get("precision")):
            log.info("Training on %s in %s: %s.", device.value, precision.value, precision.reason)
        for note in info.notes:
            is_warning = note.startswith("Warning: ")
            (log.warning if is_warning else log.info)("%s", note.removeprefix("Warning: "))
        if stored.rounds:
            log.info("Resuming in round %d.", len(rounds) + 1)

    def _ending(self, stored: StoredRun) -> Progress:
        stop = next((round.stop for round in stored.rounds[-2:] if round.stop), "")
        reason = _ENDINGS.get(
            stop, "all epochs are done" if self._plan.study.epochs else "the budget is spent"
        )
        if stop == "patience" and not self._plan.study.search.patience:
            reason = "the monitor had stopped improving"
        if (best := stored.marks.get("best")) and not best.step:
            reason = "training never beat the starting weights"
            log.warning("Training never beat the starting weights, so those are the result.")
        return self._progress("finished", reason)

    @contextmanager
    def _recording_a_stop(self, writer: RunWriter) -> Iterator[None]:
        """If the run stops early, say why in the folder. Observers hear of every ending."""
        stopper = self._stopper
        try:
            yield
        except StopRequested:
            writer.end(self._progress("interrupted", stopper.reason or ""))
        except BaseException as error:
            # A signal to the whole process group also ends loader workers, which raises an error.
            if is_interrupt := isinstance(error, KeyboardInterrupt) or bool(stopper.signal):
                progress = self._progress("interrupted", stopper.reason or "stopped by Ctrl-C")
            else:
                self._log.write("".join(traceback.format_exception(error)))
                is_ours = isinstance(error, RunError | InputError)
                kind = "" if is_ours else f"{type(error).__name__}: "
                progress = self._progress("failed", scrub(f"{kind}{error}"))
            for write in (writer.flush, lambda: writer.end(progress)):
                with suppress(RunError):  # the folder itself may be what failed
                    write()
            if is_interrupt:
                raise Interrupted from None
            raise
        finally:
            summary = summarize(StoredRun.read(self._folder))
            self._observer.run_ended(summary)
        if stopper.signal and summary["status"] != "finished":
            raise Interrupted

    def _progress(self, status: Status, reason: str) -> Progress:
        rounds = len(self._plan.controller.history.rounds)
        seconds, split = time.monotonic() - self._began, self._plan.setup.stopwatch.read()
        return Progress(status, reason, seconds, rounds, time_split=split)
