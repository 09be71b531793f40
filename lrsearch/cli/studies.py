"""Commands for writing a study."""

import json
from importlib import resources
from pathlib import Path
from typing import Annotated

import typer

from lrsearch.cli.options import Assignments, StudyFile
from lrsearch.core.errors import InputError
from lrsearch.core.words import printable


def init(
    path: Annotated[Path, typer.Argument(metavar="[STUDY]")] = Path("study.yaml"),
    data: Annotated[
        Path | None, typer.Option(metavar="PATH", help="A table, or a folder of images.")
    ] = None,
    target: Annotated[
        str | None, typer.Option(metavar="COLUMN", help="The table's column to predict.")
    ] = None,
    assignments: Assignments = None,
) -> None:
    """Write a study for your --data, or a commented example."""
    from lrsearch.cli.printing import command

    path = path / "study.yaml" if path.is_dir() else path
    if path.exists():
        raise InputError(f"{path} exists and was left as it is. Give the new study another name.")
    if data:
        from lrsearch.zoo.starter import starter_study

        text, notes = starter_study(data, target, assignments or (), path.parent)
    elif target or assignments:
        raise InputError("--target and --set need --data, a table or a folder of images.")
    else:
        text, notes = resources.files(__package__).joinpath("starter.yaml").read_text("utf-8"), []
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with path.open("x", encoding="utf-8") as file:
            file.write(text)
    except OSError as error:
        raise InputError(f"{path} was not written: {error.strerror}.") from None
    print(*map(printable, notes), f"Wrote {path}. Next: {command('run', path)}", sep="\n")


def check(study: StudyFile, assignments: Assignments = None) -> None:
    """Try a study on a few batches; estimate its time and memory."""
    from lrsearch.cli.printing import estimate_text
    from lrsearch.config.source import StudySource

    source = StudySource.read(study).with_assignments(assignments or ())
    source.validate()
    from lrsearch.engine import checking

    print(estimate_text(study, checking.check(source)))


def schema() -> None:
    """Print the JSON Schema of a study, for editors."""
    from lrsearch.config.study import Study

    print(json.dumps(Study.model_json_schema(), indent=2))
