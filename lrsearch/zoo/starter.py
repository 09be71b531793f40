"""The study that `lrsearch init --data` writes for a table or a folder of images."""

import importlib.util
import math
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch

from lrsearch.config.data import Table
from lrsearch.config.source import StudySource
from lrsearch.config.yaml import dump_inline
from lrsearch.core.errors import InputError
from lrsearch.zoo.build import prepare_data
from lrsearch.zoo.data.splits import Splitter
from lrsearch.zoo.images import listing
from lrsearch.zoo.images.decode import SUFFIXES, size_of
from lrsearch.zoo.messages import listed
from lrsearch.zoo.tables.columns import infer_type
from lrsearch.zoo.tables.formats import read_sheet
from lrsearch.zoo.tables.identifiers import is_named_like_an_id, numbers_the_rows
from lrsearch.zoo.tables.labelled import LabelledRows, read_labelled
from lrsearch.zoo.tables.sheet import ReadOptions, Sheet

Keys = dict[str, Any]

_SMALL_TABLE, _FOLDS = 3000, 4
_COMMENTS = {
    "folds": "so many models, each validated on other rows; their predictions are averaged",
    "epochs": "a longer run is often a little better",
    "validate_every": "in epochs",
    "kind": "classification or regression",
    "id": "names the rows in predictions",
    "ignore": "these look like identifiers",
    "categorical": "identifiers that repeat; if new rows will have others, make one the group",
    "group": "rows with the same value here stay in the same split",
    "valid": "the share that scores the model; add test: 0.1 for a final test",
    "size": "in pixels; a smaller size trains faster",
    "transforms": "RandomHorizontalFlip often helps too",
    "ignore_index": "unlabelled pixels; if it is a class, list all names under classes instead",
    "optimizer": "the search starts at this rate",
}


def starter_study(
    path: Path, target: str | None, assignments: Sequence[str], folder: Path
) -> tuple[str, Sequence[str]]:
    """The text of a study that is to be saved in `folder`, and notes on how it reads the data."""
    if not (path := path.expanduser().absolute()).exists():
        raise InputError(f"--data: there is no {path}")
    if path.is_dir() and target:
        raise InputError(f"{path} is a folder. --target is for a table; give its file as --data.")
    try:
        keys = _for_folder(path) if path.is_dir() else _for_file(path, target, assignments)
        source = StudySource(keys, Path.cwd()).with_assignments(assignments)
        study = source.validate()
        fold = 0 if study.folds else None
        data = prepare_data(study, source.base, fold)  # refuses now what `run` would
    except InputError as error:
        hint = "No study was written. Give init a key of data as --set data.KEY=VALUE."
        raise InputError(f"{error}\n{hint}" if "data." in str(error) else str(error)) from None
    own = dict(source.data["data"])
    if (ignored := data.about.get("ignored_mask_value")) is not None:
        own["ignore_index"] = ignored
    for key in ("path", "valid", "test", "root"):
        if isinstance(own.get(key), str):
            own[key] = _path_from(folder, Path(own[key]))
    return _text({**source.data, "data": own}), data.summary()


def _for_file(path: Path, target: str | None, assignments: Sequence[str]) -> Keys:
    data: Keys = {"name": "table", "path": str(path), "target": target or "?"}
    draft = StudySource({"epochs": 1, "data": data, "model": "tabular"}, Path.cwd())
    study = draft.with_assignments(assignments).validate()
    settings = study.data
    assert isinstance(settings, Table)
    if not target:
        columns = [*map(repr, read_sheet(path, (), ReadOptions.of(dict(settings))).columns)]
        raise InputError(f"Name the column to predict with --target: {listed(columns, 100)}.")
    rows = read_labelled(settings, draft.base, Splitter(settings, 0), None)
    sheet, count = rows.sheets.main, len(rows.values)
    data |= {"target": sheet.find(target), "kind": rows.targets.kind}
    if found := _image_column(sheet):
        name, root, image = found
        data |= {"name": "image_list", "image": name, "root": str(root)}
        return _for_photos(data, [image], count) | {"metrics": _metrics(rows)}

    # Equal batches, large enough to feed every member of the ensemble. A small table is passed
    # over hundreds of times, and one of 500,000 rows about ten times.
    valid = 0.1 if count > 5000 else 0.15
    trained = math.ceil(count * (1 - valid))
    batches = max(2, math.ceil(trained / (1024 if count > 10_000 else 512)))
    epochs = math.ceil(25 * count**0.4 / batches)
    data |= _identifiers(rows, settings)
    is_folded = "group" not in data and _gains_from_folds(rows, settings)
    folds = study.folds or (_FOLDS if is_folded else None)
    if not folds:
        data["valid"] = valid
    decay = 0.05 if rows.targets.kind == "regression" else 0.15
    return {
        "epochs": epochs,
        "validate_every": math.ceil(epochs / 20),
        **({"folds": folds} if folds else {}),
        "data": data | {"batch_size": math.ceil(trained / batches)},
        "model": "tabular",
        "optimizer": {"name": "muon", "lr": 0.02, "weight_decay": decay},
        "metrics": _metrics(rows),
        "train_metrics": [],
    }


def _gains_from_folds(rows: LabelledRows, settings: Table) -> bool:
    """A small table cannot spare rows for validation. With folds, some model learns from each."""
    if len(rows.values) >= _SMALL_TABLE or {"valid", "group", "time"} & settings.model_fields_set:
        return False
    if rows.targets.kind == "regression":
        return len(rows.values) >= 2 * _FOLDS
    return min(rows.targets.count(rows.values, rows.splits)["train"].values()) >= _FOLDS


def _image_column(sheet: Sheet) -> tuple[str, Path, Path] | None:
    """A column of image files, their folder (the table's or one inside it), and the first file."""
    for name, cells in sheet.columns.items():
        if (cell := str(cells[0]).replace("\\", "/")).lower().endswith(SUFFIXES):
            for root in (sheet.path.parent, *sorted(sheet.path.parent.glob("*/"))):
                if os.path.isfile(root / cell):  # noqa: PTH113  (Path's raises on a long name)
                    return name, root, root / cell
    return None


def _metrics(rows: LabelledRows) -> list[str]:
    if rows.targets.kind == "regression":
        return ["rmse", "mae", "r2"]
    counts = rows.targets.count(rows.values, rows.splits)["train"].values()
    has_auroc = len(counts) == 2 and min(counts) >= 20  # validation needs both classes for it
    return ["accuracy", "auroc" if has_auroc else "f1"]


def _identifiers(rows: LabelledRows, settings: Table) -> Keys:
    """The keys that keep a model from learning the identifiers of its training rows by heart."""
    sheet, targets = rows.sheets.main, rows.values.numpy()
    stated = [*settings.target, *settings.ignore, *(settings.numeric or ()), *settings.categorical]
    stated += filter(None, [settings.id or "id", settings.group, settings.time])
    taken = set(map(sheet.find, stated))
    names = [name for name in sheet.columns if name not in taken and "Unnamed: " not in name]
    keys: Keys = {"id": None, "group": None, "ignore": [], "categorical": []}
    for name in names if len(names) > 1 and not settings.features else ():
        is_unique = numbers_the_rows(rows, name, infer_type(sheet, name)) != "no"
        if not (is_unique or is_named_like_an_id(name)):
            continue
        codes = rows.sheets.distinct(name)[1]
        _, first = np.unique(codes, return_index=True)  # each value's first row
        if is_unique or len(first) > len(codes) / 2:
            role, is_free = "id", not sheet.find(settings.id or "id")
        elif (targets[first][codes] == targets).all():  # each value has one target
            role = "group"
            is_free = len(first) > 10 * len(rows.targets.names) and not settings.time
            is_free = is_free and not rows.sheets.gaps(name, [""]).any()
        else:
            keys["categorical"].append(name)
            continue
        if is_free and not keys[role]:
            keys[role] = name
        else:
            keys["ignore"].append(name)
    return {key: value for key, value in keys.items() if value}


def _for_folder(path: Path) -> Keys:
    if not listing.has_masks(path):
        images = listing.list_classes({"train": path}).images
        return _for_photos({"name": "image_folder", "path": str(path)}, images, len(images))
    images = listing.list_masks({"train": path}).images
    sides = _usual_size(images)
    shrink = min(1, (256 if torch.accelerator.is_available() else 128) / max(sides))
    size = [max(1, round(side * shrink)) for side in sides]
    return {
        "epochs": int(np.clip(6000 // len(images), 5, 60)),
        "data": {"name": "image_masks", "path": str(path), "size": size, "batch_size": 8},
        "model": {"name": "unet", "channels": [16, 32, 64, 128]},
        "optimizer": {"name": "adamw", "lr": 0.003},
        "metrics": ["iou", "accuracy"],
    }


def _for_photos(data: Keys, images: Sequence[Path], count: int) -> Keys:
    side, model = min(_usual_size(images)), _pretrained_model()
    data |= {"batch_size": 32 if count > 500 else 16}
    epochs = int(np.clip(10_000 // count, 3, 15))
    if side < 32:  # these are no photos, and have little in common with ImageNet's
        model, epochs = {"name": "cnn"}, 3 * epochs
    else:
        data["size"] = int(np.clip(side, 64, 224 if torch.accelerator.is_available() else 160))
        data["transforms"] = [{"name": "RandomResizedCrop", "scale": [0.6, 1]}]
    return {
        "epochs": epochs,
        "data": data,
        "model": model,
        "optimizer": {"name": "adamw", "lr": 0.001},
        "metrics": ["accuracy", "f1"],
    }


def _pretrained_model() -> Keys:
    """timm's weights are the better ones, but timm is an optional extra."""
    if importlib.util.find_spec("timm"):
        return {"name": "timm/resnet18.a1_in1k"}
    return {"name": "resnet18", "weights": "DEFAULT"}


def _usual_size(images: Sequence[Path]) -> list[int]:
    sizes = [size_of(each) for each in images[:: len(images) // 50 + 1]]
    return np.median(sizes, axis=0).astype(int).tolist()


def _path_from(folder: Path, path: Path) -> str:
    """A relative path, so that study and data can move together; else an absolute one."""
    folder, path = folder.resolve(), path.expanduser().parent.resolve() / path.name
    if folder.parts[:2] != path.parts[:2]:  # another drive, or no shared folder but the root
        return path.as_posix()
    return Path(os.path.relpath(path, folder)).as_posix()


def _text(keys: Mapping[str, Any]) -> str:
    def line(key: str, value: Any) -> str:
        comment = f"  # {_COMMENTS[key]}" if key in _COMMENTS else ""
        return f"{key}: {dump_inline(value)}{comment}\n"

    text = "# A study for lrsearch. Paths are relative to this file.\n"
    for key, value in keys.items():
        if key == "data":
            text += "data:\n" + "".join(f"  {line(*each)}" for each in value.items())
        else:
            text += line(key, value)
    return text
