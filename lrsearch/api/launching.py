"""What every call that trains goes through: choose the folder, launch, and give a `Result`."""

import itertools
import re
from datetime import datetime
from pathlib import Path
from typing import TYPE_CHECKING, Any

from lrsearch.api.result import FoldedResult, Result
from lrsearch.config.source import StudySource
from lrsearch.engine.ranks import rank_and_size
from lrsearch.engine.stopping import Interrupted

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
    from lrsearch.engine.torchrun import launch_on_ranks

    folder = output or default_folder(str(source.data.get("name", "study")))
    order = Launch(source, folder if resume else unused_beside(folder), resume, **options)
    return result_of(launch(order) if is_alone else launch_on_ranks(order), source)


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


def default_folder(name: str, timestamped: bool = False) -> Path:
    safe = re.sub(r"[^\w.-]+", "-", name).strip(".-") or "study"
    if not timestamped:
        return Path("runs", safe)
    return unused_beside(Path("runs", f"{safe}-{datetime.now():%Y%m%d-%H%M%S}"))


def unused_beside(folder: Path) -> Path:
    """`folder` if nothing is in it; otherwise the first free one of folder-2, folder-3, ..."""
    folder = folder if folder.name not in ("", "..") else folder.resolve()
    numbered = (folder.with_name(f"{folder.name}-{number}") for number in itertools.count(2))
    options = itertools.chain([folder], numbered)
    return next(p for p in options if not p.exists() or (p.is_dir() and not any(p.iterdir())))
