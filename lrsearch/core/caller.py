"""Advice in the words of whoever called: the flags of the command, or the keywords of Python."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

_is_command = ContextVar("is_command", default=False)


@contextmanager
def called_as_a_command() -> Iterator[None]:
    token = _is_command.set(True)
    try:
        yield
    finally:
        _is_command.reset(token)


def phrase(*, python: str, command: str) -> str:
    return command if _is_command.get() else python


def start_anew() -> str:
    """The end of a sentence that says how to leave a run folder alone and start another."""
    return f"start a new run beside it with {phrase(python='resume=False', command='--fresh')}"
