"""Commands that train."""

import enum
import json
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from lrsearch.cli.options import AsJson, Assignments, Quiet, RunFolder, StudyFile

if TYPE_CHECKING:
    from lrsearch.api.result import Result

commands = typer.Typer()
_INTERRUPTED = 130


class Destination(enum.StrEnum):
    latest = "latest"
    best = "best"


@commands.command()
def run(
    study: StudyFile,
    output: Annotated[
        Path | None, typer.Option("--output", "-o", metavar="DIR", help="By default runs/<name>.")
    ] = None,
    assignments: Assignments = None,
    fresh: Annotated[bool, typer.Option("--fresh", help="Start a new folder beside it.")] = False,
    quiet: Quiet = False,
) -> None:
    """Search. The same command again resumes."""
    from lrsearch.api.launching import start
    from lrsearch.config.source import StudySource

    source = StudySource.read(study).with_assignments(assignments or ())
    _conclude(lambda: start(source, output, resume=not fresh, quiet=quiet))


@commands.command()
def replay(
    folder: RunFolder,
    to: Annotated[Destination, typer.Option(help="The weights to end at.")] = Destination.latest,
    seed: Annotated[int | None, typer.Option(help="Another seed.")] = None,
    epochs: Annotated[int | None, typer.Option(help="Stretch the schedule to this.")] = None,
    study: Annotated[Path | None, typer.Option(help="Apply the schedule to this study.")] = None,
    output: Annotated[
        Path | None, typer.Option("--output", "-o", metavar="DIR", help="By default DIR-replay.")
    ] = None,
    quiet: Quiet = False,
) -> None:
    """Train a run's schedule again, without searching."""
    from lrsearch.api import replaying

    given = {key: value for key, value in (("seed", seed), ("epochs", epochs)) if value is not None}
    _conclude(
        lambda: replaying.replay(
            folder, to=to.value, study=study, output=output, quiet=quiet, **given
        )
    )


@commands.command("find-lr")
def find_lr(
    study: StudyFile, assignments: Assignments = None, as_json: AsJson = False, quiet: Quiet = False
) -> None:
    """Bracket the rate to start from, and train no further."""
    from lrsearch.api.replaying import bracket
    from lrsearch.config.source import StudySource
    from lrsearch.engine.ranks import follow_silently, is_follower

    source = StudySource.read(study).with_assignments(assignments or ())
    if is_follower():
        follow_silently(lambda: bracket(source, quiet))
        return
    found = bracket(source, quiet)
    if as_json:
        probes = json.loads(found.probes.to_json(orient="records", double_precision=15))
        print(json.dumps(vars(found) | {"probes": probes}, indent=2))
    else:
        print(found.probes.to_string(index=False, float_format="{:.4g}".format, na_rep="-"))
        print(f"\nlr: {found.lr:.3g}  # {found.reason}; cost {found.cost_epochs:.2g} epochs")


def _conclude(train: Callable[[], "Result"]) -> None:
    from lrsearch.cli.text import closing_text
    from lrsearch.engine.ranks import follow_silently, is_follower
    from lrsearch.engine.stopping import Interrupted

    if is_follower():
        follow_silently(train)
        return
    try:
        result = train()
    except Interrupted as interrupt:
        result = interrupt.result
    print(closing_text(result))
    if result.summary["status"] != "finished":
        raise typer.Exit(_INTERRUPTED)
