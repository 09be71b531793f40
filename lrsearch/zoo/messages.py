"""Messages about many files, rows or columns at once."""

from collections.abc import Sequence

from lrsearch.core.errors import InputError


def listed(items: Sequence[object], most: int = 5) -> str:
    """The first few items, for a message."""
    more = f" and {len(items) - most:,} more" if len(items) > most else ""
    return ", ".join(map(str, items[:most])) + more


def raise_all(problems: Sequence[str], most: int = 20) -> None:
    """Raise the problems together, if there are any, so that the user can fix them at once."""
    if problems:
        more = [f"... and {len(problems) - most:,} more"] if len(problems) > most else []
        raise InputError("\n".join([*problems[:most], *more]))
