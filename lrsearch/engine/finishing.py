"""What is evaluated once, when the search is over: the test data and the average of the best."""

import logging
from collections.abc import Collection, Sequence
from contextlib import closing
from typing import Any

import torch

from lrsearch.core.errors import InputError
from lrsearch.core.protocols import Executor
from lrsearch.core.records import Scores
from lrsearch.engine.preparation import PreparedRun
from lrsearch.execution.frameworks.executor import FrameworkExecutor
from lrsearch.store.reader import StoredRun
from lrsearch.training.framework_task import FrameworkTask
from lrsearch.training.runner import Runner
from lrsearch.training.state import average_type, is_running_statistic

log = logging.getLogger(__name__)

Weights = dict[str, Any]


def final_scores(
    run: PreparedRun, stored: StoredRun, executor: Executor
) -> tuple[dict[str, Scores], Weights | None]:
    """The final evaluations by name, and the averaged weights if the study asks for them."""
    results, average = {}, None
    if run.study.average_best:
        values = stored.values_of("top-1")
        tops = [label for label in stored.marks if label.startswith("top-")]
        variant_of = stored.info.variant_of
        alike = [top for top in tops if variant_of(stored.values_of(top)) == variant_of(values)]
        exports = [stored.export(label) for label in alike]
        model = run.job.for_variant(values).task.model
        buffers = {name for name, _ in model.named_buffers(remove_duplicate=False)}
        average = _mean([export["model"] for export in exports], buffers)
        scores = executor.evaluate(values, exports[0] | {"model": average}, "valid")
        results["average"] = {f"valid_{name}": value for name, value in scores.items()}
    if run.job.task.test_loader is not None:
        try:
            scores = executor.evaluate(stored.values_of("best"), stored.export("best"), "test")
            results["test"] = {f"test_{name}": value for name, value in scores.items()}
        except InputError as error:  # the search itself is sound, and its result must not be lost
            log.warning("There is no test score. %s", error)
    return results, average


def call_run_end(run: PreparedRun, stored: StoredRun) -> None:
    """Callbacks see the last winner in the caller's own process, wherever it was trained."""
    if not run.job.task.callbacks:
        return
    job, winner = run.job, stored.rounds[-1].winner.branch
    is_own = isinstance(job.task, FrameworkTask)
    with closing(FrameworkExecutor(job) if is_own else Runner(job, run.batch_source)) as runner:
        runner.place([winner], stored.latest())
        runner.replica(winner.id).call_hooks("on_run_end")


def _mean(states: Sequence[Weights], buffers: Collection[str]) -> Weights:
    """What cannot be averaged, such as a count of batches or a mask, comes from the first."""
    return {
        name: torch.stack([s[name] for s in states]).mean(0, dtype=average_type(value)).to(value)
        if isinstance(value, torch.Tensor)
        and value.is_floating_point()
        and (name not in buffers or is_running_statistic(name))
        else value
        for name, value in states[0].items()
    }
