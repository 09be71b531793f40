"""Where a study came from, so that each error can name its file and line."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any, Self

from pydantic import ValidationError

from lrsearch.config import yaml
from lrsearch.config.data import DataSettings
from lrsearch.config.dimensions import Dimension
from lrsearch.config.secrets import hidden, scrub
from lrsearch.config.settings import faults_of
from lrsearch.config.study import AWAITS_TASK, Study, with_keywords
from lrsearch.core.errors import Fault, InputError, Key, StudyError


@dataclass(frozen=True)
class StudySource:
    """A study as it was written. Its relative paths start at `base`.

    `awaits_task` says that the task, which may bring settings of its own, has not been made yet.
    """

    data: Mapping[str, Any]
    base: Path
    places: Mapping[Key, str] = field(default_factory=dict)
    awaits_task: bool = True

    @classmethod
    def read(cls, path: Path) -> Self:
        document = yaml.Document(yaml.read_text(path), str(path))
        if not isinstance(document.data, dict):
            message = "is not a study: it should hold keys such as epochs (see lrsearch init)"
            raise StudyError(Fault((), message, str(path)))
        places = {key: f"{path}:{line}" for key, line in document.lines.items()}
        return cls({"name": path.stem} | document.data, path.absolute().parent, places)

    def with_keywords(self, keywords: Mapping[str, Any]) -> Self:
        data = with_keywords(self.data, keywords)
        changed = [(key,) for key in keywords] + [("search", key) for key in keywords]
        return replace(self, data=data, places={**self.places, **dict.fromkeys(changed, "")})

    def with_assignments(self, assignments: Sequence[str]) -> Self:
        """Apply command-line overrides such as "search.gammas=[0.3, 1, 3]"."""
        data, places = self.data, self.places
        for assignment in assignments:
            name, equals, text = assignment.partition("=")
            if not (equals and name.strip()):
                raise InputError(f"--set takes KEY=VALUE, as in epochs=20, not {assignment!r}")
            key = tuple(name.strip().split("."))
            if key[:2] == ("search", "space") and len(key) > 3:  # dimension names hold dots
                end = len(key) - (key[-1] in Dimension.model_fields)
                key = (*key[:2], ".".join(key[2:end]), *key[end:])
            data = _assign(data, key, yaml.Document(text, f"--set {name}").data)
            places = {k: v for k, v in places.items() if k[: len(key)] != key} | {key: "--set"}
        return replace(self, data=data, places=places)

    def with_defaults(self, settings: Mapping[str, Any]) -> Self:
        """Take the settings that the task brings, wherever the study has none."""
        search = self.data.get("search")
        own = {*self.data, *(search if isinstance(search, Mapping) else ())} - {"epochs"}
        if "monitor" in own:
            own.add("direction")
        if self.validate().has_length:
            own.add("epochs")
        taken = {key: value for key, value in settings.items() if key not in own}
        return replace(self, data=with_keywords(self.data, taken), awaits_task=False)

    def validate(self) -> Study:
        return self._study

    @cached_property
    def _study(self) -> Study:
        hidden(self.data)  # so that `scrub` knows its secrets, before any message can quote one
        with self.locating():
            try:
                study = Study.model_validate(self.data, context=self.awaits_task and AWAITS_TASK)
            except ValidationError as error:
                raise StudyError(*faults_of(error)) from None
            if study.data and not study.folds and self._asks_for_no_validation():
                message = "is empty, but a search needs validation data; give a share such as 0.2"
                raise StudyError.at(("data", "valid"), f"{message}, or remove the key")
            return study

    def _asks_for_no_validation(self) -> bool:
        """`valid: null`, except in a resolved study, which lists all the keys that were not set."""
        if ("data", "valid") not in self.places or not isinstance(
            data := self.data["data"], Mapping
        ):
            return False
        return data.get("valid", 0) is None and not data.keys() >= DataSettings.model_fields.keys()

    @contextmanager
    def locating(self) -> Iterator[None]:
        """Add file and line to any StudyError that is raised inside."""
        try:
            yield
        except StudyError as error:
            raise StudyError(*map(self._locate, error.faults)) from None

    def _locate(self, fault: Fault) -> Fault:
        keys = (fault.key[:length] for length in range(len(fault.key), -1, -1))
        where = next((self.places[key] for key in keys if key in self.places), "")
        return Fault(fault.key, scrub(fault.message), fault.where or where)


def _assign(section: Any, key: tuple[str, ...], value: Any) -> Any:
    if not key:
        return value
    if not isinstance(section, Mapping):
        section = {"name": section} if isinstance(section, str) else {}
    return {**section, key[0]: _assign(section.get(key[0]), key[1:], value)}
