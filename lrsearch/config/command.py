"""The keys of a study that tunes a script, in place of `task:`."""

import re
import shlex
from collections.abc import Collection
from typing import Annotated, Any

from pydantic import AfterValidator, BeforeValidator, Field, WithJsonSchema

from lrsearch.config.settings import Count, Seconds, Settings, as_list
from lrsearch.core.errors import Fault
from lrsearch.core.script_facts import PLACEHOLDER

_SHARED_KEYS = {"name", "seed", "search", "direction", "max_time", "checkpoint_every"}
_IDLE_SEARCH_KEYS = (
    *("strategy", "horizon", "envelope", "score", "beam", "patience", "min_delta", "planned_lrs"),
    *("gammas", "proposer", "selector", "skip_after", "schedule", "all_data"),
)
"""These shape a training loop of lrsearch's own, or fork in mid-run."""


def _words(value: Any) -> Any:
    """A line is split as a shell would, but backslashes stay, for the paths of Windows."""
    if isinstance(value, str):
        return shlex.split(value.replace("\\", "\\\\") if "'" not in value else value)
    words = as_list(value)
    for word in words:
        if isinstance(word, dict | list | bool) or word is None:
            raise ValueError(f'has the word {word!r}: put it in quotes, as in "{{lr}}" or "true"')
    return [str(word) for word in words]


def _pattern(text: str) -> str:
    try:
        groups = re.compile(text).groups
    except re.error as error:
        raise ValueError(f"is not a regular expression: {error}") from None
    if groups != 1:
        raise ValueError(r"needs one pair of parentheses around the number: 'val loss (\S+)'")
    return text


Words = Annotated[
    tuple[str, ...],
    Field(min_length=1),
    BeforeValidator(_words),
    WithJsonSchema({"type": ["array", "string"]}),
]


class CommandSettings(Settings):
    command: Words | None = None
    """A command that trains, such as [python, train.py]. A {name} in it is a searched value."""
    steps: Count | None = None
    """The optimizer's steps in a whole run of the command."""
    metric: Annotated[str, AfterValidator(_pattern)] | None = None
    """A regular expression that finds the command's own validation score in its output."""
    step_timeout: Annotated[Seconds, Field(gt=0)] = 600.0
    """How long a trial of the command may go without a step."""
    allow: Annotated[tuple[str, ...], BeforeValidator(as_list)] = ()
    """Paths that trials may change for good, and hosts that they may send to."""

    @property
    def placeholders(self) -> set[str]:
        return {name for word in self.command or () for name in PLACEHOLDER.findall(word)}

    def command_faults(self, search: Any, also_allowed: Collection[str]) -> list[Fault]:
        """`search` is the study's section, and `also_allowed` are its keys for trackers."""
        changed = [
            key
            for key, field in type(self).model_fields.items()
            if getattr(self, key) != field.default
        ]
        if not self.command:
            own = (key for key in changed if key in CommandSettings.model_fields)
            return [Fault((key,), "applies only to a study with a command") for key in own]
        allowed = {*CommandSettings.model_fields, *_SHARED_KEYS, *also_allowed}
        message = "does not apply to a command, which trains in its own way"
        faults = [Fault((key,), message) for key in changed if key not in allowed]
        usual = type(search).model_validate({})
        faults += [
            Fault(("search", key), message)
            for key in _IDLE_SEARCH_KEYS
            if getattr(search, key) != getattr(usual, key)
        ]
        if search.space is not None and not isinstance(search.space, dict):
            faults.append(Fault(("search", "space"), "should list the {names} in the command"))
        faults += [
            Fault(("search", "space", name), f"is not in the command: write {{{name}}} there")
            for name in search.dimensions.keys() - self.placeholders - {"lr"}
        ]
        values = (PLACEHOLDER.fullmatch(word.rpartition("=")[2]) for word in self.command)
        for name in {found[1] for found in values if found} - {"lr", *search.dimensions}:
            example = f"--set 'search.space={{{name}: {{low: 0.001, high: 1, log: true}}}}'"
            faults.append(Fault(("command",), f"has {{{name}}}, so give its values: {example}"))
        return faults
