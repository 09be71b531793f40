"""What an adapter tells its user: all that it refuses at once, and what it sets aside."""

from collections.abc import Mapping

from lrsearch.core.errors import InputError
from lrsearch.core.words import printable

ONE_PROCESS = (
    "a branch trains in one process. Start the script with plain python and a Trainer for one "
    "device; the search's devices=[...] then trains branches side by side."
)


def refuse(subject: str, reasons: Mapping[str, str]) -> None:
    """Raise if there are `reasons`. Each says why a setting cannot work, and the way out."""
    if reasons:
        lines = [f"- {printable(name)}: {reason}" for name, reason in reasons.items()]
        raise InputError("\n".join([f"lrsearch cannot search this {subject}.", *lines]))


def scheduler_notes(description: str | None) -> tuple[str, ...]:
    if not description:
        return ()
    return (f"The scheduler ({description}) is set aside: the search finds the schedule.",)
