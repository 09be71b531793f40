"""Tuning a script that has a training loop of its own."""

import itertools
import logging
import os
import re
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any

from lrsearch.analysis.tuned import chosen_rate, deciding_round
from lrsearch.api.launching import default_folder, named_after, start
from lrsearch.api.result import Result, stored_runs
from lrsearch.config.source import StudySource
from lrsearch.core.errors import InputError, RunError
from lrsearch.core.script_facts import LastRun
from lrsearch.store.last_run import read_last_run, write_last_run
from lrsearch.store.lock import lock
from lrsearch.store.reader import StoredRun, is_run

log = logging.getLogger(__name__)


def tune(
    command: Sequence[str | os.PathLike[str]] | str,
    *,
    train: bool = True,
    output: str | os.PathLike[str] | None = None,
    resume: bool = True,
    quiet: bool = False,
    **settings: Any,
) -> Result:
    """Find a script's learning rate with short trials, and then run it once at that rate.

    Args:
        command: Such as `["python", "train.py"]`. A `{name}` in it is a searched value.
        train: Whether the script is run to its end after the trials.
        settings: Keys of a study, such as `steps`, `metric`, `direction`, `space` and `budget`.

    Raises:
        RunError: If that last run has failed. The trials are kept, and the same call repeats it.
    """
    source = source_from_command(command).with_keywords(settings)
    folder = Path(output) if output else None
    return checked(tune_source(source, folder, train=train, resume=resume, quiet=quiet))


def checked(result: Result) -> Result:
    last = result.summary["script"]["last_run"]
    if last and last["exit_code"]:
        raise RunError(
            f"The script has exited with code {last['exit_code']}. Its trials are in "
            f"{result.folder}, and the same call runs it again."
        )
    return result


def source_from_command(command: Sequence[str | os.PathLike[str]] | str) -> StudySource:
    """A study named after the script, the module or the program.

    Its name has a prefix, since many scripts write to runs/train themselves.
    """
    words = command.split() if isinstance(command, str) else list(map(str, command))
    scripts = (Path(word).stem for word in words if re.fullmatch(r"[^=]*\.(py|sh)", word))
    modules = (later for word, later in itertools.pairwise(words) if word == "-m")
    name = next(itertools.chain(scripts, modules), Path(words[0]).stem if words else "")
    return StudySource({"name": f"tune-{name}", "command": command or ()}, Path.cwd())


def tune_source(
    source: StudySource,
    output: Path | None = None,
    *,
    train: bool = True,
    resume: bool = True,
    quiet: bool = False,
) -> Result:
    """The trials of a study with a `command`, and then its last run unless that has been done."""
    from lrsearch.execution.scripts.own_run import run_to_the_end
    from lrsearch.tracking import make_console, messages_on

    study = source.validate()
    folder = output or _folder_for(source)
    result = start(source, folder, resume=resume, quiet=quiet)
    [run], earlier = stored_runs(result), read_last_run(result.folder)
    race, is_due = deciding_round(run), train and not (earlier and earlier.exit_code == 0)
    if not (is_due and race and run.info.script and run.progress.status == "finished"):
        return result
    with ExitStack() as undo, messages_on(make_console(), quiet):
        undo.callback(lock(run.folder).release)
        log.info("Running the script with %s.", chosen_rate(run))
        write_last_run(run.folder, LastRun())
        ended = run_to_the_end(study, run.info.script, race.next_values, source.base)
        write_last_run(run.folder, ended)
    return Result(run, source=source)


def _folder_for(source: StudySource) -> Path:
    """runs/<name>, or the next beside it if that holds another command or an older script."""
    from lrsearch.engine.setup import is_run_of

    first = default_folder(source.validate().name)
    later = (named_after(first, str(number)) for number in itertools.count(2))

    def fits(folder: Path) -> bool:
        with suppress(InputError):  # it is damaged
            if is_run(folder):
                return is_run_of(source, StoredRun.read(folder))
        return not folder.exists()

    return next(filter(fits, itertools.chain([first], later)))
