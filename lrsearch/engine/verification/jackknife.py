"""Scores on the test data with each part of it left out in turn, which show that sample's noise.

It works for any metric, also one such as AUROC that a small part alone cannot have.
"""

from collections.abc import Iterable, Iterator
from contextlib import closing, suppress
from functools import partial
from itertools import islice
from statistics import fmean
from typing import Any

import torch

from lrsearch.core.errors import InputError
from lrsearch.engine.setup import TaskSetup
from lrsearch.execution.frameworks.executor import FrameworkExecutor
from lrsearch.execution.local import evaluate_once
from lrsearch.store.reader import StoredRun
from lrsearch.training.framework_task import FrameworkTask
from lrsearch.training.nested import leaves_by_path, map_tensors

PARTS = 8
Batches = Iterable[tuple[int, Any]]


def leave_out_scores(run: TaskSetup, stored: StoredRun, column: str) -> list[float]:
    """The best weights' `column` without each part. Empty if the data cannot be divided."""
    split, _, name = column.partition("_")
    values, weights = stored.values_of("best"), stored.export("best")
    if isinstance(run.job.task, FrameworkTask):  # its own loop scores the data only as a whole
        if name != "loss":
            return []
        with closing(FrameworkExecutor(run.job)) as executor:
            return _losses_without(executor.evaluation(values, weights, split).outputs)

    def scores(without: Any, parts: int) -> list[float]:
        selections = (partial(without, part, parts) for part in range(parts))
        score = partial(evaluate_once, run.job, run.batch_source, values, weights, split)
        return [score(each)[name] for each in selections]

    few = [batch for _, batch in islice(run.batch_source.split(split), PARTS)]
    if len(few) < PARTS and all(counts := list(map(_rows, few))) and sum(counts) >= PARTS:
        # A model may need its batches whole, as one of a graph does.
        with suppress(RuntimeError, ValueError, IndexError, KeyError):
            return scores(_without_rows, PARTS)
    with suppress(InputError, KeyError):  # a metric may have no value without some batch
        return scores(_without_batches, len(few)) if len(few) > 1 else []
    return []


def _losses_without(outputs: list[dict[str, Any]]) -> list[float]:
    pairs = [(float(o["loss"]), float(o["weight"])) for o in outputs if "loss" in o and o["weight"]]
    parts = min(PARTS, len(pairs)) if len(pairs) > 1 else 0
    rests = ([p for n, p in enumerate(pairs) if n % parts != part] for part in range(parts))
    return [fmean([loss for loss, _ in rest], [rows for _, rows in rest]) for rest in rests]


def _without_batches(part: int, parts: int, batches: Batches) -> Batches:
    return (batch for number, batch in enumerate(batches) if number % parts != part)


def _without_rows(part: int, parts: int, batches: Batches) -> Iterator[tuple[int, Any]]:
    first = 0
    for index, batch in batches:
        rows = [row for row in range(_rows(batch)) if (first + row) % parts != part]
        first += _rows(batch)
        if rows:
            yield index, map_tensors(partial(_taken, rows), batch)


def _taken(rows: list[int], tensor: torch.Tensor) -> torch.Tensor:
    return tensor[rows]


def _rows(batch: Any) -> int:
    """The length that all of a batch's parts share, or 0 if they are not tensors of one length."""
    leaves = (leaf for _, leaf in leaves_by_path(batch))
    lengths = {len(leaf) if torch.is_tensor(leaf) and leaf.dim() else 0 for leaf in leaves}
    return lengths.pop() if len(lengths) == 1 else 0
