"""Which of the searched values cannot change in mid-run, and so make variants of the task."""

import inspect
from collections.abc import Mapping, Sequence
from typing import Any

from torch import nn

from lrsearch.config import imports
from lrsearch.config.model import ImportedModel
from lrsearch.config.variant_keys import is_root_key, varied, why_not_at_the_root
from lrsearch.core.errors import Fault, StudyError
from lrsearch.core.records import Values, is_root
from lrsearch.engine.tasks import TaskMaker
from lrsearch.task import BranchState, Task
from lrsearch.training.nested import is_equal
from lrsearch.training.optimizers import HyperparameterSetter
from lrsearch.training.randomness import preserved_randomness

_PLAIN = (int, float, str, list, tuple, type(None))


def find_root_keys(maker: TaskMaker, options: Mapping[str, Sequence[Any]]) -> tuple[str, ...]:
    """`options` holds a few values for each name. Keys that cannot be searched are refused."""
    study, dimensions = maker.study, maker.study.search.dimensions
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
