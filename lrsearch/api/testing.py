"""Evaluating a run's weights on a split of its data."""

from collections.abc import Iterator
from contextlib import closing, contextmanager
from typing import Any, Literal

from lrsearch.analysis.summary import mean_scores
from lrsearch.api.rebuilding import source_of
from lrsearch.api.result import Result, as_result
from lrsearch.api.searching import PathLike
from lrsearch.core.errors import InputError, did_you_mean
from lrsearch.core.lineage import Recipe, Segment
from lrsearch.core.schedule import Schedule
from lrsearch.engine.preparation import Prepared, prepare
from lrsearch.training.runner import Runner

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
    found = []
    for each in result.folds or [result]:
        state = each.state_dict(weights)
        with prepared_again(each, weights, task, settings) as ready:
            runner = Runner(ready.job, ready.batch_source)
            with closing(runner):
                found.append(runner.evaluate(each._stored.values_of(weights), state, split))
    return {f"{split}_{name}": value for name, value in mean_scores(found).items()}


test.__test__ = False  # type: ignore[attr-defined]  # or pytest collects it wherever it is imported


@contextmanager
def prepared_again(
    result: Result, weights: str, task: Any, settings: dict[str, Any]
) -> Iterator[Prepared]:
    """A stored run's task, in the variant that those weights belong to."""
    stored = result._stored
    clock = stored.info.clock
    recipe = Recipe(clock, (Segment(0, clock.total, stored.values_of(weights)),))
    unneeded = {"checkpoint": None, "monitor": "train_loss", "keep_best_of": ()}
    keywords = unneeded | {"schedule": Schedule(recipe).to_dict()} | settings
    source = source_of(result, task).with_keywords(keywords)
    with prepare(source, fold=stored.info.fold, earlier=stored.info.choices) as ready:
        yield ready
