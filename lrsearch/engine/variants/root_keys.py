"""Which of the searched values cannot change in mid-run, and so make variants of the task."""

import inspect
from collections.abc import Sequence
from typing import Any

from torch import nn

from lrsearch.config import imports
from lrsearch.config.model import ImportedModel
from lrsearch.config.resolved import plain
from lrsearch.config.study import Study
from lrsearch.config.variant_keys import CLIPPING, varied
from lrsearch.controller import Space
from lrsearch.core.errors import Fault, StudyError
from lrsearch.core.records import Values, is_root
from lrsearch.core.schedule import Schedule
from lrsearch.engine.jobs import TaskMaker
from lrsearch.engine.variants.keys import is_root_key, why_not_at_the_root
from lrsearch.task import BranchState, Task
from lrsearch.training.nested import is_equal
from lrsearch.training.optimizers import HyperparameterSetter
from lrsearch.training.randomness import preserved_randomness

_PLAIN = (int, float, str, list, tuple, type(None))


def find_root_keys(maker: TaskMaker, schedule: Schedule | None) -> tuple[str, ...]:
    """Those of the space, or of the `schedule`. Keys that cannot be searched are refused."""
    study, dimensions = maker.study, maker.study.search.dimensions
    options = _options(study, schedule)
    if earlier := maker.earlier:
        return tuple(name for name in options if is_root(name, earlier.root_keys))
    names = [name for name in options if not (name in dimensions and dimensions[name].apply)]
    kinds = {name: is_root_key(study, name) for name in names}
    found = [name for name in names if kinds[name]]
    _refuse_what_cannot_be_compared(maker, found)
    if unsure := [name for name in names if kinds[name] is None]:
        given = {name: options[name][0] for name in found if options[name]}
        given |= {
            name: options[name][0]
            for name in unsure
            if options[name] and _is_required(maker, given, name)
        }
        with preserved_randomness():
            found += [
                n for n in unsure if n in given or _must_be_built(maker, given, n, options[n])
            ]
        _refuse_what_cannot_be_compared(maker, found)
    return tuple(found)


def variants_of(study: Study, space: Space, schedule: Schedule | None) -> list[Values]:
    """Each combination of the values at the root, or the one that a `schedule` has.

    Those that make the same study count once, as an MLP does for any `model.channels`.
    """
    if schedule:
        return [space.variant_of(schedule.segments[0].values)]
    roots = space.roots()
    first: dict[str, Values] = {}
    for root in roots:
        own = varied(study, root)
        sections = [plain(own.data), plain(own.model), plain(own.optimizer), plain(own.loss)]
        others = {n: v for n, v in root.items() if study.task or is_root(n) or n in CLIPPING}
        first.setdefault(repr([sections, others]), root)
    kept = list(first.values())
    for name in roots[0]:
        if len({repr(root[name]) for root in kept}) == 1 < len({repr(r[name]) for r in roots}):
            raise StudyError.at(("search", "space", name), "makes no difference to any variant")
    return kept


def _options(study: Study, schedule: Schedule | None) -> dict[str, list[Any]]:
    """A few values for each name that might be one of the root."""
    if schedule:
        first, *later = (segment.values for segment in schedule.segments)
        return {n: [v] for n, v in first.items() if all(each.get(n) == v for each in later)}
    space = Space(study.search, root_keys=study.search.dimensions)
    return {name: space.outline(name) for name in study.search.dimensions}


def _refuse_what_cannot_be_compared(maker: TaskMaker, names: Sequence[str]) -> None:
    reasons = {name: why_not_at_the_root(maker.study, name) for name in names}
    if faults := [Fault(("search", "space", name), why) for name, why in reasons.items() if why]:
        raise StudyError(*faults)


def _is_required(maker: TaskMaker, given: Values, name: str) -> bool:
    """Whether the user's model cannot be made at all without this argument."""
    model = varied(maker.study, given).model
    if not (name.startswith("model.") and isinstance(model, ImportedModel)):
        return False
    factory = imports.resolve(model.name, maker.base, ("model", "name"))
    known = inspect.signature(factory).parameters if callable(factory) else {}
    parameter = known.get(name.removeprefix("model."))
    return bool(parameter and parameter.default is parameter.empty)


def _must_be_built(maker: TaskMaker, given: Values, name: str, values: Sequence[Any]) -> bool:
    """Whether setting an attribute falls short of passing the argument of that name.

    A model that stores its `width` has that attribute too, but setting it changes no layer.
    """
    task = maker(given)
    state = BranchState(task.model, task.optimizer, task.loss)
    setter = HyperparameterSetter(state, {}, 1)
    try:
        own = setter.own_value(name)
    except StudyError:
        return True
    section = name.partition(".")[0]
    reaches_layers = name == "model.dropout" and not isinstance(
        vars(task.model).get("dropout"), float
    )
    if section == "optimizer" or reaches_layers:
        return False
    for value in values or [own * 2]:  # gammas start from the task's own value
        try:
            built = maker(given | {name: value})
        except StudyError:  # it is no argument
            return False
        setter.apply(state, {name: value})
        if not is_equal(_contents(task, section), _contents(built, section)):
            return True
    return False


def _contents(task: Task, section: str) -> list[Any]:
    """The weights and the plain settings of the model or the loss, and of all their layers."""
    whole = getattr(task, section)
    parts = list(whole.modules()) if isinstance(whole, nn.Module) else [whole]
    settings = [
        (type(part).__name__, [repr(v) for v in vars(part).values() if isinstance(v, _PLAIN)])
        for part in parts
    ]
    return [settings, dict(whole.state_dict()) if isinstance(whole, nn.Module) else {}]
