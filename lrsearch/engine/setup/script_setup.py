"""Setting up a study's `command`: a first launch shows what there is to plan trials from."""

import hashlib
import logging
import math
import re
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from lrsearch.config.resolved import differences, resolved
from lrsearch.config.source import StudySource
from lrsearch.config.study import Study
from lrsearch.controller.space import Space
from lrsearch.core.envelope import Clock
from lrsearch.core.errors import DivergedError
from lrsearch.core.protocols import Executor
from lrsearch.core.records import Columns, RunInfo
from lrsearch.core.script_facts import ScriptFacts
from lrsearch.core.words import counted, joined
from lrsearch.engine.setup.base import Setup, SetupRequest
from lrsearch.execution.scripts.executor import ScriptExecutor
from lrsearch.execution.scripts.survey import survey
from lrsearch.execution.scripts.trial import Launcher, open_launcher
from lrsearch.store.reader import StoredRun
from lrsearch.store.writer import RunWriter

log = logging.getLogger(__name__)

_FIRST_RATE = 1e-3
"""Where the search for {lr} starts, if the study gives no start and no range."""
_TRIALS_SHARE = 0.6
"""Of a run of 2,000 steps or more. A shorter one gets as many steps, within the limits below."""
_USUAL_STEPS, _FEWEST_STEPS, _MOST_SHARE = 1200, 140, 2.0
_WHOLE_RUNS, _MORE_FOR_EACH_VALUE = 7, 4
_RISING = re.compile(r"acc|auc|auroc|f1|iou|dice|bleu|rouge|psnr|reward|\br2|\bmap", re.IGNORECASE)
"""A metric so named is first taken to rise. The first trial that reads it checks that."""


@dataclass(frozen=True, kw_only=True)
class ScriptSetup(Setup):
    script: ScriptFacts
    launcher: Launcher

    def facts(self) -> dict[str, Any]:
        sources = _source_hashes(self.script, self.launcher.workspace.root)
        return {"script": self.script, "notes": tuple(self._notes()), "fingerprint": sources}

    @contextmanager
    def executor(self, info: RunInfo, writer: RunWriter) -> Iterator[Executor]:
        self.launcher.workspace.protected.add(writer.folder.resolve())
        assumed = None if self.launcher.study.direction else self.study.direction
        with closing(ScriptExecutor(self.launcher, self.script, assumed)) as executor:
            try:
                yield executor
            except DivergedError as error:
                raise executor.last_crash or error from None

    def _notes(self) -> Iterator[str]:
        script, study = self.script, self.study
        if len(script.optimizers) > 1:
            kinds = joined(dict.fromkeys(script.optimizers))
            yield (
                f"The script has {len(script.optimizers)} optimizers ({kinds}),"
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
            source = "" if study.steps == script.steps else f", as {script.steps_from} shows"
            yield f"A run takes {counted(script.steps, 'step')}{source}."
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
        columns: Columns = {"valid_metric": None} if study.metric else {}
        yield ScriptSetup(
            study=_completed(request.source, script),
            clock=_clock(script),
            space=space,
            starts=[space.start({"lr": script.own_rate})],
            columns=columns if script.takes_whole_runs else {"valid_loss": "min", **columns},
            forks_in_mid_run=False,
            script=script,
            launcher=launcher,
        )


def is_run_of(source: StudySource, stored: StoredRun) -> bool:
    """Whether a folder holds the trials of this study, and of its script as it is now."""
    if not (script := stored.info.script):
        return False
    is_edited = _source_hashes(script, source.base).items() - stored.info.fingerprint.items()
    return not is_edited and not any(
        differences(stored.study, resolved(_completed(source, script)))
    )


def _source_hashes(script: ScriptFacts, root: Path) -> dict[str, Any]:
    def digest(path: Path) -> str:
        return hashlib.sha256(path.read_bytes()).hexdigest()[:12] if path.is_file() else "missing"

    return {f"the file {name}": digest(root / name) for name in script.sources}


def _clock(script: ScriptFacts) -> Clock:
    """An epoch is the time between two of the script's validations, or else the whole run."""
    every = script.metric_every or script.steps
    return Clock(max(1, round(script.steps / every)), every)


def _completed(source: StudySource, script: ScriptFacts) -> Study:
    """The study with the length, the monitor and the budget that follow from the script."""
    study, written = source.validate(), source.data.get("search")
    search = study.search
    if not (isinstance(written, dict) and written.get("budget")):
        search = search.model_copy(update={"budget": _budget(study, script)})
    return study.model_copy(
        update={
            "epochs": _clock(script).epochs,
            "monitor": "valid_metric" if study.metric else "valid_loss",
            "direction": study.direction
            or ("max" if _RISING.search(study.metric or "") else "min"),
            "search": search,
        }
    )


def _budget(study: Study, script: ScriptFacts) -> float:
    """In runs, with the last one."""
    others = len(study.search.dimensions.keys() - {"lr"})
    if script.takes_whole_runs:
        return 1.0 + _WHOLE_RUNS + _MORE_FOR_EACH_VALUE * others
    for_a_short_run = max(_FEWEST_STEPS, min(_MOST_SHARE * script.steps, _USUAL_STEPS))
    steps = max(_TRIALS_SHARE * script.steps - script.steps_taken, script.steps / 3)
    if _TRIALS_SHARE * script.steps < _USUAL_STEPS:
        steps = max(steps, for_a_short_run)
    steps *= 1 + others
    return 1 + math.floor(1000 * steps / _clock(script).total) / 1000
