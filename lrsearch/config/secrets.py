"""The one place that knows what a secret looks like, and removes it.

In settings, `hidden` puts a `${NAME}` in a secret's place, and `revealed` reads that from the
environment just before the user's code gets it. In messages, `scrub` puts `***` there.
"""

import functools
import json
import logging
import os
import re
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from typing import Any
from urllib.parse import parse_qsl, quote, unquote

from lrsearch.core.errors import InputError, Key

VARIABLE = re.compile(r"\$\{([A-Za-z_]\w*)\}")
_PREFIX = "LRSEARCH_"
_SHORTEST = 4

# Names are matched in snake case, whatever case they were written in.
_PASSWORD = re.compile(
    r"(pass(word|wd|phrase)|(^|_)secret|(db|user)_(pass|pw|pwd)|(^|_)authorization|webhook(_url)?"
    r"|(^|_)(api|access|secret|private|account|auth|license|subscription)_?key(_id)?)$"
)
_TOKEN = re.compile(r"(token|(^|_)(auth|bearer|cookie|credentials?|jwt|pat))$")
_WORD_PIECE = re.compile(
    r"(^|_)(pad|padding|bos|eos|eot|sos|unk|unknown|oov|sep|cls|class|mask|start|end|stop|blank"
    r"|special|delimiter|image|audio|video|lang|language|first|last|next|per)_?token$"
)
_KEY = re.compile(r"(?<!cache)(^|_)key$")
_SIGNED = re.compile(r"(^|_)(key|sig|signature|code|pw|pwd|pass)$")
_RANDOM = re.compile(r"(?=[a-z]*\d)(?=\d*[a-z])[a-z\d]{20}", re.IGNORECASE)

# A password may hold nearly anything, so it reaches to the last @. A port is no password.
_LOGIN = re.compile(
    r"(?<![\w+.-])(?P<scheme>[\w+.-]+)://(?![A-Z]:[/\\])"
    r"(?P<secret>[^/:\s]*:(?!\d+[/\s,)'\"])(?:(?!://).){0,500}|[^/:?\s]+)@"
)
_QUERY = re.compile(r"(?:://|url: /)[^?\s]*\?(?P<secret>[^\s'\"]+)")
_ASSIGNMENT = re.compile(
    r"(?<![\w-])(?=(?P<name>[\w-]+)"
    r"(?:(?:['\"]?: ?| ?= ?)(?P<quote>['\"])|=|(?<=[a-z]) (?!-))"
    r"(?P<secret>(?(quote)[^'\"\n]+|[^\s'\";&,)]+)))"
)
_ISSUED = re.compile(
    r"(?:\b(?:Bearer|Authorization: \w+) (?=[\w.~+/=-]{8})|hooks\.slack\.com/services/"
    r"|/api/webhooks/|\b(?=(?:hf_|gh[opsur]_|github_pat_|glpat-|sk-|xox[abp]-)[\w-]*?[A-Za-z\d]{20}"
    r"|A[KS]IA[A-Z\d]{16}|eyJ[\w-]{8,}\.eyJ))(?P<secret>[\w.~+/=-]*[\w=])"
)

_seen: set[str] = set()
"""The secrets of this process's studies. An error may quote one with nothing around it to tell."""


def expand(template: str) -> str:
    """`template` with each ${NAME} read from the environment."""
    if missing := [name for name in VARIABLE.findall(template) if not os.environ.get(name)]:
        raise InputError(f"the environment variable {missing[0]} is not set")
    return VARIABLE.sub(lambda match: os.environ[match[1]], template)


def hidden(data: Any, key: Key = ()) -> Any:
    """Settings with a ${NAME} in place of each secret. `key` is where they stand in a study."""
    return _hidden(data, key, False, _secret_variables())


def _hidden(data: Any, key: Key, is_secret: bool, variables: Mapping[str, str]) -> Any:
    if isinstance(data, Mapping):
        # The keys of a built-in table's settings are its columns, and one may be called "password".
        has_columns = key == ("data",) and not re.search("[:.]", str(data.get("name")))
        return {
            name: item
            if has_columns and isinstance(item, Mapping)
            else _hidden(item, (*key, name), is_secret or _is_secret(name, item), variables)
            for name, item in data.items()
        }
    if isinstance(data, list | tuple):
        flags = [each if isinstance(each, str) and each[:2] == "--" else "" for each in ("", *data)]
        return [
            item  # a schedule has a number for each step
            if type(item) is float
            else _hidden(item, (*key, at), is_secret or _is_secret(flags[at], item), variables)
            for at, item in enumerate(data)
        ]
    if not (isinstance(data, str) or (is_secret and type(data) is int)):
        return data
    used = Counter[str]()

    def reference(secret: str, part: str) -> str:
        _remember(secret)
        used[part] += 1
        words = (*key, part, used[part] if used[part] > 1 else "")
        own = _PREFIX + "_".join(re.findall(r"[A-Z\d]+", " ".join(map(str, words)).upper()))
        return f"${{{variables.get(secret, own)}}}"

    text = str(data)
    if is_secret and _is_literal(text):
        return reference(text, "")
    for secret in sorted(filter(_is_distinctive, variables), key=len, reverse=True):
        if secret in text:
            text = text.replace(secret, reference(secret, ""))
    return _replaced(text, reference, _is_signed)


def revealed(data: Any, name: str = "") -> Any:
    """Arguments with their secrets read from the environment. Any other ${text} stays as it is."""
    if type(data) is dict:
        return {key: revealed(item, str(key)) for key, item in data.items()}
    if type(data) in (list, tuple):
        return type(data)(revealed(item, name) for item in data)
    if type(data) is not str:
        return data

    def value(match: re.Match[str]) -> str:
        if not match[1].isupper() or not ("://" in data or any(map(_may_be, (name, match[1])))):
            return match[0]
        if not (secret := os.environ.get(match[1])):
            raise InputError(
                f"{name}: {data} needs the environment variable {match[1]}, which is not set. "
                "A run folder keeps no secrets, so set it to the secret that belongs there."
            )
        _remember(secret)
        return secret

    return VARIABLE.sub(value, data)


def holds_secret(text: str) -> bool:
    """Whether an attribute's text must stay out of a checkpoint. This is quick for plain words."""
    if any(secret in text and _is_distinctive(secret) for secret in tuple(_seen)):
        return True
    return "://" in text and _replaced(text, lambda secret, part: "***", _is_signed) != text


def is_same_but_for_secrets(one: Any, other: Any) -> bool:
    """Whether two settings are equal, if a ${NAME} in either may stand for any text."""
    texts = [json.dumps(each, sort_keys=True, default=repr) for each in (one, other)]
    return any(
        re.fullmatch(r'(?:[^"\\]|\\.)*'.join(map(re.escape, parts)), text)
        for template, text in (texts, texts[::-1])
        if len(parts := re.split(r"\$\{[A-Z_][A-Z\d_]*\}", template)) > 1
    )


def scrub(text: str, templates: Iterable[str] = ()) -> str:
    """A message without secrets. All that these URLs read from the environment counts as one."""
    secrets = {*_seen, *_secret_variables()}
    for template in templates:
        values = [os.environ.get(name, "") for name in VARIABLE.findall(template)]
        for value in (*values, *re.findall(r"://[^/:@]*:(.*)@", template)):
            # A library's error quotes the part of a URL that it could not use.
            secrets |= {value, *re.split(r"[:/@?&=]", value.rpartition("://")[2])}
    secrets |= {*map(unquote, secrets), *(quote(each, "", errors="replace") for each in secrets)}
    for secret in sorted(filter(_is_literal, secrets), key=len, reverse=True):
        if _is_distinctive(secret):
            text = text.replace(secret, "***")
        elif len(secret) >= _SHORTEST:  # the password "test" is not in "test_loss"
            text = re.sub(rf"(?<!\w){re.escape(secret)}(?!\w)", "***", text)
    return _replaced(text, lambda secret, part: "***", bool)


def scrub_record(record: logging.LogRecord) -> bool:
    """A filter for log handlers. It changes the record, so the user's handlers are safe too."""
    record.msg, record.args = scrub(record.getMessage()), None
    return True


def describe(error: BaseException, templates: Iterable[str] = ()) -> str:
    """An error in one line that is safe to log."""
    is_ours = isinstance(error, InputError) or type(error) is RuntimeError
    text = str(error) if is_ours else f"{type(error).__name__}: {error}"
    return scrub(text, templates).partition("\n")[0]


def _replaced(
    text: str, marker: Callable[[str, str], str], hides_query: Callable[[str], bool]
) -> str:
    """`text` with `marker(secret, part)` for each secret that shows by its form."""
    rules: list[tuple[str, re.Pattern[str], Callable[[re.Match[str]], bool]]] = [
        ("login", _LOGIN, _is_private_login),
        ("query", _QUERY, lambda match: hides_query(match["secret"])),
        ("", _ISSUED, bool),
        ("", _ASSIGNMENT, _assigns_a_secret),
    ]
    for part, pattern, applies in rules:
        pieces, end = [], 0
        for match in pattern.finditer(text):
            if match.start("secret") >= end and _is_literal(match["secret"]) and applies(match):
                pieces += [text[end : match.start("secret")], marker(match["secret"], part)]
                end = match.end("secret")
        text = "".join(pieces) + text[end:]
    return text


def _is_private_login(match: re.Match[str]) -> bool:
    """A plain user's name, as in sftp://me@host, is no secret. On the web it is a token."""
    user, colon, password = match["secret"].partition(":")
    if colon:
        return _is_literal(password) or bool(_RANDOM.search(user))
    return "http" in match["scheme"] or not re.fullmatch(r"[a-z_.-]{1,12}", user)


def _is_signed(query: str) -> bool:
    """Whether a query grants access. One such as ?version=2 is an ordinary setting."""
    return any(
        _is_literal(value)
        and (_may_be(name) or _SIGNED.search(_snake(name)) or _RANDOM.search(value))
        for name, value in parse_qsl(query)
    ) or ("=" not in query and bool(_RANDOM.search(query)))


def _assigns_a_secret(match: re.Match[str]) -> bool:
    """As in password=x, "token": "x" and --api-key x; not as in "the password is wrong"."""
    name = match["name"]
    if match.string[match.end("name") : match.start("secret")] == " " and name[:2] != "--":
        return False
    return name.lower() == "pwd" or _is_secret(name, match["secret"])


def _is_secret(name: object, value: Any) -> bool:
    """By its name; and where ordinary settings have such names too, by its value as well."""
    name = _snake(str(name))
    if _PASSWORD.search(name):
        return not isinstance(value, int) or value >= 1000
    if not _may_be(name):
        return False
    if not isinstance(value, str):
        return isinstance(value, Mapping | list | tuple) and not name.endswith(("token", "key"))
    if _KEY.search(name):
        return bool(_RANDOM.search(value))
    return len(value) >= 6 and not re.match(r"\s*[<\[]", value)  # not a tokenizer's <tool>


@functools.lru_cache(4096)
def _may_be(name: str) -> bool:
    snake = _snake(name)
    is_named_so = any(pattern.search(snake) for pattern in (_PASSWORD, _TOKEN, _KEY))
    return name.startswith(_PREFIX) or (is_named_so and not _WORD_PIECE.search(snake))


@functools.lru_cache(4096)
def _snake(name: str) -> str:
    return re.sub(r"(?<=[a-z])(?=[A-Z])|\W+", "_", name).lower()


def _is_literal(text: str) -> bool:
    """Whether there is more to it than a ${NAME} or a ***."""
    return bool(VARIABLE.sub("", text).replace("***", "").strip(":/ "))


def _is_distinctive(secret: str) -> bool:
    """Whether ordinary text is unlikely to hold it, as it may the password "postgres"."""
    return len(secret) >= 8 and not re.fullmatch(r"[a-z]{1,15}", secret)


def _secret_variables() -> dict[str, str]:
    """The names of the environment's secrets, by their values."""
    return {
        value: name
        for name, value in sorted(os.environ.items())
        if name.isupper() and value and (name.startswith(_PREFIX) or _is_secret(name, value))
    }


def _remember(secret: str) -> None:
    """Keep it for `scrub`, with the parts that an error may quote alone, such as a password."""
    parts = re.split(r"[:&= ]", secret)
    _seen.update([secret, secret.partition(":")[2], *filter(_RANDOM.search, parts)])
