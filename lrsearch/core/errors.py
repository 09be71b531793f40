"""The errors that users are meant to read, and the helpers that word them."""

import difflib
import importlib
from collections.abc import Iterable
from dataclasses import dataclass
from types import ModuleType

Key = tuple[str | int, ...]

_MOST_SHOWN = 12


class InputError(ValueError):
    """Something that the user gave is wrong. The command exits with 2 and no traceback."""


class RunError(RuntimeError):
    """The run cannot go on, for a reason that the message gives. The command exits with 1."""


class DivergedError(RunError):
    """Every branch of a round has diverged."""


@dataclass(frozen=True)
class Fault:
    """One thing wrong with a study. `where` is "file:line", once that is known."""

    key: Key
    message: str
    where: str = ""

    def __str__(self) -> str:
        key = "".join(f"[{part}]" if isinstance(part, int) else f".{part}" for part in self.key)
        return ": ".join(filter(None, [self.where, key.removeprefix("."), self.message]))


class StudyError(InputError):
    """A study has faults. Raise it with keys alone; `StudySource.locating` adds file and line."""

    def __init__(self, *faults: Fault) -> None:
        super().__init__(*faults)
        self.faults = faults

    def __str__(self) -> str:
        return "\n".join(map(str, self.faults))

    @classmethod
    def at(cls, key: Key, message: str) -> "StudyError":
        return cls(Fault(key, message))


def refusal(heading: str, found: list[str], advice: str) -> InputError:
    """An error that lists what was `found` between a heading and the way out."""
    more = [f"and {len(found) - _MOST_SHOWN} more"] if len(found) > _MOST_SHOWN else []
    return InputError("\n  ".join([heading, *found[:_MOST_SHOWN], *more]) + f"\n{advice}")


def did_you_mean(word: object, known: Iterable[str]) -> str:
    """The end of a message about an unknown word: the nearest known one, or else a short list."""
    names = sorted(set(known))
    if close := difflib.get_close_matches(str(word).lower(), names, n=1):
        return f"; did you mean {close[0]!r}?"
    return f"; choose from {', '.join(names)}" if 0 < len(names) <= 15 else ""


def import_extra(module: str, extra: str) -> ModuleType:
    """Import a module that comes with an optional extra, or say how to install it."""
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        raise InputError(
            f"{error.name} is not installed. "
            f'In your clone of lrsearch, run: pip install ".[{extra}]"'
        ) from error
