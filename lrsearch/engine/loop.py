"""One run, from top to bottom: set up or resume, plan, play, commit, finish."""

import logging
import time
import traceback
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from dataclasses import replace
from pathlib import Path

from lrsearch.analysis.summary import summarize
from lrsearch.config.secrets import scrub
from lrsearch.core.errors import InputError, RunError
from lrsearch.core.protocols import Executor, Export, Observer, RunStart
from lrsearch.core.records import Status
from lrsearch.engine.finishing import call_run_end, final_scores
from lrsearch.engine.preparation import PreparedRun
from lrsearch.engine.resume_check import check_same_run, manifest_for
from lrsearch.engine.rounds import RoundPlayer
from lrsearch.engine.saved_rounds import OutdatedError
from lrsearch.engine.staleness import (
    code_differences,
    first_step,
    other_code,
    revised,
    start_from,
    take_over_start,
)
from lrsearch.engine.stopping import Interrupted, Stopper, StopRequested
from lrsearch.execution.pool import PoolExecutor
from lrsearch.execution.quarantine import quarantining, unstacked_if_listed
from lrsearch.store.layout import Progress
from lrsearch.store.reader import StoredRun, is_run
from lrsearch.store.resumable import newest_intact
from lrsearch.store.writer import RunWriter
from lrsearch.tracking import wording
from lrsearch.tracking.log import RunLog
from lrsearch.tracking.observers import Observers
from lrsearch.training.state import initial_state

log = logging.getLogger(__name__)

OpenExecutor = Callable[[PreparedRun], Executor]
_ENDINGS = {"patience": "patience ran out", "callback": "a callback stopped the run"}


class Engine:
    """Owns the run folder while a run goes on. However the run ends, it can be resumed."""

    def __init__(
        self,
        run: PreparedRun,
        folder: Path,
        open_executor: OpenExecutor,
        observers: Sequence[Observer],
        stopper: Stopper,
    ) -> None:
        self._run, self._folder, self._open_executor = run, folder, open_executor
        self._stopper, self._log = stopper, RunLog()
        self._observer = Observers([*observers, self._log])
        self._began = time.monotonic()

    def run(self, initial: Export | None = None, probes_only: bool = False) -> None:
        """Search until the run is over or stopped. Raises `Interrupted` after a signal.

        A new run starts from `initial`, if that is given, and else from the task's own state.
        """
        run, controller = self._run, self._run.controller
        writer = RunWriter(self._folder, self._observer.folder_changed)
        with closing(writer), self._stopper.listening():
            stored = self._set_up(writer, initial)
            with self._recording_a_stop(writer):
                self._announce(stored)
                with self._executor() as executor:
                    player = RoundPlayer(
                        run, stored, executor, writer, self._observer, self._stopper
                    )
                    while round := controller.next_round():
                        if probes_only and round.plan.phase == "train":
                            break
                        try:
                            decided = player.play(round)
                        except OutdatedError:
                            log.warning("The round's candidates have changed, so it starts again.")
                            continue
                        controller.history.add(decided)
                        player.commit(controller.history.rounds)
                        self._observer.round_ended(decided)
                    if probes_only:
                        writer.end(self._progress("interrupted", "only the probes were asked for"))
                        return
                    writer.flush()
                    stored = StoredRun.read(self._folder)
                    with run.job.stopwatch.on("validation"):
                        results, average = final_scores(run, stored, executor)
                call_run_end(run, stored)  # only now is there room for it on the device
                writer.end(replace(self._ending(stored), results=results), average)

    @contextmanager
    def _executor(self) -> Iterator[Executor]:
        run = replace(self._run, job=unstacked_if_listed(self._run.job, self._folder))
        with closing(self._open_executor(run)) as executor:
            if isinstance(executor, PoolExecutor):  # it replaces a worker whose device is lost
                yield executor
                return
            with quarantining(executor, self._folder, run.job.runtime) as guarded:
                yield guarded

    def _set_up(self, writer: RunWriter, initial: Export | None) -> StoredRun:
        """Start the folder, or take up the run that it holds."""
        run, task = self._run, self._run.job.task
        stored = StoredRun.read(self._folder) if is_run(self._folder) else None
        if stored:
            check_same_run(run, stored)
            stored = newest_intact(stored)
            take_over_start(run, stored, initial)
        elif initial:
            start_from(run.job.task, initial)
        step = first_step(run.job, run.batch_source)
        if stored and (found := code_differences(run, stored, step)):
            if stored.progress.status == "finished":
                raise other_code(stored, found)
            stored = revised(run, stored, found)
            writer.revise(stored)
        manifest = manifest_for(run, self._folder, stored, step)
        stored = writer.begin(manifest, initial_state(task), stored)
        for commit in stored.commits:
            run.controller.history.add(commit.round)
        self._began -= summarize(stored)["seconds"]
        run.job.stopwatch.reset(stored.time_split)
        return stored

    def _announce(self, stored: StoredRun) -> None:
        info, rounds = stored.info, [commit.round for commit in stored.commits]
        self._observer.run_started(
            RunStart(
                self._folder, info, stored.study, rounds, self._run.sample, self._run.job.stopwatch
            )
        )
        device, precision = info.choices["device"], info.choices["precision"]
        log.info(f"{info.name}: {info.strategy}, {wording.length(info)}, into {self._folder}")
        log.info("Training on %s in %s: %s.", device.value, precision.value, precision.reason)
        for note in info.about.get("notes", ()):
            is_warning = note.startswith("Warning: ")
            (log.warning if is_warning else log.info)("%s", note.removeprefix("Warning: "))
        if stored.rounds:
            log.info("Resuming in round %d.", len(rounds) + 1)

    def _ending(self, stored: StoredRun) -> Progress:
        stop = next((round.stop for round in stored.rounds[-2:] if round.stop), "")
        reason = _ENDINGS.get(
            stop, "all epochs are done" if self._run.study.epochs else "the budget is spent"
        )
        if stop == "patience" and not self._run.study.search.patience:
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
        rounds = len(self._run.controller.history.rounds)
        seconds, split = time.monotonic() - self._began, self._run.job.stopwatch.read()
        return Progress(status, reason, seconds, rounds, time_split=split)
