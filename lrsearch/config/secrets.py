"""Reading secrets from the environment, and keeping them out of logs and messages."""

import os
import re
from collections.abc import Iterable
from urllib.parse import unquote

from lrsearch.config.resolved import redact
from lrsearch.config.tracking import VARIABLE
from lrsearch.core.errors import InputError

_SECRET_NAME = re.compile(r"(API_?KEY|ACCESS_KEY(_ID)?|TOKEN|SECRET|PASSWORD)$")
_SHORTEST = 4


def expand(template: str) -> str:
    """`template` with each ${NAME} read from the environment."""
    if missing := [name for name in VARIABLE.findall(template) if not os.environ.get(name)]:
        raise InputError(f"the environment variable {missing[0]} is not set")
    return VARIABLE.sub(lambda match: os.environ[match[1]], template)


def scrub(text: str, templates: Iterable[str] = ()) -> str:
    """`text` without the secrets of these URLs, nor those that libraries read by themselves."""
    secrets = {value for name, value in os.environ.items() if _SECRET_NAME.search(name)}
    for template in templates:
        values = [os.environ.get(name, "") for name in VARIABLE.findall(template)]
        for value in (*values, *re.findall(r"://[^/:@]*:(\S*)@", template)):
            # A library's error quotes the part of a URL that it could not use.
            secrets |= {value, *re.split(r"[:/@?&=]", value.rpartition("://")[2])}
    secrets |= set(map(unquote, secrets))
    for secret in sorted(secrets, key=len, reverse=True):
        text = text.replace(secret, "***") if len(secret) >= _SHORTEST else text
    return redact(text)


def describe(error: BaseException, templates: Iterable[str] = ()) -> str:
    """An error in one line that is safe to log."""
    is_ours = isinstance(error, InputError) or type(error) is RuntimeError
    text = str(error) if is_ours else f"{type(error).__name__}: {error}"
    return scrub(text, templates).partition("\n")[0]
