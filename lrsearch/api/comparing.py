"""The public way to put runs side by side."""

import os
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence

from lrsearch.analysis import Comparison
from lrsearch.api.result import Result, as_result, opened
from lrsearch.store.reader import StoredRun

Run = str | os.PathLike[str] | Result


def compare(*runs: Run | Iterable[Run] | Mapping[str, Run]) -> Comparison:
    """Compare runs, given as folders or results. A run with folds counts as one run for each.

    Runs are labelled by their folders; for other labels, pass a mapping from label to run.
    """
    given: list[tuple[str | None, Result]] = []
    for each in runs:
        if isinstance(each, Mapping):
            given += [(str(label), as_result(run)) for label, run in each.items()]
        elif isinstance(each, str | os.PathLike | Result):
            given.append((None, as_result(each)))
        else:
            given += [(None, as_result(run)) for run in each]
    labelled: dict[str, StoredRun] = {}
    for label, (_, result) in zip(_labels(given), given, strict=True):
        folds = {f"{label}/{fold.folder.name}": opened(fold).stored for fold in result.folds}
        labelled |= folds or {label: opened(result).stored}
    return Comparison(labelled)


def _labels(given: Sequence[tuple[str | None, Result]]) -> list[str]:
    """A folder's name; its path where names clash; and a number where paths do too."""
    names = [label or result.folder.resolve().name for label, result in given]
    seen: Counter[str] = Counter()
    labels = []
    for name, (label, result) in zip(names, given, strict=True):
        chosen = name if label or names.count(name) == 1 else result.folder.as_posix()
        seen[chosen] += 1
        labels.append(chosen if seen[chosen] == 1 else f"{chosen} ({seen[chosen]})")
    return labels
