"""torchvision's and timm's models. With `download` off, they get the architecture alone."""

from collections.abc import Sequence
from typing import Any

from lrsearch.config.model import LibraryModel, ModelSettings, TimmModel
from lrsearch.core.errors import StudyError, did_you_mean, import_extra
from lrsearch.zoo.images.preprocessing import ExpectedInput
from lrsearch.zoo.models import heads

_WEIGHTS = ("model", "weights")


def expected_by(settings: ModelSettings) -> ExpectedInput:
    """The image size and normalization that the pretrained weights were trained with."""
    if not isinstance(settings, LibraryModel):
        return ExpectedInput()
    if isinstance(settings, TimmModel):
        name, pretrained = _timm_name(settings)
        config = import_extra("timm", "timm").get_pretrained_cfg(name)
        if not (pretrained and config):
            return ExpectedInput(rgb=True)
        return ExpectedInput(True, tuple(config.input_size[1:]), config.mean, config.std)
    if not (weights := _torchvision_weights(settings)):
        # Inception's auxiliary branch does not work on smaller ones.
        return ExpectedInput(rgb=True, size=(299, 299) if settings.name == "inception_v3" else None)
    preset = weights.transforms()
    side = getattr(preset, "crop_size", [None])[0]
    return ExpectedInput(True, (side, side) if side else None, preset.mean, preset.std)


def has_weights(settings: LibraryModel) -> bool:
    if isinstance(settings, TimmModel):
        return _timm_name(settings)[1]
    return bool(settings.weights or settings.arguments.get("weights_backbone"))


def create(settings: LibraryModel, shape: Sequence[int], download: bool) -> heads.WithHead:
    """The model as its library makes it, and the names of the layers that give its classes."""
    make = _timm if isinstance(settings, TimmModel) else _torchvision
    try:
        return make(settings, shape, download)
    except TypeError as error:
        message = f"{settings.name} refuses its arguments: {error}"
        raise StudyError.at(("model",), message) from error
    except OSError as error:
        fix = "go online once, or give a file of weights as the study's checkpoint"
        raise StudyError.at(_WEIGHTS, f"could not be downloaded ({error}); {fix}") from error


def _torchvision_weights(settings: LibraryModel) -> Any:
    if not settings.weights:
        return None
    from torchvision import models

    known = models.get_model_weights(settings.name).__members__
    name = "DEFAULT" if settings.weights is True else settings.weights.upper()
    if name not in known:
        message = f"{settings.name} has no weights {settings.weights!r}; it has {', '.join(known)}"
        raise StudyError.at(_WEIGHTS, f"{message} (a file goes under the study's checkpoint)")
    return known[name]


def _torchvision(settings: LibraryModel, shape: Sequence[int], download: bool) -> heads.WithHead:
    from torchvision import models

    name, weights = settings.name, _torchvision_weights(settings)
    # torchvision changes some architectures when it is given weights. Pass those changes
    # explicitly, so that the model is the same when it is rebuilt without the download.
    arguments: dict[str, Any] = {}
    if name in ("inception_v3", "googlenet"):
        arguments = {"transform_input": bool(weights), "init_weights": download and not weights}
        if name == "googlenet" and weights and not download:
            arguments["aux_logits"] = False  # it drops them after loading its weights
    elif name.startswith("vit_"):
        arguments["image_size"] = weights.meta["min_size"][0] if weights else shape[1]
    elif name.startswith(("fcn_", "deeplabv3_")):
        arguments["aux_loss"] = bool(weights)
    arguments |= settings.arguments
    if settings.segments and not (download and "weights_backbone" in arguments):
        arguments["weights_backbone"] = None  # its default is a download that nobody asked for
    try:
        model = models.get_model(name, weights=weights if download else None, **arguments)
    except (AssertionError, ValueError, NotImplementedError) as error:
        raise StudyError.at(("model",), f"{name}: {error}") from error
    return model, heads.output_layers(model)


def _timm_name(settings: LibraryModel) -> tuple[str, bool]:
    """timm's own name for the model, and whether it is pretrained, which a tag implies."""
    timm = import_extra("timm", "timm")
    architecture, _, tag = settings.name.removeprefix("timm/").partition(".")
    if not timm.is_model(architecture):
        hint = did_you_mean(architecture, timm.list_models())
        raise StudyError.at(("model", "name"), f"timm has no model {architecture!r}{hint}")
    if isinstance(settings.weights, str) and settings.weights.upper() != "DEFAULT":
        tag = settings.weights
    pretrained = bool(tag) if settings.weights is None else bool(settings.weights)
    tags = [name.partition(".")[2] for name in timm.list_pretrained(f"{architecture}.*")]
    if (tag and tag not in tags) or (pretrained and not tags):
        message = f"timm has no weights {tag or 'at all'} for {architecture}"
        raise StudyError.at(_WEIGHTS, message + did_you_mean(tag, tags))
    return f"{architecture}.{tag}" if tag else architecture, pretrained


def _timm(settings: LibraryModel, shape: Sequence[int], download: bool) -> heads.WithHead:
    timm = import_extra("timm", "timm")
    name, pretrained = _timm_name(settings)
    config = timm.get_pretrained_cfg(name)
    arguments: dict[str, Any] = {}
    if config and config.fixed_input_size:
        arguments["img_size"] = tuple(shape[1:])
    if config and not config.num_classes:  # a bare backbone has no last layer to replace
        arguments["num_classes"] = 1000
    model = timm.create_model(name, pretrained and download, **arguments | settings.arguments)
    classifier = model.get_classifier()  # a layer, a block around one, or two for distillation
    parts = classifier if isinstance(classifier, tuple) else (classifier,)
    names = [name for name, module in model.named_modules() if module in parts]
    last = heads.output_layers(model)
    return model, [name for name in last if heads.within(name, names)] or last[-1:]
