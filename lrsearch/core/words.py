"""Names and values as text that is safe to show, wherever they came from."""

import unicodedata
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, TypeGuard

from lrsearch.core.records import RunInfo, Values

_INVISIBLE = ("Cc", "Cf", "Cs", "Zl", "Zp")
_MOST_LISTED = 5
_SCRIPT_SCORES = {"valid_loss": "training loss", "valid_metric": "metric"}


def printable(text: object) -> str:
    """`text` on one line, with escape codes and other invisible characters spelled out."""
    if (text := str(text)).isprintable():
        return text
    return "".join(
        ascii(character)[1:-1] if unicodedata.category(character) in _INVISIBLE else character
        for character in text
    )


def brief(value: Any, digits: int = 4) -> str:
    """A value as a table's cell."""
    if value is None:
        return "-"
    return f"{value:.{digits}g}" if isinstance(value, float) else printable(value)


def listed(values: Values) -> str:
    return ", ".join(f"{printable(name)} {brief(value, 3)}" for name, value in values.items())


def joined(items: Iterable[str]) -> str:
    """Such as "a, b and c"."""
    *others, last = items
    return f"{', '.join(others)} and {last}" if others else last


def what_was_tried(candidates: Sequence[Values]) -> str:
    """Such as "lr 0.001, 0.002 and 0.004", or "12 candidates that differ in lr and momentum"."""
    names = dict.fromkeys(name for values in candidates for name in values)
    tried = {name: distinct(values.get(name) for values in candidates) for name in names}
    varied = [name for name in names if len(tried[name]) > 1]
    if len(varied) > 1:
        return f"{len(candidates)} candidates that differ in {joined(map(printable, varied))}"
    if not varied:
        return listed(candidates[0])
    name, values = printable(varied[0]), tried[varied[0]]
    if all(map(is_number, values)):
        values.sort()
        if len(values) > _MOST_LISTED:
            return f"{len(values)} values of {name} from {values[0]:.3g} to {values[-1]:.3g}"
    return f"{name} {joined(brief(value, 3) for value in values)}"


def distinct(values: Iterable[Any]) -> list[Any]:
    """Each value once, in order. Lists cannot be hashed, so they go by their text."""
    return list({repr(v) if isinstance(v, list | dict) else v: v for v in values}.values())


def is_number(value: Any) -> TypeGuard[float]:
    return isinstance(value, int | float) and not isinstance(value, bool)


def duration(seconds: float) -> str:
    if seconds < 60:
        return f"{seconds:.1f} s" if seconds < 10 else f"{seconds:.0f} s"
    hours, minutes = divmod(round(seconds / 60), 60)
    return f"{hours} h {minutes:02d} min" if hours else f"{seconds / 60:.1f} min"


def run_length(info: RunInfo) -> str:
    steps = counted(info.clock.steps_per_epoch, "step")
    if info.is_open_ended:
        return f"as many epochs of {steps} as the budget allows"
    return f"{counted(info.clock.epochs, 'epoch')} of {steps}"


def score_name(info: RunInfo, column: str) -> str:
    """A history column for a reader. A script's trials keep their scores in the valid_ columns."""
    return _SCRIPT_SCORES.get(column, column) if info.script else printable(column)


def probes_name(info: RunInfo) -> str:
    """What the short runs from the starting weights are called."""
    return "trials" if info.script else "probes"


def shares(parts: Mapping[str, float]) -> str:
    total = sum(parts.values()) or 1
    return ", ".join(f"{part / total:.0%} {name}" for name, part in parts.items())


def in_bytes(count: float) -> str:
    for unit in ("B", "kB", "MB", "GB"):
        if count < 999.5:
            return f"{count:.3g} {unit}"
        count /= 1000
    return f"{count:.3g} TB"


def counted(count: int, noun: str) -> str:
    plural = f"{noun}es" if noun.endswith(("nch", "tch")) else f"{noun}s"
    return f"{count:,} {noun if count == 1 else plural}"
