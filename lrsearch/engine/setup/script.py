"""Setting up a study's `command`: a first launch shows what there is to plan trials from."""

import hashlib
import logging
import re
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from lrsearch.config.search import Bracket
from lrsearch.config.study import Study
from lrsearch.controller.space import Space
from lrsearch.core.envelope import Clock
from lrsearch.core.errors import DivergedError
from lrsearch.core.protocols import Executor
from lrsearch.core.records import Direction, RunInfo
from lrsearch.core.script import ScriptFacts
from lrsearch.core.words import counted, joined
from lrsearch.engine.setup.base import Setup, SetupRequest
from lrsearch.execution.scripts.executor import ScriptExecutor
from lrsearch.execution.scripts.survey import survey
from lrsearch.execution.scripts.trial import Launcher, open_launcher
from lrsearch.store.writer import RunWriter

log = logging.getLogger(__name__)

_FIRST_RATE = 1e-3
"""Where the search for {lr} starts, if the study gives no start and no range."""
_TRIALS_SHARE = 0.6
"""Of a run of 2,000 steps or more. A shorter one gets as many steps, up to `_MOST_SHARE`."""
_FEWEST_STEPS, _MOST_SHARE = 1200, 1.5
_WHOLE_RUNS, _MORE_FOR_EACH_VALUE = 7, 4
_RISING = re.compile(r"acc|auc|auroc|f1|iou|dice|bleu|rouge|psnr|reward|\br2|\bmap", re.IGNORECASE)


@dataclass(frozen=True, kw_only=True)
class ScriptSetup(Setup):
    """`assumed_direction` is the metric's, if it was read from its pattern and not given."""

    script: ScriptFacts
    launcher: Launcher
    assumed_direction: Direction | None

    def facts(self) -> dict[str, Any]:
        sources = source_hashes(self.script, self.launcher.workspace.root)
        return {"script": self.script, "notes": tuple(self._notes()), "fingerprint": sources}

    @contextmanager
    def executor(self, info: RunInfo, writer: RunWriter) -> Iterator[Executor]:
        self.launcher.workspace.protected.add(writer.folder.resolve())
        with closing(
            ScriptExecutor(self.launcher, self.script, self.assumed_direction)
        ) as executor:
            try:
                yield executor
            except DivergedError as error:
                raise executor.last_crash or error from None

    def _notes(self) -> Iterator[str]:
        script, study = self.script, self.study
        if len(script.optimizers) > 1:
            yield (
                f"The script has {len(script.optimizers)} optimizers ({joined(script.optimizers)}),"
                " and all are scaled alike."
                + ("" if study.metric else " If they work against each other, give --metric.")
            )
        if script.takes_whole_runs:
            yield "Each trial is a whole run of the script."
        elif script.steps_from == "nothing":
            yield (
                f"The run's length is not known, so trials are planned for {script.steps:,} steps. "
                "If it is much longer, give --steps for a better choice."
            )
        else:
            yield f"A run takes {counted(script.steps, 'step')}, as {script.steps_from} says."
        if study.metric:
            way = "higher" if study.direction == "max" else "lower"
            yield f"Trials are judged by the script's metric; {way} is better."
        else:
            yield "Trials are judged by the training loss, which cannot see overfitting."


@contextmanager
def open_script(request: SetupRequest) -> Iterator[ScriptSetup]:
    study, stored = request.study, request.inherited.task
    space = Space(study.search)
    with open_launcher(study, request.source.base) as launcher:
        if not (script := stored and stored.script):
            log.info("Starting the script once, to see its rate and its length.")
            rate = study.search.dimensions.get("lr")
            values = space.start({"lr": None if rate and not rate.gammas else _FIRST_RATE})
            given = {name: value for name, value in values.items() if name in study.placeholders}
            script = survey(launcher, given)
        assumed: Direction = "max" if _RISING.search(study.metric or "") else "min"
        every = script.metric_every or script.steps
        clock = Clock(max(1, round(script.steps / every)), every)
        yield ScriptSetup(
            study=_completed(request, script, clock, study.direction or assumed),
            clock=clock,
            space=space,
            starts=[space.start({"lr": script.own_rate})],
            columns=({} if script.takes_whole_runs else {"valid_loss": "min"})
            | ({"valid_metric": None} if study.metric else {}),
            forks_in_mid_run=False,
            script=script,
            launcher=launcher,
            assumed_direction=None if study.direction else assumed,
        )


def source_hashes(script: ScriptFacts, root: Path) -> dict[str, Any]:
    """By these, a run folder notices that the script has been edited."""

    def digest(path: Path) -> str:
        return hashlib.sha256(path.read_bytes()).hexdigest()[:12] if path.is_file() else "missing"

    return {f"the file {name}": digest(root / name) for name in script.sources}


def _completed(
    request: SetupRequest, script: ScriptFacts, clock: Clock, direction: Direction
) -> Study:
    """The study with the length, the monitor and the budget that follow from the script."""
    study, search, written = request.study, request.study.search, request.source.data.get("search")
    written = written if isinstance(written, dict) else {}
    if "bracket" not in written:  # wide strides, since each probe has to start a process
        search = search.model_copy(update={"bracket": Bracket(factor=4)})
    if not written.get("budget"):
        steps = max(_TRIALS_SHARE * clock.total, min(_MOST_SHARE * clock.total, _FEWEST_STEPS))
        runs = max(steps - script.steps_taken, steps / 2) / clock.total
        others = len(search.dimensions.keys() - {"lr"})
        runs = (
            _WHOLE_RUNS + _MORE_FOR_EACH_VALUE * others
            if script.takes_whole_runs
            else runs * (1 + others)
        )
        search = search.model_copy(update={"budget": float(int(1000 * (1 + runs)) / 1000)})
    monitor = "valid_metric" if study.metric else "valid_loss"
    update = {"epochs": clock.epochs, "monitor": monitor, "direction": direction, "search": search}
    return study.model_copy(update=update)
