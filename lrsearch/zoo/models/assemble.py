"""The model that a study names, with as many outputs as the data needs."""

import inspect
import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from torch import nn

from lrsearch.config import imports
from lrsearch.config.model import (
    Cnn,
    Head,
    ImportedModel,
    LibraryModel,
    Mlp,
    ModelSettings,
    Tabular,
    Unet,
)
from lrsearch.core.errors import StudyError
from lrsearch.zoo.models import heads, libraries, small
from lrsearch.zoo.models.tabular import TabularNetwork
from lrsearch.zoo.tables.features import Feature, level_counts
from lrsearch.zoo.trust import untrusted

_NAME = ("model", "name")


def assemble(
    settings: ModelSettings, about: Mapping[str, Any], base: Path | None, download: bool
) -> heads.WithHead:
    """The model for the data that `about` describes.

    With no `base`, whatever would run the study's code or read its files is refused.
    """
    shape, outputs = about["input_shape"], len(about["targets"]["names"])
    if isinstance(settings, Cnn | Unet | LibraryModel) and len(shape) != 3:
        message = f"{settings.name} takes images, but the inputs have the shape {list(shape)}"
        raise StudyError.at(_NAME, message)
    model: nn.Module
    head = ["head"]
    match settings:
        case Mlp():
            model = small.MLP(shape, outputs, settings.hidden, settings.dropout)
        case Tabular():
            levels = level_counts([Feature(**each) for each in about["table"]["features"]])
            model = TabularNetwork(levels, about["training_rows"], outputs, settings)
        case Cnn():
            model = small.CNN(shape, outputs, settings.channels, settings.hidden, settings.dropout)
        case Unet():
            model = small.UNet(shape, outputs, settings.channels)
        case LibraryModel():
            for key, value in settings.arguments.items():
                if base is None and not _is_harmless(value):
                    raise untrusted(f"model.{key} may name code or a file")
            model, head = libraries.create(settings, shape, download)
            heads.replace(model, head, outputs, settings.head or Head())
        case ImportedModel() if base is not None:
            model, head = _imported(settings, shape, outputs, base)
        case _:
            raise untrusted(f"the model {settings.name} is code")
    if settings.freeze_backbone:
        heads.freeze_backbone(model, head)
    return model, head


def is_pretrained(settings: ModelSettings) -> bool:
    if isinstance(settings, LibraryModel):
        return libraries.has_weights(settings)
    return isinstance(settings, ImportedModel) and bool(settings.arguments.get("pretrained"))


def _is_harmless(value: object) -> bool:
    """A library's arguments are open-ended, so only numbers and plain words are let through."""
    if isinstance(value, list | tuple):
        return all(map(_is_harmless, value))
    if isinstance(value, str):
        return value.isidentifier() or not value
    return value is None or isinstance(value, int | float)


def _imported(
    settings: ImportedModel, shape: Sequence[int], outputs: int, base: Path
) -> heads.WithHead:
    factory = imports.resolve(settings.name, base, _NAME)
    if not callable(factory):
        raise StudyError.at(_NAME, "should be a class or a function that gives a model")
    known = {
        "num_classes": outputs,
        "out_features": outputs,
        "in_features": math.prod(shape),
        "in_channels": shape[0],
    }
    parameters = inspect.signature(factory).parameters
    arguments = {key: known[key] for key in parameters if key in known} | settings.arguments
    if not any(key == "pretrained" or p.kind is p.VAR_KEYWORD for key, p in parameters.items()):
        arguments.pop("pretrained", None)  # then it is meant for the search alone
    model = imports.call(factory, arguments, ("model",))
    if not isinstance(model, nn.Module):
        raise StudyError.at(_NAME, f"should give a torch.nn.Module, not {type(model).__name__}")
    if not (settings.head or settings.freeze_backbone or settings.backbone_lr_scale):
        return model, []
    if not any(head := heads.output_layers(model)[-1:]):
        raise StudyError.at(_NAME, "has no last linear layer or convolution to take for its head")
    if settings.head:
        heads.replace(model, head, outputs, settings.head)
    return model, head
