"""What trying the task tells of a study's dimensions: their limits, and which do nothing."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from lrsearch.config.resolved import plain
from lrsearch.config.search import SearchSettings
from lrsearch.controller import Space
from lrsearch.core.errors import Fault, StudyError
from lrsearch.core.records import Values, is_root
from lrsearch.core.words import listed
from lrsearch.engine.jobs import OpenJob
from lrsearch.engine.variants import why_not_in_mid_run
from lrsearch.task import Task
from lrsearch.training.branches import setter_for
from lrsearch.training.checks import ValueTrials
from lrsearch.training.job import Job
from lrsearch.training.optimizers import is_decay_rate
from lrsearch.training.state import is_stock

_UNDER_ONE = 0.9999
_ATTRIBUTES = ("model.", "loss.")


def with_limits(opened: OpenJob) -> SearchSettings:
    """The study's search, in which no gamma takes a probability or a momentum up to 1."""
    job, search = opened.job, opened.job.study.search
    limited = {}
    for name, dimension in search.dimensions.items():
        if not dimension.gammas or dimension.high is not None or is_root(name, job.root_keys):
            continue
        if dimension.apply or name.startswith(_ATTRIBUTES):
            with opened.value_trials() as trials:
                has_limit = not dimension.integer and trials.fails_above_one(name)
        else:
            has_limit = is_decay_rate(job.task.optimizer, name)
        if has_limit:
            limited[name] = dimension.model_copy(update={"high": _UNDER_ONE})
    return search.model_copy(update={"space": search.dimensions | limited}) if limited else search


def refuse_ignored(opened: OpenJob, space: Space, candidates: Sequence[Values]) -> None:
    """Refuse each key that training never reads, whose best value would be a matter of chance.

    Callbacks, `apply` functions and other variants may read any key, and trials do not run them.
    """
    job = opened.job
    if job.task.callbacks or job.applies or space.has_variants:
        return
    if not (options := _options(opened, space, candidates)):
        return
    # One value may switch another on, as momentum does dampening.
    ends = [{name: values[end] for name, values in options.items()} for end in (0, -1)]
    message = (
        f"makes no difference in {ValueTrials.STEPS} steps of training. If it is only read as "
        "the model is built, search an argument of the task's function (task.NAME), or the "
        "attribute that the layers use, such as model.dropout. If it acts only later, set it with "
        "`apply`"
    )
    faults = []
    with opened.value_trials() as trials:
        for name, values in options.items():
            # An optimizer of the user's own counts its steps, so it may read a setting at any time.
            is_tried = is_stock(job.task.optimizer) or name.startswith((*_ATTRIBUTES, "lr."))
            pair = [values[0], values[-1]]
            if is_tried and all(trials.is_ignored(name, pair, each) for each in ends):
                faults.append(Fault(("search", "space", name), message))
    if faults:
        raise StudyError(*faults)


def _options(
    opened: OpenJob, space: Space, candidates: Sequence[Values]
) -> Mapping[str, list[Any]]:
    """Two or more values for each key that the user has put into the space."""
    job, options = opened.job, {}
    setter, given = setter_for(job.task, job), job.study.search.dimensions
    proposed = {name: None for each in candidates for name in each if name not in space.dimensions}
    for name in given | proposed:
        if name in ("lr", "accumulate") or is_root(name, space.root_keys):
            continue
        values = [each[name] for each in candidates if name in each]
        if name in given:
            values += space.moves(name, values[0])
        distinct = {repr(value): value for value in [plain(setter.own_value(name)), *values]}
        if len(distinct) > 1:
            options[name] = list(distinct.values())
    return options


def own_values(job: Job, task: Task, names: Iterable[str], variant: Values) -> Values:
    """A task's value for each name. All names that it does not have are refused at once."""
    setter, values, faults = setter_for(task, job), {}, list[Fault]()
    for name in (name for name in names if not is_root(name, job.root_keys)):
        try:
            values[name] = setter.own_value(name)
        except StudyError as error:
            which = f" (with {listed(variant)})" if variant else ""
            why = why_not_in_mid_run(job.study, name)
            faults += (replace(f, message=why or f.message + which) for f in error.faults)
    if faults:
        raise StudyError(*faults)
    return values
