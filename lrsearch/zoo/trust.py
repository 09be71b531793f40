"""A run folder may be someone else's. Code that it names runs only if the user trusts it."""

from lrsearch.core.errors import InputError


def untrusted(what: str) -> InputError:
    return InputError(
        f"In this run's study, {what}, which is not run unasked. If you trust the folder as you "
        "would a script, pass trust=True (on the command line: --trust)."
    )
