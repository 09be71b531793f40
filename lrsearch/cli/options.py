"""Arguments that several commands take."""

from pathlib import Path
from typing import Annotated, Any

import typer

StudyFile = Annotated[Path, typer.Argument(metavar="STUDY", help="A study file.")]
RunFolder = Annotated[Path, typer.Argument(metavar="DIR", help="A run folder.")]
Assignments = Annotated[
    list[str] | None,
    typer.Option("--set", metavar="KEY=VALUE", help="Override a study key: --set search.budget=4."),
]
Quiet = Annotated[bool, typer.Option("--quiet", "-q", help="Show no progress.")]
AsJson = Annotated[bool, typer.Option("--json", help="Print JSON.")]
Device = Annotated[str, typer.Option(help="auto, cpu, cuda, cuda:N or mps.")]
Trust = Annotated[bool, typer.Option("--trust", help="Run the code that the study names.")]
Weights = Annotated[
    str,
    typer.Option(
        help="best or latest; or, if the study kept them, average, epoch-5, best-valid_f1..."
    ),
]


def output_option(metavar: str, help: str) -> Any:
    return typer.Option("--output", "-o", metavar=metavar, help=help)
