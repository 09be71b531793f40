"""Telling the user what a search refuses of a framework's set-up, and what it leaves out."""

from dataclasses import dataclass, field

from lrsearch.core.errors import InputError
from lrsearch.core.words import printable


@dataclass
class SupportReport:
    """Collects all findings first, so that the user need not discover them one run at a time.

    Attributes:
        subject: What is being adapted, such as "Trainer".
    """

    subject: str
    _refused: dict[str, str] = field(default_factory=dict, init=False)
    _left_out: dict[str, None] = field(default_factory=dict, init=False)

    def refuse(self, name: str, reason: str) -> None:
        """`name` would change the result. `reason` says why, and what to do instead."""
        self._refused.setdefault(name, reason)

    def leave_out(self, name: str) -> None:
        """`name` only logs or saves."""
        self._left_out[name] = None

    def raise_if_refused(self) -> None:
        if self._refused:
            lines = [f"- {printable(name)}: {reason}" for name, reason in self._refused.items()]
            raise InputError("\n".join([f"lrsearch cannot search this {self.subject}.", *lines]))

    def notes(self, *schedulers: str) -> tuple[str, ...]:
        """The lines to show before training. `schedulers` describe those that are set aside."""
        notes = []
        if schedulers:
            notes.append(
                f"The {self.subject}'s scheduler ({', '.join(schedulers)}) is set aside: the "
                "search finds the schedule."
            )
        if self._left_out:
            names = ", ".join(map(printable, self._left_out))
            notes.append(f"Left out, since they do not change what is learned: {names}.")
        return tuple(notes)
