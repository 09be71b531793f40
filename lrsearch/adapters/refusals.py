"""Telling the user of all that an adapter refuses at once."""

from collections.abc import Mapping

from lrsearch.core.errors import InputError
from lrsearch.core.words import printable

ONE_PROCESS = (
    "a branch trains in one process. Start the script with plain python and a Trainer for one "
    "device; the search's devices=[...] then trains branches side by side."
)
_TUNE = "Or tune your script as it is: lrsearch tune -- python train.py"


def refuse(subject: str, reasons: Mapping[str, str]) -> None:
    """Raise if there are `reasons`. Each says why a setting cannot work, and the way out."""
    if reasons:
        lines = [f"- {printable(name)}: {reason}" for name, reason in reasons.items()]
        raise InputError("\n".join([f"lrsearch cannot search this {subject}.", *lines, _TUNE]))
