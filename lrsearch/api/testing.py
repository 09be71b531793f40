"""Evaluating a run's weights on a split of its data."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, Literal

from lrsearch.analysis.summary import mean_scores
from lrsearch.api.result import Result, as_result, opened
from lrsearch.api.searching import PathLike
from lrsearch.core.errors import InputError, did_you_mean
from lrsearch.engine.jobs import OpenJob, open_job
from lrsearch.engine.staleness import check_same_data
from lrsearch.execution.local import evaluate_once

_SPLITS = ("train", "valid", "test")


def test(
    run: PathLike | Result,
    *,
    split: Literal["train", "valid", "test"] = "test",
    weights: str = "best",
    task: Any = None,
    **settings: Any,
) -> dict[str, float]:
    """The loss and metrics of a run's weights, such as {"test_loss": ...}; over folds, their mean.

    This runs the code that the study names. Keywords override the study's keys.
    """
    if split not in _SPLITS:
        raise InputError(f"There is no split {split!r}{did_you_mean(split, _SPLITS)}")
    result = as_result(run)
    if split == "valid" and opened(result).stored.study["search"].get("all_data"):
        raise InputError(
            f"{result.folder} was trained on its validation data too, so a score on that would "
            "flatter it. Use the test split."
        )
    found = []
    for each in result.folds or [result]:
        state = opened(each).stored.export(weights)
        check_same_data(
            opened(each).stored, opened(each).source_to_rerun(task).with_keywords(settings)
        )
        with job_of(each, weights, task, settings) as ready:
            values = opened(each).stored.values_of(weights)
            found.append(evaluate_once(ready.job, ready.batch_source, values, state, split))
    return {f"{split}_{name}": value for name, value in mean_scores(found).items()}


test.__test__ = False  # type: ignore[attr-defined]  # or pytest collects it wherever it is imported


@contextmanager
def job_of(result: Result, weights: str, task: Any, settings: dict[str, Any]) -> Iterator[OpenJob]:
    """A stored run's job, in the variant of the task that those weights belong to."""
    run = opened(result)
    source = run.source_to_rerun(task).with_keywords({"checkpoint": None} | settings)
    info = run.stored.info
    arguments = info.variant_of(run.stored.values_of(weights))
    with open_job(source, arguments, fold=info.fold, earlier=info, trains=False) as job:
        yield job
