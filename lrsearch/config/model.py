"""The `model:` and `checkpoint:` sections."""

import difflib
import re
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, model_validator

from lrsearch.config.named import Text, by_name, names_of
from lrsearch.config.settings import Count, NonNegative, Positive, Settings, Spec, as_list, invalid
from lrsearch.core.errors import Fault, did_you_mean

_FAMILIES = {
    "": "alexnet googlenet inception_v3 maxvit_t",
    "convnext_": "tiny small base large",
    "densenet": "121 161 169 201",
    "efficientnet_": "b0 b1 b2 b3 b4 b5 b6 b7 v2_s v2_m v2_l",
    "mnasnet": "0_5 0_75 1_0 1_3",
    "mobilenet_": "v2 v3_small v3_large",
    "regnet_x_": "400mf 800mf 1_6gf 3_2gf 8gf 16gf 32gf",
    "regnet_y_": "400mf 800mf 1_6gf 3_2gf 8gf 16gf 32gf 128gf",
    "resnet": "18 34 50 101 152",
    "resnext": "50_32x4d 101_32x8d 101_64x4d",
    "shufflenet_v2_": "x0_5 x1_0 x1_5 x2_0",
    "squeezenet": "1_0 1_1",
    "swin_": "t s b v2_t v2_s v2_b",
    "vgg": "11 13 16 19 11_bn 13_bn 16_bn 19_bn",
    "vit_": "b_16 b_32 l_16 l_32 h_14",
    "wide_resnet": "50_2 101_2",
    "deeplabv3_": "mobilenet_v3_large resnet50 resnet101",
    "fcn_": "resnet50 resnet101",
    "lraspp_": "mobilenet_v3_large",
}
TORCHVISION = [family + size for family, sizes in _FAMILIES.items() for size in sizes.split()]
"""Listed here so that a misspelt name is found without importing torch."""

Dropout = Annotated[NonNegative, Field(lt=1)]
Widths = Annotated[
    tuple[Count, ...], BeforeValidator(as_list, json_schema_input_type=int | list[int])
]


class Head(Settings):
    """The replacement for a model's last layer: an optional hidden layer, then a linear one."""

    hidden: Count | None = None
    dropout: Dropout = 0.0

    @classmethod
    def from_shorthand(cls, value: Any) -> Any:
        return {} if value == "linear" else value


class ModelSettings(Settings):
    name: str
    freeze_backbone: bool = False
    """Train the head alone."""
    backbone_lr_scale: Positive | None = None
    """The rate of all but the head, as a share of the head's."""

    @property
    def segments(self) -> bool:
        """Whether the name is that of a built-in model that gives a class per pixel."""
        return self.name == "unet" or self.name.startswith(("deeplabv3_", "fcn_", "lraspp_"))

    @model_validator(mode="after")
    def _one_way_to_slow_the_backbone(self) -> Self:
        if self.freeze_backbone and self.backbone_lr_scale:
            raise invalid(Fault(("backbone_lr_scale",), "has no effect on a frozen backbone"))
        return self


class Mlp(ModelSettings):
    name: Literal["mlp"]
    hidden: Widths = (128, 128)
    dropout: Dropout = 0.0


class Tabular(ModelSettings):
    name: Literal["tabular"]
    hidden: Widths = (128, 128)
    dropout: Dropout = 0.1
    members: Count = 8
    """The size of the ensemble, whose members share most of their weights."""


class Cnn(ModelSettings):
    name: Literal["cnn"]
    channels: Annotated[Widths, Field(min_length=1)] = (16, 32)
    """One convolution for each, followed by halving the image."""
    hidden: Widths = (128,)
    dropout: Dropout = 0.0


class Unet(ModelSettings):
    name: Literal["unet"]
    channels: Annotated[Widths, Field(min_length=1)] = (16, 32, 64)
    """The width at each scale, finest first."""


class LibraryModel(ModelSettings, Spec):
    weights: str | bool | None = None
    """DEFAULT, or the name of other pretrained weights."""
    head: Head | None = None

    @model_validator(mode="after")
    def _arguments_are_for_the_architecture(self) -> Self:
        own = [key for key in type(self).model_fields if key != "name"]
        faults = []
        for key in self.arguments:
            if key in ("num_classes", "in_chans"):
                faults.append(Fault((key,), "comes from the data; leave it out"))
            elif re.search("pretrained|checkpoint_path|cache_dir", key):
                faults.append(Fault((key,), "use weights: DEFAULT, or the study's checkpoint"))
            elif difflib.get_close_matches(key, own, cutoff=0.78):  # a misspelling of our key
                faults.append(Fault((key,), f"unknown key{did_you_mean(key, own)}"))
        if faults:
            raise invalid(*faults)
        return self


class TorchvisionModel(LibraryModel):
    name: Annotated[str, Field(json_schema_extra={"enum": list(TORCHVISION)})]


class TimmModel(LibraryModel):
    # No colon or second slash: timm would take those for a hub repository or a local folder.
    name: Annotated[str, Field(pattern=r"^timm/[\w.-]+$")]


class ImportedModel(ModelSettings, Spec):
    """A class or function that gives an `nn.Module`."""

    name: Annotated[str, Field(pattern="[.:]")]
    head: Head | None = None
    """If given, the model's last linear layer or convolution is replaced."""


Model = Annotated[
    ModelSettings,
    by_name(
        names_of(Mlp, Tabular, Cnn, Unet) | dict.fromkeys(TORCHVISION, TorchvisionModel),
        lambda name: (
            TimmModel if name.startswith("timm/") and ".py:" not in name else ImportedModel
        ),
    ),
]


class CheckpointSettings(Settings):
    """Weights to start from."""

    path: Text
    """A file, or a run folder for its best weights."""
    match: Literal["strict", "name", "order"] = "strict"
    """strict: all tensors, by name. name: those whose name and shape fit. order: by position."""
    backbone_only: bool = False
    """Leave the head as it is."""
    ema: bool = False
    """Take the file's moving average as the weights."""
    optimizer: bool = False
    """Also take the optimizer's state, such as momentum. The study's rate stays."""

    @classmethod
    def from_shorthand(cls, value: Any) -> Any:
        return value if isinstance(value, dict) else {"path": value}
