"""The public surface: one line for each name that the manual shows, and so promises.

To add to it: python -m tests.compatibility.surface
"""

import inspect
import re
from dataclasses import fields
from pathlib import Path
from typing import get_args

import typer

import lrsearch
from lrsearch.analysis.figures.plots import Plots
from lrsearch.cli import app
from lrsearch.config.data import DataSettings
from lrsearch.config.dimensions import Dimension, GammaRange
from lrsearch.config.model import ModelSettings
from lrsearch.config.search import Bracket
from lrsearch.config.study import Study
from lrsearch.store.verification import Verification
from tests.tiny import ROOT

PINNED = Path(__file__).with_name("surface.txt")


def _arguments(name, function):
    yield name
    for place, parameter in enumerate(inspect.signature(function).parameters.values()):
        is_placed = parameter.kind is parameter.POSITIONAL_OR_KEYWORD
        if parameter.name != "self":
            yield f"{name}({f'{place}: ' if is_placed else ''}{parameter.name})"


def _python():
    for name in lrsearch.__all__:
        value = getattr(lrsearch, name)
        if inspect.isfunction(value) or value is lrsearch.Task:
            yield from _arguments(f"lrsearch.{name}", value)
            continue
        yield f"lrsearch.{name}"
        for member, item in vars(value).items() if inspect.isclass(value) else ():
            if not member.startswith("_"):
                path = f"lrsearch.{name}.{member}"
                yield from _arguments(path, item) if inspect.isfunction(item) else [path]


def _returned():
    """What the public calls give, though its class is not exported."""
    for name, method in vars(Plots).items():
        if not name.startswith("_"):
            yield from _arguments(f"lrsearch.Result.plot.{name}", method)
    yield from (f"lrsearch.verify().{field.name}" for field in fields(Verification))


def _commands():
    for name, command in typer.main.get_command(app).commands.items():
        flags = [flag for each in command.params for flag in each.opts if flag.startswith("-")]
        yield from (f"command {name} {flag}".strip() for flag in ["", *flags])


def _keys(model, prefix):
    def sections(annotation):
        if hasattr(annotation, "model_fields"):
            yield annotation
        for inner in get_args(annotation):
            yield from sections(inner)

    for name, field in model.model_fields.items():
        yield f"key {prefix}{name}"
        for section in sections(field.annotation):
            yield from _keys(section, f"{prefix}{name}.")


def _kinds(section):
    for kind in section.__subclasses__():
        yield kind
        yield from _kinds(kind)


def _everything():
    loose = {
        "": Study,
        "search.bracket.": Bracket,
        "search.gammas.": GammaRange,
        "search.space.*.": Dimension,
    }
    keys = [key for prefix, model in loose.items() for key in _keys(model, prefix)]
    for prefix, section in (("data.", DataSettings), ("model.", ModelSettings)):
        keys += [key for kind in _kinds(section) for key in _keys(kind, prefix)]
    return {*_python(), *_returned(), *_commands(), *keys}


def is_shown(line, manual):
    """Whether each name of the line stands in the manual's code."""
    _, *names = re.findall(r"[A-Za-z_-][\w-]*", line)
    return all(re.search(rf"(?<![\w-]){name}(?![\w-])", manual) for name in names)


def code_in(folder):
    pages = [folder / "README.md", *(folder / "docs").glob("*.md")]
    text = "\n".join(page.read_text("utf-8") for page in pages)
    return "\n".join(re.findall(r"```.*?```|`[^`]+`", text, re.S))


def surface():
    manual = code_in(ROOT)
    return sorted(line for line in _everything() if is_shown(line, manual))


if __name__ == "__main__":
    kept = PINNED.read_text().splitlines() if PINNED.exists() else []
    PINNED.write_text("\n".join(sorted({*kept, *surface()})) + "\n")
