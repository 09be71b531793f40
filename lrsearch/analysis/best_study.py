"""A study, ready to paste, that trains a run's best weights again and does not search."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from pydantic import TypeAdapter

from lrsearch.analysis.best import best_recipe
from lrsearch.config import yaml
from lrsearch.config.resolved import OBJECT, as_written, needs_python
from lrsearch.config.search import following, without_search
from lrsearch.config.source import StudySource
from lrsearch.config.study import TrainingSettings
from lrsearch.config.tracking import TrackingSettings
from lrsearch.config.variant_keys import varied
from lrsearch.core.envelope import Envelope
from lrsearch.core.errors import StudyError
from lrsearch.core.records import Values
from lrsearch.core.schedule import FORMAT, Schedule, Segment
from lrsearch.store.reader import StoredRun

Section = dict[str, Any]

_LEFT_OUT = {"search", "workers", "devices", "cluster", "max_time", *TrackingSettings.model_fields}
_ORDER = ("name", "seed", "epochs", "task", "data", "model", "optimizer", "loss")
_PURPOSE = "# Trains the best weights again, without searching."
_FIVE_OBJECTS = "model, optimizer, loss, train_loader, valid_loader"


def best_study(run: StoredRun) -> str | None:
    """YAML, or a call for a run that was given Python objects. None if no weights were trained."""
    if (recipe := best_recipe(run)) is None:
        return None
    study = {key: value for key, value in run.study.items() if key not in _LEFT_OUT}
    study["name"], study["epochs"] = f"{run.info.name}-best", recipe.clock.epochs
    # A run that does not fork would leave these off, and so get other bits.
    turned_on = (name for name, choice in run.info.choices.items() if choice.value is True)
    study |= {name: True for name in turned_on if name in ("channels_last", "fused")}
    search = _search(run, recipe)
    objects = [key for key, value in (study | search).items() if needs_python(value)]
    study["search"] = {key: value for key, value in search.items() if key not in objects}
    try:
        study = _shortened(run, study, objects)
    except StudyError:  # the folder's study is not one that this version can run
        return None
    if "envelope" not in search:  # a scheduler's shape is measured against the optimizer's rate
        study |= _with_found_values(study, recipe.segments[-1].values)
    lines = _as_call(run, study, objects) if objects else _as_yaml(study)
    return "".join(f"{line}\n" for line in lines)


def _search(run: StoredRun, recipe: Schedule) -> Section:
    stored, envelope = run.study["search"], recipe.clock.envelope
    space = stored["space"]
    is_function = isinstance(space, dict) and OBJECT in space
    search = without_search(None if is_function else space) | {"all_data": stored.get("all_data")}
    if stored["envelope"]["name"] in ("function", "scheduler"):
        # A factor for each step is too much to paste, so the study samples them again.
        search["envelope"], envelope = stored["envelope"], replace(envelope, table=())
    if envelope.shape != "polynomial":
        envelope = replace(envelope, power=Envelope.power)
    recipe = replace(recipe, clock=replace(recipe.clock, envelope=envelope))
    if not (run.study["task"] or run.study["callbacks"]):  # a callback can act at a round's end
        recipe = replace(recipe, segments=tuple(_joined(recipe.segments)))
    written = TypeAdapter(Schedule).dump_python(recipe, mode="json", exclude_defaults=True)
    search |= following({"format": FORMAT} | written)
    return {key: value for key, value in search.items() if value}


def _joined(segments: Sequence[Segment]) -> Iterator[Segment]:
    """Segments, with neighbours that differ in nothing made one."""
    current, *later = segments
    for segment in later:
        if (segment.values, segment.ramp) == (current.values, current.ramp):
            current = replace(current, end=segment.end)
        else:
            yield current
            current = segment
    yield current


def _shortened(run: StoredRun, study: Section, objects: Sequence[str]) -> Section:
    """The study of the best variant, less its Python `objects` and the keys with their default."""
    stand_ins = {key: None for key in objects if key in TrainingSettings.model_fields}
    task = {"task": "stand:in"} if "task" in objects else {}
    checked = StudySource(study | stand_ins | task, Path()).validate()
    written = as_written(varied(checked, run.info.variant_of(run.values_of("best"))))
    search = written.pop("search")
    # Left out, a key that the task brings would get the task's value, not the default.
    written = {
        key: study[key] for key in ("seed", *run.info.keys_set_by_task) if key in study
    } | written
    keys = dict.fromkeys([*(key for key in _ORDER if key in written), *written])
    return {key: written[key] for key in keys if key not in objects} | {"search": search}


def _with_found_values(study: Section, values: Values) -> Section:
    """The schedule overrides the optimizer's old settings, which would only confuse a reader."""
    if not isinstance(optimizer := study.get("optimizer"), dict):
        return {}
    # A zero is left to the schedule, since a constructor may refuse it, as for Nesterov momentum.
    return {"optimizer": {key: values.get(key) or old for key, old in optimizer.items()}}


def _as_yaml(study: Section) -> Iterator[str]:
    yield f"{_PURPOSE} Save it beside the original study."
    yield from _yaml_lines(study, "")


def _yaml_lines(section: Section, indent: str) -> Iterator[str]:
    for key, value in section.items():
        if key in ("search", "schedule"):
            remark = "  # in steps; its values take the place of any above" * (key == "schedule")
            yield f"{indent}{key}:{remark}"
            yield from _yaml_lines(value, f"{indent}  ")
        elif key == "segments":
            yield f"{indent}{key}:"
            yield from (f"{indent}  - {yaml.dump_inline(segment)}" for segment in value)
        else:
            yield f"{indent}{key}: {yaml.dump_inline(value)}"


def _as_call(run: StoredRun, study: Section, objects: Sequence[str]) -> Iterator[str]:
    keywords = {key: f"{key}={key}" for key in objects}
    yield f"{_PURPOSE} Pass the same objects as before."
    if run.study["task"] == {OBJECT: "Task"}:
        yield "# That includes any step= or test_loader=, or task= in place of the five."
        keywords["task"] = _FIVE_OBJECTS
    yield from ("study = {", *_python_lines(study, "    "), "}")
    if "task" in objects:
        yield f"result = lrsearch.search({', '.join(keywords.values())}, **study)"
    else:
        yield f"result = lrsearch.run(study, {', '.join(keywords.values())})"


def _python_lines(section: Section, indent: str) -> Iterator[str]:
    for key, value in section.items():
        if key in ("search", "schedule"):
            inner = _python_lines(value, f"{indent}    ")
            yield from (f"{indent}{key!r}: {{", *inner, f"{indent}}},")
        elif key == "segments":
            inner = (f"{indent}    {segment!r}," for segment in value)
            yield from (f"{indent}{key!r}: [", *inner, f"{indent}],")
        else:
            yield f"{indent}{key!r}: {value!r},"
