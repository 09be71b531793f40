"""The `data:` section."""

import codecs
import re
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, BeforeValidator, Field, TypeAdapter, model_validator

from lrsearch.config.named import Text, by_name, names_of
from lrsearch.config.settings import (
    Count,
    Fraction,
    Number,
    Positive,
    Settings,
    Spec,
    Whole,
    as_list,
    invalid,
    is_import_path,
    unknown_name,
)
from lrsearch.core.errors import Fault

TRANSFORMS = """AugMix AutoAugment CenterCrop ColorJitter ElasticTransform GaussianBlur
    GaussianNoise Grayscale JPEG Pad RandAugment RandomAdjustSharpness RandomAffine RandomApply
    RandomAutocontrast RandomChannelPermutation RandomChoice RandomCrop RandomEqualize RandomErasing
    RandomGrayscale RandomHorizontalFlip RandomInvert RandomOrder RandomPerspective
    RandomPhotometricDistort RandomPosterize RandomResize RandomResizedCrop RandomRotation
    RandomShortestSize RandomSolarize RandomVerticalFlip RandomZoomOut Resize ScaleJitter
    TrivialAugmentWide""".split()  # noqa: SIM905
_ALWAYS_APPLIED = {
    "Normalize",
    "ToTensor",
    "ToImage",
    "ToDtype",
    "PILToTensor",
    "ConvertImageDtype",
}


class Transform(Spec):
    """One of torchvision's v2 transforms, or an import path."""

    name: Annotated[str, Field(examples=TRANSFORMS)]

    @classmethod
    def from_shorthand(cls, value: Any) -> Any:
        value = super().from_shorthand(value)
        if not (isinstance(value, dict) and isinstance(name := value.get("name"), str)):
            return value
        if name in _ALWAYS_APPLIED:
            raise ValueError(f"leave {name} out: images are converted and normalized at the end")
        spellings = {known.lower(): known for known in TRANSFORMS}
        if not (known := spellings.get(name.replace("_", "").lower())) and not is_import_path(name):
            raise invalid(unknown_name(name, TRANSFORMS))
        return value | {"name": known or name}


class Normalize(Settings):
    """Per channel, or one number for all, on a scale from 0 to 1."""

    mean: Annotated[tuple[Number, ...], Field(min_length=1), BeforeValidator(as_list)]
    std: Annotated[tuple[Positive, ...], Field(min_length=1), BeforeValidator(as_list)]


def _share_or_path(value: Any) -> Any:
    if isinstance(value, str) and re.fullmatch(r"0?[.,]\d+|\d\d?([.,]\d+)? ?%", value.strip()):
        value = float(value.replace(",", ".").strip(" %")) / (100 if "%" in value else 1)
    if isinstance(value, int | float):
        if not 0 < value < 1:
            raise ValueError(f"should be a share between 0 and 1, or a path, not {value!r}")
        return value
    return TypeAdapter(Text).validate_python(value)


def _delimiter(text: str) -> str:
    names = {"tab": "\t", "\\t": "\t", "space": " ", "whitespace": " ", "\\s+": " "}
    names |= {"comma": ",", "semicolon": ";"}
    if not re.fullmatch(r"[\t !#-/:-@\[-`{-~]", one := names.get(text.lower(), text)):
        raise ValueError(f'should be tab, space or one sign such as ";", not {text!r}')
    return one


def _bytes(value: Any) -> Any:
    if value in (False, 0, "off"):
        return 0
    if type(value) is int and value >= 2**10:
        return value
    if not (size := re.fullmatch(r"(\d+(?:\.\d+)?) *([kmgt])i?b?", str(value).lower())):
        raise ValueError(f"should be a size such as 500MB or 8GB, or false, not {value!r}")
    return int(float(size[1]) * 1024 ** (1 + "kmgt".index(size[2])))


def _pair(value: Any) -> Any:
    return value if isinstance(value, list | tuple) else (value, value)


def _encoding(name: str) -> str:
    try:
        codecs.lookup(name)
    except LookupError:
        raise ValueError(f"{name!r} is not an encoding; try utf-8, cp1252 or shift_jis") from None
    return name


def _pattern(text: str) -> str:
    try:
        re.compile(text)
    except re.error as error:
        raise ValueError(f"should be a regular expression: {error}") from None
    return text


ShareOrPath = Annotated[float | str, BeforeValidator(_share_or_path)]
Side = Annotated[Count, Field(le=16384)]
Size = Annotated[
    tuple[Side, Side], BeforeValidator(_pair, json_schema_input_type=int | tuple[int, int])
]
Bytes = Annotated[int, BeforeValidator(_bytes, json_schema_input_type=str | int | bool)]
Columns = Annotated[
    tuple[Text, ...], BeforeValidator(as_list, json_schema_input_type=str | list[str])
]
Transforms = Annotated[
    tuple[Transform, ...], BeforeValidator(as_list, json_schema_input_type=list[str | Transform])
]


class DataSettings(Settings):
    name: str
    batch_size: Count = 64
    valid: Fraction | None = None
    """The share held out for validation, 0.2 unless the data comes with its own."""
    test: Fraction | None = None
    """The share held out for one test at the end."""
    limit: Annotated[Count, Field(ge=2)] | None = None
    """Use at most this many samples of each split, for a quick trial."""


class ImageData(DataSettings):
    size: Size | None = None
    """What the model sees: a side, or [height, width]."""
    transforms: Transforms = ()
    """For training, in order."""
    valid_transforms: Transforms | None = None
    """For validation, test and prediction; by default the `transforms` that are not random."""
    normalize: Normalize | None = None
    """By default that of the pretrained weights, or else measured on the training split."""


class FileData(DataSettings):
    path: Text
    """Relative to the study file."""
    valid: ShareOrPath | None = None  # type: ignore[assignment]
    """The share held out for validation (0.2), or the path of separate data."""
    test: ShareOrPath | None = None  # type: ignore[assignment]
    """The share held out for one test at the end, or the path of separate data."""


class ImageFiles(FileData, ImageData):
    workers: Annotated[Whole, Field(le=256)] | None = None
    """Threads that decode ahead of training; by default one per usable core, up to 8."""
    cache: Bytes = 2 * 2**30
    """The memory for decoded images, such as 8GB; false for none."""


class LabelledTable(FileData):
    """The keys of a file whose rows have targets."""

    target: Annotated[Columns, Field(min_length=1)]
    """The column to predict, or several."""
    kind: Literal["classification", "regression"] | None = None
    """By default inferred from the loss and the target's values."""
    classes: Annotated[tuple[Text, ...], Field(min_length=2)] | None = None
    """The target's classes as they are spelt, such as NA, in the order of the model's outputs."""
    numeric: Columns | None = None
    """Columns to take as numbers although they look like identifiers or grades."""
    group: Text | None = None
    """A column: rows with the same value stay in the same split."""
    time: Text | None = None
    """A column: validation rows are later than training rows, and test rows later still."""
    delimiter: Annotated[str, AfterValidator(_delimiter)] | None = None
    """Between cells: one sign, tab, or space for any run of spaces and tabs."""
    decimal: Literal[".", ","] | None = None
    day_first: bool | None = None
    """Whether 01/02/2024 is the first of February."""
    encoding: Annotated[str, AfterValidator(_encoding)] | None = None
    sheet: Text | None = None
    """The name of a workbook's sheet; by default the one with the target."""

    @model_validator(mode="after")
    def _keys_agree(self) -> Self:
        if self.group and self.time:
            raise invalid(Fault(("time",), "and group both say how to split; keep one"))
        if self.classes and (self.kind == "regression" or len(self.target) > 1):
            raise invalid(Fault(("classes",), "is for one target column that holds classes"))
        return self


class Bundled(ImageData):
    """A well-known data set."""

    name: Literal["digits", "mnist", "fashion_mnist", "cifar10", "cifar100"]
    path: Text | None = None
    """The folder that holds the files, or into which they are downloaded."""


class ImageTree(ImageFiles):
    group: Annotated[Text, AfterValidator(_pattern)] | None = None
    """A regular expression: files whose names give the same match stay in the same split."""


class ImageFolder(ImageTree):
    """A folder of images per class."""

    name: Literal["image_folder"]


class ImageMasks(ImageTree):
    """Folders `images` and `masks` with files of the same names."""

    name: Literal["image_masks"]
    classes: Annotated[tuple[Text, ...], Field(min_length=2)] | None = None
    """Names for the mask values 0, 1, 2 and so on."""
    ignore_index: Whole | None = None
    """The mask value of unlabelled pixels; by default 255 beside values like 0, 1, 2."""


class ImageList(LabelledTable, ImageFiles):
    """A table with an image file and its targets in each row."""

    name: Literal["image_list"]
    image: Text | None = None
    """The column of file names; by default the first with an image's extension."""
    root: Text | None = None
    """The folder that the file names start from; by default the table's own."""


class Table(LabelledTable):
    """A table: CSV and its relatives, Excel, Parquet or JSON, perhaps compressed."""

    name: Literal["table"]
    features: Annotated[Columns, Field(min_length=1)] | None = None
    """The columns to learn from; by default all that have no other role."""
    ignore: Columns = ()
    categorical: Columns = ()
    """Columns to take as categories although they look like numbers or dates."""
    id: Text | None = None
    """The column that names the rows in predictions; by default one called id."""


class ImportedData(DataSettings, Spec):
    """A function or class that gives a data set, or (train, valid) or (train, valid, test)."""

    name: Annotated[str, Field(pattern="[.:]")]


Data = Annotated[
    DataSettings,
    by_name(names_of(Bundled, ImageFolder, ImageMasks, ImageList, Table), lambda _: ImportedData),
]
