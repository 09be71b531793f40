"""Commands that train."""

import enum
import json
import sys
from collections.abc import Callable
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from lrsearch.cli.options import (
    AsJson,
    Assignments,
    Device,
    Quiet,
    RunFolder,
    StudyFile,
    output_option,
)
from lrsearch.cli.tune_command import tune_and_print
from lrsearch.core.errors import InputError

if TYPE_CHECKING:
    from lrsearch.api.result import Result

_INTERRUPTED = 130
_BASELINE_HELP = "Compare with other settings: --baseline lr=3e-4 --baseline envelope=cosine."


class ReplayTarget(enum.StrEnum):
    latest = "latest"
    best = "best"


def run(
    study: StudyFile,
    output: Annotated[Path | None, output_option("FOLDER", "By default runs/<name>.")] = None,
    assignments: Assignments = None,
    fresh: Annotated[bool, typer.Option("--fresh", help="Start over in a new folder.")] = False,
    quiet: Quiet = False,
) -> None:
    """Train a study while searching its settings. The same command resumes."""
    from lrsearch.api.launching import start
    from lrsearch.config.source import StudySource

    source = StudySource.read(study).with_assignments(assignments or ())
    if source.data.get("command"):
        tune_and_print(source, output, train=True, fresh=fresh, quiet=quiet)
    else:
        _train_and_print(lambda: start(source, output, resume=not fresh, quiet=quiet))


def replay(
    folder: RunFolder,
    to: Annotated[
        ReplayTarget | None,
        typer.Option(help="Where to stop: by default latest, and with --all-data best."),
    ] = None,
    seed: Annotated[int | None, typer.Option(help="Train with this seed.")] = None,
    epochs: Annotated[
        int | None, typer.Option(help="Stretch the rates over this many epochs.")
    ] = None,
    study: Annotated[Path | None, typer.Option(help="Train this study instead.")] = None,
    all_data: Annotated[
        bool, typer.Option("--all-data", help="Train on the validation data too.")
    ] = False,
    output: Annotated[
        Path | None, output_option("FOLDER", "By default DIR-replay, or DIR-all-data.")
    ] = None,
    quiet: Quiet = False,
) -> None:
    """Train with the rates that a run has found, without searching."""
    from lrsearch.api import replaying

    options: dict[str, Any] = {"seed": seed, "epochs": epochs, "study": study, "output": output}
    given = {key: value for key, value in options.items() if value is not None}
    given |= {"to": to and to.value, "all_data": all_data}
    _train_and_print(lambda: replaying.replay(folder, quiet=quiet, **given))


def verify(
    folder: RunFolder,
    seeds: Annotated[int, typer.Option(help="Each seed costs two plain runs.")] = 3,
    baseline: Annotated[
        list[str] | None, typer.Option(metavar="KEY=VALUE", help=_BASELINE_HELP)
    ] = None,
    device: Device = "auto",
    as_json: AsJson = False,
    quiet: Quiet = False,
) -> None:
    """Check on new seeds whether the found settings beat your own."""
    from lrsearch.api import verifying
    from lrsearch.config import yaml

    named = {}
    for name, equals, text in (each.partition("=") for each in baseline or ()):
        if not (name and equals):
            raise InputError(f"--baseline takes KEY=VALUE, as in lr=3e-4, not {name!r}.")
        named[name.strip()] = yaml.Document(text, f"--baseline {name}").data
    try:
        found = verifying.verify(folder, seeds, baseline=named, device=device, quiet=quiet)
    except KeyboardInterrupt:
        print("Interrupted. The same command resumes.", file=sys.stderr)
        raise typer.Exit(_INTERRUPTED) from None
    print(json.dumps(asdict(found), indent=2) if as_json else found)


def extend(
    folder: RunFolder,
    epochs: Annotated[int, typer.Option(help="The new total, with those already trained.")],
    output: Annotated[Path | None, output_option("FOLDER", "By default DIR-N-epochs.")] = None,
    quiet: Quiet = False,
) -> None:
    """Go on with a finished search for more epochs, in a new folder."""
    from lrsearch.api import extending

    _train_and_print(lambda: extending.extend(folder, epochs=epochs, output=output, quiet=quiet))


def find_lr(
    study: StudyFile, assignments: Assignments = None, as_json: AsJson = False, quiet: Quiet = False
) -> None:
    """Find a good starting rate with a few short trials."""
    from lrsearch.api.replaying import bracket
    from lrsearch.cli.printing import frame_text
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
        print(frame_text(found.probes))
        print(f"\nlr: {found.lr:.3g}  # {found.reason}; cost {found.cost_epochs:.2g} epochs")


def _train_and_print(train: Callable[[], "Result"]) -> None:
    from lrsearch.cli.closing import closing_text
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
