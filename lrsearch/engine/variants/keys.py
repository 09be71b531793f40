"""Which keys of a study can be searched and where, as far as their names tell."""

import difflib

from lrsearch.config.data import DataSettings, ImageMasks, ImportedData
from lrsearch.config.model import Cnn, Mlp, ModelSettings, Tabular, Unet
from lrsearch.config.objective import LOSSES, OPTIMIZERS
from lrsearch.config.study import Study
from lrsearch.config.variant_keys import BATCH_SIZE, CLIPPING, SECTIONS, SMALL_MODEL_KEYS
from lrsearch.core.records import is_root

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
_ROOT_OF_OPTIMIZERS = """name decay_biases_and_norms amsgrad centered initial_accumulator_value
    line_search_fn history_size adjust_lr_fn""".split()  # noqa: SIM905
"""These shape an optimizer's groups or its state. Its other settings are read anew in each step."""


def is_root_key(study: Study, name: str) -> bool | None:
    """Whether a dimension must be searched at the root. None if only the built task can tell."""
    section, _, path = name.partition(".")
    key = path.partition(".")[0]
    if is_root(name) or name in CLIPPING or name in SECTIONS or section == "data":
        return True
    if study.task is not None:
        return False
    if section == "model":
        if key in ModelSettings.model_fields or path in ("weights", "head", "head.hidden"):
            return True
        if isinstance(study.model, Mlp | Tabular | Cnn | Unet):
            return key in SMALL_MODEL_KEYS - {"dropout"}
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
    if name.partition(".")[0] in Study.model_fields.keys() - SECTIONS:
        return "cannot be searched: it sets how the run goes, not its model, data or optimizer"
    if is_root_key(study, name):  # it came from a function of the user's
        return "cannot change in mid-run; list its choices in the space"
    known = [BATCH_SIZE, *(f"model.{key}" for key in dict(study.model or {}))]
    spellings = {each: each for each in known} | {each.partition(".")[2]: each for each in known}
    close = difflib.get_close_matches(name, spellings, n=1, cutoff=0.8)
    meant = spellings[close[0]] if close else name
    return f"is not known; did you mean {meant!r}?" if meant != name else None
