"""Names and values as text that is safe to show, wherever they came from."""

import unicodedata
from collections.abc import Mapping
from typing import Any

from lrsearch.core.records import Values

_INVISIBLE = ("Cc", "Cf", "Cs", "Zl", "Zp")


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
