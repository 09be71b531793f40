"""Whether a folder's results still hold for the caller's data, starting weights and code.

Nothing is read from the code. The task is run again, and its numbers are compared with those on
record: the sums of its data, one training step, and the scores of the best weights.
"""

import logging
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, closing, contextmanager, nullcontext, suppress
from dataclasses import replace
from typing import Any

import torch

from lrsearch.config.resolved import differences, resolved
from lrsearch.config.search import following
from lrsearch.config.source import StudySource
from lrsearch.core.caller import phrase, start_anew
from lrsearch.core.errors import InputError, refusal
from lrsearch.core.protocols import Export
from lrsearch.core.words import brief
from lrsearch.engine.jobs.assembly import open_job
from lrsearch.engine.jobs.tried_job import OpenJob
from lrsearch.engine.origin import Inherited
from lrsearch.store.reader import StoredRun
from lrsearch.training.checks import callback_settings
from lrsearch.training.data import BatchSource
from lrsearch.training.job import Job
from lrsearch.training.nested import is_equal
from lrsearch.training.state import load_initial

log = logging.getLogger(__name__)

Numbers = Mapping[str, Any]

_DATA_TOLERANCE = 1e-5
_FP32_TOLERANCE, _GPU_TOLERANCE = 1e-3, 3e-2
"""Another processor or number of threads moves a score by less than this share of it."""


def data_differences(opened: OpenJob, stored: StoredRun, now: Numbers) -> list[str]:
    """A line for each way in which the job's data, whose fingerprint is `now`, is not the run's."""
    recorded = stored.info.fingerprint["data"]
    if _is_moved(stored, opened.job) and now["checksum"]:
        # A GPU resizes images to other pixels than the CPU does. The checksum is of the originals.
        recorded = {"checksum": recorded["checksum"]}
    elif not stored.rounds:  # nothing was learned yet, so a bad batch may have been mended
        recorded = recorded | {"training data": None, "validation data": None}
    if recorded.get("steps per epoch"):  # that is the better measure of the same thing
        recorded = recorded | {"length of the training loader": None}
    found = _lasting(recorded, now, opened, lambda fresh: fresh.data_fingerprint, _DATA_TOLERANCE)
    return [f"data.{line}" for line in found]


@contextmanager
def open_stored(stored: StoredRun, source: StudySource, label: str) -> Iterator[OpenJob]:
    """A job that evaluates a stored run's weights with this label, in their variant of the task."""
    variant = stored.info.variant_of(stored.values_of(label))
    with open_job(source, variant, Inherited.like(stored.info), trains=False) as opened:
        yield opened


def check_same_data(stored: StoredRun, source: StudySource, opened: OpenJob | None = None) -> None:
    """Refuse data that has changed since the run, unless `source` names other data on purpose.

    If the job that is `opened` already has the run's batches, the task is not made again.
    """
    study, info = resolved(source.validate()), stored.info
    changed = {
        line.partition(":")[0]
        for key in ("data", "task", "folds")
        for line in differences(stored.study[key], study[key], key)
    }
    if changed - {"data.batch_size"} or info.fingerprint["data"].get("is a share"):
        return
    kept = {key: stored.study[key] for key in ("seed", "steps_per_epoch", "valid_steps")}
    all_data = bool(stored.study["search"].get("all_data"))
    with ExitStack() as stack:
        if (
            not opened
            or changed
            or any(getattr(opened.job.study, key) != value for key, value in kept.items())
            or bool(opened.job.study.search.all_data) != all_data
            or opened.maker.fold != info.fold
            or stored.differs_from_the_first(opened.job.arguments)
        ):
            if changed:
                size = stored.study["data"]["batch_size"]
                kept["data"] = dict(source.data["data"], batch_size=size)
            if all_data:
                kept |= following(stored.study["search"]["schedule"])
            source = source.with_keywords(kept | {"all_data": all_data, "checkpoint": None})
            opened = stack.enter_context(open_stored(stored, source, "initial"))
        steps = {} if info.variants else {"steps per epoch": opened.counted_steps}
        found = data_differences(opened, stored, opened.data_fingerprint | steps)
    if found:
        other = phrase(
            python="score it as the task's test_loader, or give replay a study=",
            command="name it in a study, and give that to replay with --study",
        )
        raise refusal(
            f"The data is not what {stored.folder} was trained and validated on:",
            found,
            f"Restore the data, and seed any random split. To use other data on purpose, {other}.",
        )


def load_start(job: Job, given: Export | None, stored: StoredRun | None) -> None:
    """Give the task the starting state of the `stored` run, or else the `given` one."""
    task, start = job.task, given
    if stored and stored.manifest.initial is not None:  # it may have been stopped before that
        start = stored.export("initial")
        meant = given["model"] if given else task.model.state_dict()
        if not stored.info.extension:
            _check_same_start(job, stored, start["model"], meant)
    if start:
        # An optimizer that the search chooses has no state yet, and may be of another class.
        own = {"optimizer": task.optimizer.state_dict()} if task.chooses_optimizer else {}
        load_initial(task, start | own)


def _check_same_start(job: Job, stored: StoredRun, old: Numbers, new: Numbers) -> None:
    """Refuse other starting weights where the caller must have meant them.

    A script that does not seed draws new weights each time, and must still be able to resume.
    """
    if not (changed := [name for name in old if not is_equal(old[name], new.get(name))]):
        return
    found = [f"{name}: has other values" for name in changed]
    heading = f"{stored.folder} holds a run from other starting weights:"
    if stored.progress.status == "finished" and stored.info.clock == job.clock:
        load = phrase(python="lrsearch.load", command="`lrsearch show`")
        advice = f"If the weights are random, seed them, or open the result with {load}."
        raise refusal(heading, found, f"{advice} Otherwise, {start_anew()}.")
    sizes = {name: value.numel() for name, value in old.items() if torch.is_tensor(value)}
    is_more_than_a_head = 2 * sum(sizes.get(name, 0) for name in changed) > sum(sizes.values())
    if job.task.pretrained and is_more_than_a_head:
        advice = f"Load the same pretrained weights to resume it, or {start_anew()}."
        raise refusal(heading, found, advice)
    log.info("The model has other starting weights than the run, which goes on from its own.")


def code_fingerprint(opened: OpenJob) -> dict[str, Any]:
    return {
        "first step": opened.first_step(),
        "callback settings": callback_settings(opened.job.task),
    }


def code_differences(opened: OpenJob, stored: StoredRun, now: Numbers, is_final: bool) -> list[str]:
    """A line for each number that the task, whose `code_fingerprint` is `now`, gives otherwise."""
    job, recorded, best = opened.job, stored.info.fingerprint, stored.marks.get("best")
    step = {} if _is_moved(stored, job) else recorded.get("first step", {})
    found = _lasting(
        step, now["first step"], opened, type(opened).first_step, _tolerance(stored, job)
    )
    if is_final and recorded.get("callback settings"):
        found += differences(recorded["callback settings"], now["callback settings"])
    # Scores may depend on the callbacks' state at the time, which kept weights do not hold.
    if found or not best or job.task.callbacks:
        return found
    if opened.can_validate:
        scores = {n: v for n, v in stored.scores_of(best).items() if n.startswith("valid_")}
        found = _score_differences(opened, stored, "valid", scores)
    if is_final and not found and job.task.test_loader is not None:
        tested = stored.progress.results.get("test", {})
        with nullcontext() if tested else suppress(InputError):  # the run could not score it either
            found = _score_differences(opened, stored, "test", tested)
    return found


def _score_differences(
    opened: OpenJob, stored: StoredRun, split: str, recorded: Numbers
) -> list[str]:
    def measure(job: OpenJob) -> Numbers:
        return {f"{split}_{n}": value for n, value in job.score(stored, "best", split).items()}

    now = measure(opened)
    if now and not recorded:
        return [f"the run has no scores on the {split} data, which the task now has"]
    found = _lasting(recorded, now, opened, measure, _tolerance(stored, opened.job))
    return [f"the best weights' {line}" for line in found]


def _lasting(
    recorded: Numbers,
    now: Numbers,
    opened: OpenJob,
    measure: Callable[[OpenJob], Numbers],
    tolerance: float,
) -> list[str]:
    """The differences that a second measurement confirms.

    Code that draws random numbers which lrsearch cannot seed never repeats itself, and has not
    changed for all that.
    """

    def differs(old: Numbers, new: Numbers, key: str, share: float) -> bool:
        return key in new and any(differences(old[key], new[key], "", share))

    known = (key for key, value in recorded.items() if value is not None)
    if not (keys := [key for key in known if differs(recorded, now, key, tolerance)]):
        return []
    job = opened.job
    fresh = BatchSource(job.task, job.study.seed, job.runtime.device, job.study.valid_steps)
    with closing(fresh):
        again = measure(replace(opened, batch_source=fresh))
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
