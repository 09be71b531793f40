"""Whether a folder's results still hold for the caller's data, starting weights and code.

Nothing is read from the code. The task is run again, and its numbers are compared with those on
record: the sums of its data, one training step, and the scores of the best weights.
"""

import logging
from collections.abc import Callable, Mapping
from contextlib import closing, nullcontext, suppress
from dataclasses import replace
from functools import partial
from typing import Any

import torch

from lrsearch.config.resolved import differences, resolved
from lrsearch.config.search import following
from lrsearch.config.source import StudySource
from lrsearch.core.caller import phrase, start_anew
from lrsearch.core.errors import InputError
from lrsearch.core.protocols import Export
from lrsearch.core.records import Scores
from lrsearch.core.words import brief
from lrsearch.engine.jobs import open_job
from lrsearch.engine.preparation import PreparedRun
from lrsearch.execution.frameworks.first_steps import loops_first_step
from lrsearch.execution.local import evaluate_once
from lrsearch.store.reader import StoredRun
from lrsearch.store.revision import with_new_scores
from lrsearch.task import PreparedTask
from lrsearch.training.checks import callback_settings, data_fingerprint, runners_first_step
from lrsearch.training.data import BatchSource
from lrsearch.training.framework_task import FrameworkTask
from lrsearch.training.job import Job
from lrsearch.training.nested import is_equal
from lrsearch.training.state import load_initial

log = logging.getLogger(__name__)

Numbers = Mapping[str, Any]

_DATA_TOLERANCE = 1e-5
_FP32_TOLERANCE, _GPU_TOLERANCE = 1e-3, 3e-2
"""Another processor or number of threads moves a score by less than this share of it."""
_MOST_SHOWN = 12


def refusal(heading: str, found: list[str], advice: str) -> InputError:
    more = [f"and {len(found) - _MOST_SHOWN} more"] if len(found) > _MOST_SHOWN else []
    return InputError("\n  ".join([heading, *found[:_MOST_SHOWN], *more]) + f"\n{advice}")


def data_differences(stored: StoredRun, job: Job, now: Numbers) -> list[str]:
    """A line for each way in which the job's data, whose fingerprint is `now`, is not the run's."""
    recorded = stored.info.fingerprint["data"]
    if _is_moved(stored, job) and now["checksum"]:
        # A GPU resizes images to other pixels than the CPU does. The checksum is of the originals.
        recorded = {"checksum": recorded["checksum"]}
    elif not stored.rounds:  # nothing was learned yet, so a bad batch may have been mended
        recorded = recorded | {"training data": None, "validation data": None}
    again = partial(data_fingerprint, job.task, steps=stored.info.steps_per_epoch_of(job.arguments))
    return [f"data.{line}" for line in _lasting(recorded, now, job, again, _DATA_TOLERANCE)]


def check_same_data(stored: StoredRun, source: StudySource) -> None:
    """Refuse to score or train on data that has changed since the run, unless `source` names
    other data on purpose."""
    study, info = resolved(source.validate()), stored.info
    changed = {
        line.partition(":")[0]
        for key in ("data", "task", "folds")
        for line in differences(stored.study[key], study[key], key)
    }
    if changed - {"data.batch_size"} or info.fingerprint["data"].get("is a share"):
        return
    kept = {key: stored.study[key] for key in ("seed", "steps_per_epoch", "valid_steps")}
    if changed:
        kept["data"] = dict(source.data["data"], batch_size=stored.study["data"]["batch_size"])
    if (search := stored.study["search"]).get("all_data"):
        kept["search"] = source.data["search"] | following(search["schedule"]) | {"all_data": True}
    source = replace(source, data={**source.data, **kept, "checkpoint": None})
    variant = info.variant_of(info.start)
    with open_job(source, variant, fold=info.fold, earlier=info, trains=False) as opened:
        job, steps = opened.job, opened.job.clock.steps_per_epoch
        now = data_fingerprint(job.task, opened.batch_source, steps)
        if not info.variants:
            now["steps per epoch"] = steps
        if found := data_differences(stored, job, now):
            other = phrase(
                python="score it as the task's test_loader, or give replay a study=",
                command="name it in a study, and give that to replay with --study",
            )
            raise refusal(
                f"The data is not what {stored.folder} was trained and validated on:",
                found,
                f"Restore the data, and seed any random split. To use other data on purpose, "
                f"{other}.",
            )


def start_from(task: PreparedTask, initial: Export) -> None:
    # An optimizer that the search chooses has no state yet, and may be of another class.
    own = {"optimizer": task.optimizer.state_dict()} if task.chooses_optimizer else {}
    load_initial(task, initial | own)


def take_over_start(run: PreparedRun, stored: StoredRun, initial: Export | None) -> None:
    """Give the task the folder's starting weights, unless the caller must have meant others.

    A script that does not seed draws new weights each time, and must still be able to resume.
    `initial` stands for the task's own weights, as in a replay.
    """
    if stored.manifest.initial is None:  # it was stopped before it had stored any
        if initial:
            start_from(run.job.task, initial)
        return
    task, start = run.job.task, stored.export("initial")
    old, new = start["model"], initial["model"] if initial else task.model.state_dict()
    changed = [name for name in old if not is_equal(old[name], new.get(name))]
    if changed and not stored.info.extension:
        found = [f"{name}: has other values" for name in changed]
        heading = f"{stored.folder} holds a run from other starting weights:"
        if stored.progress.status == "finished" and stored.info.clock == run.info.clock:
            load = phrase(python="lrsearch.load", command="`lrsearch show`")
            advice = f"If the weights are random, seed them, or open the result with {load}."
            raise refusal(heading, found, f"{advice} Otherwise, {start_anew()}.")
        if task.pretrained and 2 * _count(old, changed) > _count(old, old):  # more than a new head
            advice = f"Load the same pretrained weights to resume it, or {start_anew()}."
            raise refusal(heading, found, advice)
        log.info("The model has other starting weights than the run, which goes on from its own.")
    start_from(task, start)


def _count(weights: Numbers, names: Any) -> int:
    return sum(weights[name].numel() for name in names if isinstance(weights[name], torch.Tensor))


def first_step(job: Job, source: BatchSource) -> dict[str, float]:
    """What the task computes from its starting weights, in the loop that trains it."""
    is_own = isinstance(job.task, FrameworkTask)
    return loops_first_step(job) if is_own else runners_first_step(job, source)


def code_differences(run: PreparedRun, stored: StoredRun, step: Numbers) -> list[str]:
    """A line for each number that the task now computes differently. Its `first_step` is `step`."""
    job, tolerance = run.job, _tolerance(stored, run.job)
    recorded = {} if _is_moved(stored, job) else stored.info.fingerprint.get("first step", {})
    found = _lasting(recorded, step, job, partial(first_step, job), tolerance)
    best = stored.marks.get("best")
    # Scores may depend on the callbacks' state at the time, which kept weights do not hold.
    if found or not best or job.task.callbacks or not _can_validate(run):
        return found
    recorded = {n: v for n, v in stored.scores_of(best).items() if n.startswith("valid_")}
    return _rescored_differences(run, stored, "valid", recorded)


def check_same_result(run: PreparedRun, stored: StoredRun, initial: Export | None) -> None:
    """Refuse a finished run's result for a task that would give another."""
    take_over_start(run, stored, initial)
    task, tested = run.job.task, stored.progress.results.get("test", {})
    found = code_differences(run, stored, first_step(run.job, run.batch_source))
    if recorded := stored.info.fingerprint.get("callback settings"):
        found += differences(recorded, callback_settings(task))
    if not found and not task.callbacks and task.test_loader is not None:
        with nullcontext() if tested else suppress(InputError):  # the run could not score it either
            found = _rescored_differences(run, stored, "test", tested)
    if found:
        raise other_code(stored, found)


def other_code(stored: StoredRun, found: list[str]) -> InputError:
    return refusal(
        f"{stored.folder} holds a finished run of other code or data. The model, the loss, the "
        "step, a metric or a callback now gives other numbers:",
        found,
        f"Undo that to get its result, or {start_anew()}.",
    )


def revised(run: PreparedRun, stored: StoredRun, found: list[str]) -> StoredRun:
    """An unfinished run whose code was mended, with its kept weights scored by the new code."""
    log.warning(
        "The code has changed since this run stopped (%s). The run goes on from its last finished "
        "round, and its kept weights are scored again. Its rates so far were chosen under the old "
        "code; to search them again, %s.",
        *(found[0], start_anew()),
    )
    return with_new_scores(
        stored, run.objectives, lambda past, label: _scores(run, past, label, "valid")
    )


def _can_validate(run: PreparedRun) -> bool:
    """Whether this process has the whole of a validation set that is not trained on."""
    return not (run.study.search.all_data or run.info.fingerprint["data"]["is a share"])


def _scores(
    run: PreparedRun, stored: StoredRun, label: str, split: str, source: BatchSource | None = None
) -> Scores:
    if split == "valid" and not _can_validate(run):
        return {}
    weights = stored.values_of(label), stored.export(label)
    return evaluate_once(run.job, source or run.batch_source, *weights, split)


def _rescored_differences(
    run: PreparedRun, stored: StoredRun, split: str, recorded: Numbers
) -> list[str]:
    def measure(source: BatchSource) -> Numbers:
        scores = _scores(run, stored, "best", split, source)
        return {f"{split}_{name}": value for name, value in scores.items()}

    now = measure(run.batch_source)
    if now and not recorded:
        return [f"the run has no scores on the {split} data, which the task now has"]
    found = _lasting(recorded, now, run.job, measure, _tolerance(stored, run.job))
    return [f"the best weights' {line}" for line in found]


def _lasting(
    recorded: Numbers,
    now: Numbers,
    job: Job,
    measure: Callable[[BatchSource], Numbers],
    tolerance: float,
) -> list[str]:
    """The differences that a second measurement confirms. Code that draws random numbers which
    lrsearch cannot seed never repeats itself, and has not changed for all that."""

    def differs(old: Numbers, new: Numbers, key: str, share: float) -> bool:
        return key in new and any(differences(old[key], new[key], "", share))

    known = (key for key, value in recorded.items() if value is not None)
    if not (keys := [key for key in known if differs(recorded, now, key, tolerance)]):
        return []
    fresh = BatchSource(job.task, job.study.seed, job.runtime.device, job.study.valid_steps)
    with closing(fresh):
        again = measure(fresh)
    return [
        f"{key}: has other values"
        if isinstance(now[key], dict)
        else f"{key}: was {brief(recorded[key], 5)}, is now {brief(now[key], 5)}"
        for key in keys
        if not differs(now, again, key, tolerance / 100)  # noise seldom agrees so well by chance
    ]


def _is_moved(stored: StoredRun, job: Job) -> bool:
    return torch.device(stored.info.choices["device"].value).type != job.runtime.device.type


def _tolerance(stored: StoredRun, job: Job) -> float:
    is_on_cpu = job.runtime.device.type == "cpu" and not _is_moved(stored, job)
    is_exact = is_on_cpu and stored.info.choices["precision"].value == "fp32"
    return _FP32_TOLERANCE if is_exact else _GPU_TOLERANCE
