"""Sections in which `name` decides which other keys are allowed."""

import functools
import operator
import os
from collections.abc import Callable, Iterable, Mapping
from typing import Annotated, Any, get_args

from pydantic import BeforeValidator, ConfigDict, Field, PlainValidator

from lrsearch.config.base import Settings, Spec, invalid, is_import_path
from lrsearch.core.errors import Fault, did_you_mean


class Named(Settings):
    """A section that a bare name can stand for."""

    name: str

    @classmethod
    def from_shorthand(cls, value: Any) -> Any:
        return {"name": value} if isinstance(value, str) else value


class Open(Named):
    """A section whose other keys are arguments for whatever it names. List it last as a base."""

    model_config = ConfigDict(extra="allow")

    @property
    def arguments(self) -> dict[str, Any]:
        return dict(self.model_extra or {})

    def as_spec(self) -> Spec:
        """The name and its arguments, without the keys that are lrsearch's own."""
        return Spec.model_validate({"name": self.name, **self.arguments})


def names_of(*sections: type[Named]) -> dict[str, type[Named]]:
    """Each name that a section's `name: Literal[...]` lists, with the section."""
    return {
        name: section
        for section in sections
        for name in get_args(section.model_fields["name"].annotation)
    }


def by_name(known: Mapping[str, type[Named]], other: Callable[[str], type[Named]]) -> Any:
    """Annotates a union of sections, so that only the faults of the one named are reported.

    `other` gives the section of a name that is an import path, or has a prefix such as timm/.
    """

    def parse(value: Any) -> Named:
        if isinstance(value, Named):
            return value
        if not isinstance(value, str | Mapping):
            raise ValueError(f"should be a name or a mapping with a name, not {value!r:.60}")
        name = value if isinstance(value, str) else value.get("name")
        if name is None:
            raise invalid(Fault(("name",), "is required"))
        if str(name) in known:
            return known[name].model_validate(value)
        if isinstance(name, str) and (is_import_path(name) or "/" in name):
            return other(name).model_validate(value)
        raise invalid(unknown_name(name, known))

    sections = dict.fromkeys([str, *known.values(), other("timm/"), other("file.py:name")])
    return PlainValidator(parse, json_schema_input_type=functools.reduce(operator.or_, sections))


def unknown_name(name: object, known: Iterable[str]) -> Fault:
    hint = did_you_mean(name, known) or "; give an import path, as in file.py:name"
    return Fault(("name",), f"{name!r} is not known{hint}")


def _text(value: Any) -> Any:
    """YAML reads a folder or a column called 2024 as a number, and Python passes `Path`s."""
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    return str(value) if type(value) is int else value


Text = Annotated[str, Field(min_length=1), BeforeValidator(_text)]
