"""The study of one variant: searched values written into the keys that they name."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from pydantic import TypeAdapter, ValidationError

from lrsearch.config.model import Cnn, LibraryModel, Mlp, ModelSettings, Tabular, Unet
from lrsearch.config.objective import LOSSES, OPTIMIZERS
from lrsearch.config.resolved import plain
from lrsearch.config.settings import faults_of
from lrsearch.config.study import Study
from lrsearch.core.errors import Fault, StudyError, did_you_mean
from lrsearch.core.records import OPTIMIZER, Values

BATCH_SIZE = "data.batch_size"
CLIPPING = ("clip_norm", "clip_value")
SECTIONS = ("data", "model", "optimizer", "loss")

SMALL_MODEL_KEYS = {key for kind in (Mlp, Tabular, Cnn, Unet) for key in kind.model_fields}


@contextmanager
def naming_the_space(variant: Values) -> Iterator[None]:
    """A fault in a searched value is one of the space, not of the section that it went into."""
    try:
        yield
    except StudyError as error:
        raise StudyError(
            *(_in_the_space(fault, variant) for fault in error.faults)
        ) from error.__cause__


def _in_the_space(fault: Fault, variant: Values) -> Fault:
    for name in variant:
        if tuple(map(str, fault.key[: name.count(".") + 1])) == tuple(name.split(".")):
            inner = ".".join(map(str, fault.key[name.count(".") + 1 :]))
            message = (
                f"{inner}: {fault.message}" if inner and not inner.isdigit() else fault.message
            )
            return Fault(("search", "space", name), message)
    return fault


def varied(study: Study, variant: Values) -> Study:
    """The study with a variant's values in its keys. Those of a task of the user's own are not."""
    with naming_the_space(variant):
        return _varied(study, variant)


def _varied(study: Study, variant: Values) -> Study:
    update: dict[str, Any] = {name: variant[name] for name in CLIPPING if name in variant}
    for section in SECTIONS if study.task is None else ():
        own = {name: v for name, v in variant.items() if name.partition(".")[0] == section}
        if study.optimizer and study.optimizer.name == "auto":
            own.pop(OPTIMIZER, None)
        if own:
            update[section] = _section(study, section, own)
    result = study.model_copy(update={key: _validated(key, update[key]) for key in update})
    if update.keys() & SECTIONS and (faults := result.builtin_faults(has_task=False)):
        raise StudyError(*faults)
    return result


def _validated(key: str, value: Any) -> Any:
    try:
        return TypeAdapter(Study.model_fields[key].rebuild_annotation()).validate_python(value)
    except ValidationError as error:
        raise StudyError(*(Fault((key, *f.key), f.message) for f in faults_of(error))) from None


def _section(study: Study, section: str, values: Values) -> dict[str, Any]:
    given = getattr(study, section)
    if section in values:
        given = _validated(section, values[section])
    data = plain(given) or {}
    name = values.get(f"{section}.name", data.get("name"))
    if given and name != given.name:
        data = {key: data[key] for key in data if _carries_over(section, given, name, key)}
    for dotted, value in values.items():
        path = dotted.split(".")[1:]
        # Among several models, a key such as `channels` is for those that have it.
        is_mixed = section == "model" and values.keys() & {"model", "model.name"}
        if path and (not is_mixed or _model_takes(name, path[0])):
            data = _assigned(data, path, value, dotted)
    return data


def _model_kind(name: Any) -> type[ModelSettings]:
    return type(_validated("model", {"name": name}))


def _model_takes(name: Any, key: str) -> bool:
    kind = _model_kind(name)
    if key in kind.model_fields:
        return True
    if issubclass(kind, LibraryModel):
        return key not in SMALL_MODEL_KEYS
    return not issubclass(kind, Mlp | Tabular | Cnn | Unet) and key != "weights"


def _carries_over(section: str, given: Any, name: Any, key: str) -> bool:
    """Whether a key that was written for one model, optimizer or loss also suits another."""
    if section == "model":
        kind = _model_kind(name)
        return key in kind.model_fields or kind is type(given)
    known = (OPTIMIZERS if section == "optimizer" else LOSSES).get(str(name), "").split()[1:]
    return key in (*known, "decay_biases_and_norms", "aux_weight")


def _assigned(holder: Any, path: list[str], value: Any, dotted: str) -> Any:
    """A copy with the value at `path`. An item of a list is found by its place or its name."""
    if not path:
        return value
    part, *rest = path
    if not isinstance(holder, list):
        holder = holder if isinstance(holder, dict) else {}
        return holder | {part: _assigned(holder.get(part), rest, value, dotted)}
    names = [str(item.get("name")) if isinstance(item, dict) else "" for item in holder]
    labels = [(str(place), name.lower()) for place, name in enumerate(names)]
    places = [place for place, own in enumerate(labels) if part.replace("_", "").lower() in own]
    if not places:
        hint = did_you_mean(part, filter(None, names))
        raise StudyError.at(("search", "space", dotted), f"the list has no item {part!r}{hint}")
    items = list(holder)
    for place in places:
        items[place] = _assigned(holder[place], rest, value, dotted)
    return items
