"""Sections in which `name` decides which other keys are allowed."""

import functools
import operator
import os
from collections.abc import Callable, Mapping
from typing import Annotated, Any, get_args

from pydantic import BeforeValidator, Field, PlainValidator

from lrsearch.config.settings import Settings, Spec, invalid, is_import_path, unknown_name
from lrsearch.core.errors import Fault


def names_of(*sections: type[Settings]) -> dict[str, type[Settings]]:
    """Map each name in a section's `name: Literal[...]` to that section."""
    return {
        name: section
        for section in sections
        for name in get_args(section.model_fields["name"].annotation)
    }


def by_name(known: Mapping[str, type[Settings]], other: Callable[[str], type[Settings]]) -> Any:
    """A validator that picks the section by `name`, and reports only that section's errors.

    `other` gives the section of a name that is an import path, or has a prefix such as timm/.
    """

    def parse(value: Any) -> Settings:
        if isinstance(value, Settings):
            return value
        value = Spec.from_shorthand(value)
        if not isinstance(value, Mapping):
            raise ValueError(f"should be a name or a mapping with a name, not {value!r:.60}")
        if (name := value.get("name")) is None:
            raise invalid(Fault(("name",), "is required"))
        if str(name) in known:
            return known[name].model_validate(value)
        if isinstance(name, str) and (is_import_path(name) or "/" in name):
            return other(name).model_validate(value)
        raise invalid(unknown_name(name, known))

    sections = dict.fromkeys([str, *known.values(), other("timm/"), other("file.py:name")])
    return PlainValidator(parse, json_schema_input_type=functools.reduce(operator.or_, sections))


def _text(value: Any) -> Any:
    """YAML reads a folder or a column called 2024 as a number, and Python passes `Path`s."""
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    return str(value) if type(value) is int else value


Text = Annotated[str, Field(min_length=1), BeforeValidator(_text)]
