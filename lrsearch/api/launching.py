"""What every call that trains goes through: choose the folder, launch, and give a `Result`."""

import itertools
import re
from collections.abc import Iterator
from contextlib import suppress
from datetime import datetime
from pathlib import Path
from typing import TYPE_CHECKING, Any

from lrsearch.api.result import FoldedResult, Result
from lrsearch.config.resolved import differences, resolved
from lrsearch.config.source import StudySource
from lrsearch.core.errors import InputError
from lrsearch.engine.ranks import rank_and_size
from lrsearch.engine.stopping import Interrupted
from lrsearch.store.reader import StoredRun

if TYPE_CHECKING:
    from lrsearch.engine.launch import Launched


def start(
    source: StudySource, output: Path | None = None, *, resume: bool = True, **options: Any
) -> Result:
    """Run a study, by default in `runs/<name>`. `options` are those of `Launch`."""
    is_alone = rank_and_size()[1] == 1
    if is_alone:
        source.validate()  # a study with a typo should not have to wait for torch's import
    from lrsearch.engine.launch import Launch, launch

    folder = output or default_folder(str(source.data.get("name", "study")))
    order = Launch(source, folder if resume else unused_beside(folder), resume, **options)
    if is_alone:
        return result_of(launch(order), source)
    from lrsearch.engine.torchrun import launch_on_ranks

    return result_of(launch_on_ranks(order), source)


def result_of(launched: "Launched", source: StudySource) -> Result:
    """Raises `Interrupted`, which holds the result, if a signal stopped the launch."""
    folder, runs, result = launched.folder, launched.runs, None
    if runs and runs[0].folder == folder:
        result = Result(runs[0], source=source, task=launched.task)
    elif runs:
        folds = tuple(Result(run, source=source) for run in runs)
        result = FoldedResult(folder, folds, source.validate().folds or 0)
    if result and not launched.is_interrupted:
        return result
    interrupt = Interrupted(f"what was found so far: lrsearch.load({str(folder)!r})")
    interrupt.result = result
    raise interrupt


def check_finished(result: Result) -> None:
    if (status := result.summary["status"]) != "finished":
        raise InputError(
            f"{result.folder} has not finished: it is {status}. To resume it, repeat the command "
            "or call that started it."
        )


def default_folder(name: str, timestamped: bool = False) -> Path:
    safe = re.sub(r"[^\w.-]+", "-", name).strip(".-") or "study"
    if not timestamped:
        return Path("runs", safe)
    return unused_beside(Path("runs", f"{safe}-{datetime.now():%Y%m%d-%H%M%S}"))


def named_after(folder: Path, suffix: str) -> Path:
    """A folder beside this one, such as runs/digits-replay."""
    folder = folder.resolve() if folder.name in ("", "..") else folder
    return folder.with_name(f"{folder.name}-{suffix}")


def unused_beside(folder: Path) -> Path:
    """`folder` if nothing is in it; otherwise the first free one of folder-2, folder-3, ..."""
    return next(filter(_is_unused, _numbered(folder)))


def interrupted_or_unused(folder: Path, source: StudySource) -> Path:
    """Like `unused_beside`, unless one of those folders holds an interrupted run of this study."""
    study = resolved(source.validate())

    def resumes(option: Path) -> bool:
        with suppress(InputError):  # it holds something else
            run = StoredRun.read(option)
            return run.progress.status == "interrupted" and not any(differences(run.study, study))
        return False

    return next(each for each in _numbered(folder) if _is_unused(each) or resumes(each))


def _numbered(folder: Path) -> Iterator[Path]:
    yield folder
    yield from (named_after(folder, str(number)) for number in itertools.count(2))


def _is_unused(path: Path) -> bool:
    return not path.exists() or (path.is_dir() and not any(path.iterdir()))
