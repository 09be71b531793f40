"""From a study and its origin to the plan of a run. Whatever can be refused is refused here."""

import uuid
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path

from lrsearch.config import imports
from lrsearch.config.source import StudySource
from lrsearch.config.study import Study
from lrsearch.controller import Controller, Parts
from lrsearch.core.protocols import Executor
from lrsearch.core.records import Objective, RunInfo
from lrsearch.core.schedule import Schedule
from lrsearch.engine.objectives import objectives_for
from lrsearch.engine.origin import New, Origin, inherited_from
from lrsearch.engine.setup import Setup, SetupRequest, open_setup


@dataclass(frozen=True)
class RunPlan:
    """A run that is ready to start. For each of its `objectives`, the best weights are kept.

    A run that follows a `schedule` keeps that one's last weights as its best. `base` is where the
    study's relative paths start.
    """

    origin: Origin
    setup: Setup
    controller: Controller
    info: RunInfo
    objectives: Mapping[str, Objective]
    schedule: Schedule | None
    base: Path

    @property
    def study(self) -> Study:
        return self.setup.study


@contextmanager
def plan_run(
    source: StudySource,
    origin: Origin = New(),  # noqa: B008 (it is frozen)
    fold: int | None = None,
    open_executor: Callable[..., Executor] | None = None,
) -> Iterator[RunPlan]:
    """Set up the training, and build the search for it. See `SetupRequest` for `open_executor`."""
    with source.locating(), imports.scope():
        request = SetupRequest.of(source, inherited_from(origin), fold, open_executor)
        inherited = request.inherited
        if not inherited.task:
            request.study.search.refuse_idle_keys()
        parts = Parts.of(request.study.search, source.base)  # first: its faults are quick to find
        with open_setup(request) as setup:
            study, known = setup.study, inherited.task.objective if inherited.task else None
            objectives = objectives_for(study, setup.columns, known)
            objective = objectives["best"]
            schedule = request.schedule.stretched(setup.clock) if request.schedule else None
            info = RunInfo(
                name=study.name,
                strategy=study.search.strategy,
                clock=setup.clock,
                objective=objective,
                start=setup.starts[0],
                bounds=setup.space.bounds,
                fold=fold,
                timing=setup.timing,
                extension=inherited.extension,
                is_open_ended=not study.epochs,
                root_keys=setup.space.root_keys,
                variants=setup.variants,
                uid=uuid.uuid4().hex[:8],
                created=datetime.now().astimezone().isoformat(timespec="seconds"),
                **setup.facts(),
            )
            controller = Controller(
                study,
                info,
                setup.space,
                setup.starts,
                parts,
                defaults=setup.optimizer_settings,
                recipe=schedule,
                may_screen=setup.may_screen(objective),
                has_valid_loss="valid_loss" in setup.columns,
                trials_only=not setup.forks_in_mid_run,
            )
            setup.check_candidates([candidate.values for candidate in controller.preview()])
            yield RunPlan(origin, setup, controller, info, objectives, schedule, source.base)
