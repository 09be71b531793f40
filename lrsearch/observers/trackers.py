"""The trackers that a study asks for."""

from pathlib import Path

from lrsearch.config.study import Study
from lrsearch.core.protocols import Observer
from lrsearch.observers.trials import OptunaMirror


def build_trackers(study: Study, base: Path) -> list[Observer]:
    return [OptunaMirror(), *([OptunaMirror(study.storage)] if study.storage else [])]
