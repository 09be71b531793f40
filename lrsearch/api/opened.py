"""A stored run, with whatever the caller has given to rebuild its model."""

from __future__ import annotations

from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from lrsearch.config.resolved import needs_python
from lrsearch.config.search import without_search
from lrsearch.config.source import StudySource
from lrsearch.config.study import TASK_KEYS, Study
from lrsearch.config.tracking import TrackingSettings
from lrsearch.config.variant_keys import varied
from lrsearch.core.errors import InputError
from lrsearch.core.protocols import Export
from lrsearch.core.script_facts import refuse_a_script
from lrsearch.store.files import DamagedError
from lrsearch.store.reader import StoredRun

if TYPE_CHECKING:
    from torch import nn

    from lrsearch.task import Task

_PER_LAUNCH_KEYS = ("device", "workers", "devices", "cluster", "max_time")


@dataclass(frozen=True)
class OpenedRun:
    """`source` is there if this process has just run the study. With it, or with `trust`, the
    code that the study names may be run."""

    stored: StoredRun
    source: StudySource | None = None
    task: Task | None = None
    model: nn.Module | None = None
    trust: bool = False

    def refuse_a_script(self) -> None:
        refuse_a_script(self.stored.info.script, self.stored.folder, "That")

    def trusted(self, trust: bool) -> OpenedRun:
        return replace(self, trust=trust or self.trust)

    @property
    def code_folder(self) -> Path | None:
        """Where the code that the study names is. None if that code may not be run."""
        if self.source:
            return self.source.base
        return self._study_dir() if self.trust else None

    def export(self, weights: str) -> Export:
        """The weights with this label, and what was kept with them."""
        self.refuse_a_script()
        try:
            return self.stored.export(weights)
        except DamagedError:
            # A run that is still going may have replaced the checkpoint since it was read.
            if (newer := StoredRun.read(self.stored.folder)).rounds == self.stored.rounds:
                raise
            return newer.export(weights)

    def variant(self, weights: str) -> tuple[Study, dict[str, Any]]:
        """The study that trained these weights, and what the run recorded about its data."""
        info, values = self.stored.info, self.stored.values_of(weights)
        study = varied(self.source_to_rerun().validate(), info.variant_of(values))
        return study, info.about_of(values)

    def source_to_rerun(self, task: Any = None) -> StudySource:
        """The run's study, to be run again: on this machine, without its search and trackers."""
        source = self.source_to_continue(task)
        space = (
            self.source.validate().search.space
            if self.source
            else source.data["search"].get("space")
        )
        return replace(source, data={**source.data, "search": without_search(space)})

    def source_to_continue(self, task: Any = None) -> StudySource:
        """The same with its search, less whatever came from Python and is no longer at hand."""
        self.refuse_a_script()
        if self.source:
            brought = {key: self.stored.study[key] for key in TASK_KEYS}
            data, base = brought | dict(self.source.data), self.source.base
        else:
            data, base = dict(self.stored.manifest.study), self._study_dir()
            search = dict(data["search"])
            if isinstance(space := search["space"], dict):
                search["space"] = {
                    n: d for n, d in space.items() if isinstance(d, dict) and not needs_python(d)
                }
            data["search"] = {k: v for k, v in search.items() if not needs_python(v)}
        data["epochs"] = data.get("epochs") or self.stored.clock.epochs
        if (task := task or (None if self.source else self.task)) is not None:
            data["task"] = task
        if needs_python(data.get("task")):
            raise InputError(
                f"{self.stored.folder} was made from Python objects, which a folder cannot hold. "
                "Pass them again as task=lrsearch.Task(...), or name a study file."
            )
        left_out = {*_PER_LAUNCH_KEYS, *TrackingSettings.model_fields}
        kept = {k: v for k, v in data.items() if k not in left_out and not needs_python(v)}
        return StudySource(kept, base)

    def _study_dir(self) -> Path:
        """Where the study's paths start: as seen from the run folder, if both were moved."""
        stored = self.stored
        options = [(stored.folder / each).resolve() for each in stored.info.study_dirs]
        sections = [stored.study.get(key) or {} for key in ("task", "data", "model")]
        names = [str(s.get("path") or s.get("name", "")).rsplit(":", 1)[0] for s in sections]
        return max(reversed(options), key=lambda base: sum((base / n).exists() for n in names if n))
