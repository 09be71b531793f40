"""What all settings share: strictness, readable error messages, and a few field types."""

import re
from collections.abc import Callable, Iterable, Mapping
from typing import Annotated, Any, Self

import pytimeparse2
from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    ValidationError,
    WithJsonSchema,
    model_validator,
)
from pydantic_core import ErrorDetails, InitErrorDetails, PydanticCustomError

from lrsearch.config.secrets import hidden, revealed
from lrsearch.core.errors import Fault, did_you_mean

_BETWEEN_UNITS = r"(?<=[a-z]) *(?=[\d.]+ *[a-z])"


def invalid(*faults: Fault) -> ValidationError:
    """An error for a validator to raise about keys inside the section that it checks."""
    details = [
        InitErrorDetails(
            type=PydanticCustomError("fault", "{text}", {"text": fault.message}),
            loc=fault.key,
            input=None,
        )
        for fault in faults
    ]
    return ValidationError.from_exception_data("study", details)


def faults_of(error: ValidationError, keys: Iterable[str] = ()) -> list[Fault]:
    details = error.errors()
    # Pydantic also calls a list too short when its only items were refused.
    parents = {detail["loc"][:-1] for detail in details}
    return [
        Fault(detail["loc"], _reword(detail, keys))
        for detail in details
        if detail["type"] != "too_short" or detail["loc"] not in parents
    ]


def _reword(error: ErrorDetails, keys: Iterable[str]) -> str:
    given = repr(hidden(error["input"], error["loc"]))[:60]
    match error["type"]:
        case "fault":
            return error["msg"]
        case "extra_forbidden":
            return "unknown key" + did_you_mean(error["loc"][-1], keys)
        case "missing":
            return "is required"
        case "too_short":
            return "must not be empty"
        case "value_error":
            return error["msg"].removeprefix("Value error, ")
        case "literal_error":
            known = re.findall(r"'([^']*)'", error["ctx"]["expected"])
            return f"{given} is not known" + did_you_mean(error["input"], known)
        case "model_type" | "dict_type":
            return f"should be a mapping of keys to values, not {given}"
        case "tuple_type" | "list_type":
            return f"should be a list, not {given}"
    return f"{error['msg'].removeprefix('Input ')}, not {given}"


class Settings(BaseModel):
    """A frozen group of settings that refuses unknown keys. A key left empty takes its default."""

    model_config = ConfigDict(
        extra="forbid",
        frozen=True,
        allow_inf_nan=False,
        use_attribute_docstrings=True,
        defer_build=True,
    )

    @classmethod
    def from_shorthand(cls, value: Any) -> Any:
        """Expand a short form, such as a bare name, to the mapping that it stands for."""
        return value

    @classmethod
    def suggestions(cls) -> Iterable[str]:
        """The keys to suggest for a misspelt one."""
        return cls.model_fields

    @model_validator(mode="wrap")
    @classmethod
    def _with_readable_errors(cls, value: Any, handler: Callable[[Any], Self]) -> Self:
        value = value if isinstance(value, cls) else cls.from_shorthand(value)
        if isinstance(value, Mapping):
            value = {k: v for k, v in value.items() if v is not None or k not in cls.model_fields}
        try:
            return handler(value)
        except ValidationError as error:
            raise invalid(*faults_of(error, cls.suggestions())) from None


class Spec(Settings):
    """Something chosen by `name` (built in, or an import path). Other keys are its arguments."""

    model_config = ConfigDict(extra="allow")  # a subclass inherits this only from its last base

    name: str

    @classmethod
    def from_shorthand(cls, value: Any) -> Any:
        return {"name": value} if isinstance(value, str) else value

    @property
    def arguments(self) -> dict[str, Any]:
        """With the secrets that they name as ${NAME} read from the environment."""
        return dict(revealed(self.model_extra or {}))


def is_import_path(name: str) -> bool:
    return ":" in name or "." in name


def unknown_name(name: object, known: Iterable[str]) -> Fault:
    hint = did_you_mean(name, known) or "; give an import path, as in file.py:name"
    return Fault(("name",), f"{name!r} is not known{hint}")


def spec_or_object(known: Iterable[str] = ()) -> Any:
    """Annotates a field as a `Spec` with one of the `known` names, or an object from Python."""

    def parse(value: Any) -> Any:
        if isinstance(value, int | float | list):
            raise ValueError(f"should be a name or a mapping with a name, not {value!r}")
        if not isinstance(value, str | dict):
            return value
        spec = Spec.model_validate(value)
        if spec.name not in known and not is_import_path(spec.name):
            raise invalid(unknown_name(spec.name, known))
        return spec

    return AfterValidator(parse)


def _not_bool(value: Any) -> Any:
    if isinstance(value, bool):
        raise ValueError(f"should be a number, not {str(value).lower()}")
    return value


def _code(value: Any) -> Any:
    if callable(value) or (isinstance(value, str) and is_import_path(value)):
        return value
    raise ValueError(f"should be a function or an import path (file.py:name), not {value!r}")


def parse_duration(value: Any) -> Any:
    """Seconds from "90s", "1h30m", "2 d" or "1:30:00". Other values pass through."""
    if hasattr(value, "total_seconds"):
        return value.total_seconds()
    if not isinstance(value, str):
        return _not_bool(value)
    # The library wants each unit once and the largest first, so it gets them one at a time.
    parts = [pytimeparse2.parse(part) for part in re.split(_BETWEEN_UNITS, value.lower())]
    if None in parts or value.count(":") == 1:  # 1:30 may be minutes or hours
        raise ValueError(f"should be a duration such as 90s, 45m or 1h30m, not {value!r}")
    return sum(parts)


def as_list(value: Any) -> Any:
    """Wrap a single item in a list, and turn an array into one."""
    value = value.tolist() if hasattr(value, "tolist") else value
    return value if isinstance(value, list | tuple | range) else [value]


Number = Annotated[float, BeforeValidator(_not_bool)]
Positive = Annotated[float, Field(gt=0), BeforeValidator(_not_bool)]
NonNegative = Annotated[float, Field(ge=0), BeforeValidator(_not_bool)]
Share = Annotated[float, Field(ge=0, le=1), BeforeValidator(_not_bool)]
Fraction = Annotated[float, Field(gt=0, lt=1), BeforeValidator(_not_bool)]
Count = Annotated[int, Field(ge=1), BeforeValidator(_not_bool)]
Whole = Annotated[int, Field(ge=0), BeforeValidator(_not_bool)]
Seconds = Annotated[
    float,
    Field(ge=0),
    BeforeValidator(parse_duration),
    WithJsonSchema({"type": ["number", "string"]}),
]
Code = Annotated[Any, AfterValidator(_code), WithJsonSchema({"type": "string"})]
