"""Which keys of a study can be searched and where, and the study of one variant."""

import difflib
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from pydantic import TypeAdapter, ValidationError

from lrsearch.config.data import DataSettings, ImageMasks, ImportedData
from lrsearch.config.model import Cnn, LibraryModel, Mlp, ModelSettings, Unet
from lrsearch.config.objective import LOSSES, OPTIMIZERS
from lrsearch.config.resolved import plain
from lrsearch.config.settings import faults_of
from lrsearch.config.study import Study
from lrsearch.core.errors import Fault, StudyError, did_you_mean
from lrsearch.core.records import OPTIMIZER, Values, is_root

BATCH_SIZE = "data.batch_size"
CLIPPING = ("clip_norm", "clip_value")
_SECTIONS = ("data", "model", "optimizer", "loss")

_FIXED_DATA = {
    "changes which samples are validated, so the scores could not be compared": (
        "name path root image sheet valid test limit group time"
    ),
    "changes what is predicted, so the scores could not be compared": (
        "target kind classes ignore_index"
    ),
    "changes the validation data, so the scores could not be compared": "valid_transforms",
    "says how to read the file, and has only one right value": (
        "delimiter decimal day_first encoding id numeric"
    ),
    "changes only the speed": "workers cache",
}
_SMALL_MODEL_KEYS = {key for kind in (Mlp, Cnn, Unet) for key in kind.model_fields}
_ROOT_OF_OPTIMIZERS = """name decay_biases_and_norms amsgrad centered initial_accumulator_value
    line_search_fn history_size adjust_lr_fn""".split()  # noqa: SIM905
"""These shape an optimizer's groups or its state. Its other settings are read anew in each step."""


def is_root_key(study: Study, name: str) -> bool | None:
    """Whether a dimension must be searched at the root. None if only the built task can tell."""
    section, _, path = name.partition(".")
    key = path.partition(".")[0]
    if is_root(name) or name in CLIPPING or name in _SECTIONS or section == "data":
        return True
    if study.task is not None:
        return False
    if section == "model":
        if key in ModelSettings.model_fields or path in ("weights", "head", "head.hidden"):
            return True
        if isinstance(study.model, Mlp | Cnn | Unet):
            return key in _SMALL_MODEL_KEYS - {"dropout"}
        return None if path in (key, "head.dropout") else False
    if section == "optimizer":
        is_known = not study.optimizer or study.optimizer.name in OPTIMIZERS
        return key in _ROOT_OF_OPTIMIZERS or (False if is_known else None)
    if section == "loss":
        is_known = not study.loss or study.loss.name in LOSSES
        return key in ("name", "weight", "pos_weight") or (False if is_known else None)
    return False


def why_not_at_the_root(study: Study, name: str) -> str | None:
    """Why the variants that this key makes could not be built, or not be compared."""
    section, _, path = name.partition(".")
    key = path.partition(".")[0]
    if is_root(name) or name in CLIPPING:
        return None
    if study.task is not None:
        advice = "give the task's function an argument for it, and search that as task.<argument>"
        return None if name == BATCH_SIZE else f"is not a key of a study with a task: {advice}"
    if section == "loss" and study.monitor.endswith("loss"):
        return (
            f"changes what {study.monitor} means, so the scores could not be compared; "
            "monitor a metric, such as valid_accuracy or valid_mae"
        )
    if section != "data":
        return None
    if isinstance(study.data, ImageMasks) and key == "size":
        return "changes the masks that are validated, so the scores could not be compared"
    fixed = {each: why for why, keys in _FIXED_DATA.items() for each in keys.split()}
    if isinstance(study.data, ImportedData) and key and key not in DataSettings.model_fields:
        return None  # an argument of the user's function, whose effect is looked at later
    return fixed.get(key or "name")


def why_not_in_mid_run(study: Study, name: str) -> str | None:
    """What to say of a name that the task has no setting for, if it is a key of studies."""
    if name == "optimizer.lr":
        return "is always searched; to say how it moves, name it lr"
    if name == "epochs":
        return "cannot be searched, since variants are compared at equal samples seen"
    if name == "seed":
        return "cannot be searched: the best seed is only the luckiest"
    if name.partition(".")[0] in Study.model_fields.keys() - _SECTIONS:
        return "cannot be searched: it sets how the run goes, not its model, data or optimizer"
    if is_root_key(study, name):  # it came from a function of the user's
        return "cannot change in mid-run; list its choices in the space"
    known = [BATCH_SIZE, *(f"model.{key}" for key in dict(study.model or {}))]
    spellings = {each: each for each in known} | {each.partition(".")[2]: each for each in known}
    close = difflib.get_close_matches(name, spellings, n=1, cutoff=0.8)
    meant = spellings[close[0]] if close else name
    return f"is not known; did you mean {meant!r}?" if meant != name else None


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
    for section in _SECTIONS if study.task is None else ():
        own = {name: v for name, v in variant.items() if name.partition(".")[0] == section}
        if study.optimizer and study.optimizer.name == "auto":
            own.pop(OPTIMIZER, None)
        if own:
            update[section] = _section(study, section, own)
    result = study.model_copy(update={key: _validated(key, update[key]) for key in update})
    if update.keys() & _SECTIONS and (faults := result.builtin_faults(has_task=False)):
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
        return key not in _SMALL_MODEL_KEYS
    return not issubclass(kind, Mlp | Cnn | Unet) and key != "weights"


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
