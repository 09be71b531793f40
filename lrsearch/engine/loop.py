"""One process's share of a run: take up the folder, play rounds, and leave it in order."""

import logging
import time
import traceback
from collections.abc import Sequence
from contextlib import closing, suppress
from dataclasses import replace
from pathlib import Path

from lrsearch.analysis.summary import summarize
from lrsearch.core.errors import InputError, RunError
from lrsearch.core.protocols import Export, Observer, RunStart, Snapshot
from lrsearch.core.records import Status
from lrsearch.engine.checkpoints import CheckpointSelector
from lrsearch.engine.finishing import finish
from lrsearch.engine.preparation import Prepared
from lrsearch.engine.ranks import executor_for
from lrsearch.engine.resume_check import check_same_run, manifest_for
from lrsearch.engine.rounds import Crew, Driver, OutdatedError, Resumption
from lrsearch.engine.stopping import Interrupted, Stopper, StopRequested
from lrsearch.store import layout
from lrsearch.store.layout import Progress
from lrsearch.store.reader import StoredRun, is_run
from lrsearch.store.writer import RunWriter
from lrsearch.tracking.group import Observers
from lrsearch.tracking.log import RunLog
from lrsearch.training.nested import to_host
from lrsearch.training.updater import load_optimizer

log = logging.getLogger(__name__)

_ENDINGS = {"patience": "patience ran out", "callback": "a callback stopped the run"}


class Session:
    """Raises `Interrupted` after a signal, and the error itself after one. Either can be resumed.

    With `probes_only`, the run ends when its start has been bracketed.
    """

    def __init__(
        self,
        run: Prepared,
        folder: Path,
        observers: Sequence[Observer],
        stopper: Stopper,
        probes_only: bool = False,
    ) -> None:
        self._run, self._folder, self._stopper = run, folder, stopper
        self._probes_only = probes_only
        self._log = RunLog()
        self._observer = Observers([*observers, self._log])
        self._began = time.monotonic()

    def conduct(self, initial: Export | None = None) -> None:
        """Run until the search is over or stopped. A new run starts from `initial`, if given."""
        writer = RunWriter(self._folder, self._observer.folder_changed)
        with closing(writer), self._stopper.listening():
            stored = self._begin(writer, initial)
            self._began -= summarize(stored)["seconds"]
            try:
                self._announce(stored)
                self._play(writer, stored)
                self._finish(writer)
            except StopRequested:
                writer.end(self._progress("interrupted", self._stopper.reason or ""))
            except BaseException as error:
                self._abandon(writer, error)
            finally:
                self._observer.run_ended(summarize(StoredRun.read(self._folder)))
        if self._stopper.signal and StoredRun.read(self._folder).progress.status != "finished":
            raise Interrupted

    def _begin(self, writer: RunWriter, initial: Export | None) -> StoredRun:
        task = self._run.job.task
        stored = StoredRun.read(self._folder) if is_run(self._folder) else None
        if stored:
            check_same_run(self._run, stored)
            # The caller's model may have been made anew, with other random weights.
            has_parents = any(commit.round.phase == "train" for commit in stored.commits[:-1])
            if stored.manifest.initial is not None and (stored.manifest.frozen or not has_parents):
                initial = stored.export("initial")
        if initial:
            task.model.load_state_dict(initial["model"])
            load_optimizer(task.optimizer, initial["optimizer"])
        state = {"model": dict(task.model.state_dict()), "optimizer": task.optimizer.state_dict()}
        return writer.begin(manifest_for(self._run, self._folder, stored), to_host(state))

    def _announce(self, stored: StoredRun) -> None:
        info, rounds = stored.info, [commit.round for commit in stored.commits]
        self._observer.run_started(
            RunStart(self._folder, info, stored.study, rounds, self._run.sample)
        )
        device, precision, clock = info.choices["device"], info.choices["precision"], info.clock
        log.info(
            f"{info.name}: {info.strategy}, {clock.epochs} epochs of {clock.steps_per_epoch} "
            f"steps, into {self._folder}"
        )
        log.info("Training on %s in %s: %s.", device.value, precision.value, precision.reason)
        for note in info.about.get("notes", ()):
            log.info("%s", note)
        if stored.rounds:
            log.info("Resuming in round %d.", len(rounds) + 1)

    def _play(self, writer: RunWriter, stored: StoredRun) -> None:
        run, controller = self._run, self._run.controller
        for commit in stored.commits:
            controller.history.add(commit.round)
        parents, resumed = _parents(stored), _resumption(stored)
        with closing(executor_for(run)) as executor:
            keeper = CheckpointSelector(run, dict(stored.marks))
            crew = Crew(run, executor, writer, keeper, self._observer, self._stopper)
            while (plan := controller.plan()) and not (self._probes_only and plan.phase == "train"):
                driver = Driver(crew, plan, parents, resumed)
                try:
                    round, parents = driver.play()
                except OutdatedError:
                    log.warning("The round's candidates have changed, so it starts again.")
                    driver.abandon()
                    keeper.marks = dict(stored.commits[-1].marks) if stored.commits else {}
                    continue
                finally:
                    resumed = None
                controller.history.add(round)
                keeper.settle(controller.history.rounds)
                writer.commit(round, parents, dict(keeper.marks), keeper.hand_over())
                self._observer.round_ended(round)

    def _finish(self, writer: RunWriter) -> None:
        writer.flush()
        if self._probes_only:
            writer.end(self._progress("interrupted", "only the probes were asked for"))
            return
        stored = StoredRun.read(self._folder)
        results, average = finish(self._run, stored)
        stop = next((round.stop for round in stored.rounds[-2:] if round.stop), "")
        progress = self._progress("finished", _ENDINGS.get(stop, "all epochs are done"))
        writer.end(replace(progress, results=results), average)

    def _abandon(self, writer: RunWriter, error: BaseException) -> None:
        """Say in the folder how the run ended, as far as it can still be written to, and raise."""
        # A signal to the whole process group also ends loader workers, which surfaces as an error.
        is_interrupt = isinstance(error, KeyboardInterrupt) or bool(self._stopper.signal)
        if is_interrupt:
            progress = self._progress("interrupted", self._stopper.reason or "stopped by Ctrl-C")
        else:
            self._log.write("".join(traceback.format_exception(error)))
            kind = "" if isinstance(error, RunError | InputError) else f"{type(error).__name__}: "
            progress = self._progress("failed", f"{kind}{error}")
        with suppress(RunError):
            writer.flush()
        with suppress(RunError):
            writer.end(progress)
        raise Interrupted if is_interrupt else error

    def _progress(self, status: Status, reason: str) -> Progress:
        rounds = len(self._run.controller.history.rounds)
        return Progress(status, reason, time.monotonic() - self._began, rounds)


def _parents(stored: StoredRun) -> dict[int, Snapshot]:
    if not stored.commits or (last := stored.commits[-1].round).phase == "probe":
        return {}
    return {id: stored.checkpoint(layout.snapshot_name(id, last.end)) for id in last.survivors}


def _resumption(stored: StoredRun) -> Resumption | None:
    if (record := stored.open_round) is None:
        return None
    names = {id: layout.snapshot_name(id, step, record.serial) for id, step in record.live.items()}
    return Resumption(record, {id: stored.checkpoint(name) for id, name in names.items()})
