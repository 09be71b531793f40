"""Commands for writing a study."""

import json
from importlib import resources
from pathlib import Path
from typing import Annotated

import typer

from lrsearch.cli.options import Assignments, StudyFile
from lrsearch.core.errors import InputError


def init(path: Annotated[Path, typer.Argument(metavar="[STUDY]")] = Path("study.yaml")) -> None:
    """Write a commented starter study."""
    from lrsearch.cli.printing import command

    path = path / "study.yaml" if path.is_dir() else path
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with path.open("xb") as file:
            file.write(resources.files(__package__).joinpath("starter.yaml").read_bytes())
    except OSError as error:
        raise InputError(f"{path} was not written: {error.strerror}.") from None
    print(f"Wrote {path}. Next: {command('run', path)}")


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
