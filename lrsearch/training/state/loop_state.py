"""Saving and restoring the objects of a framework's loop, which are the caller's own.

So the model is on the device once, and code that reaches it through a global variable or a closure
reaches the branch that is being trained. `LoopBackup` puts the objects back as the caller left
them. `LoopState` turns them into a snapshot, and loads that into another call of the loop.
"""

import sys
from collections.abc import Iterable, Mapping
from typing import Any, Protocol

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy
from torch.utils.data import DataLoader, Dataset

from lrsearch.core.errors import InputError
from lrsearch.core.protocols import Snapshot
from lrsearch.training.nested import to_host
from lrsearch.training.state.attributes import (
    LOSS_PREFIX,
    ExtraState,
    Trainable,
    callback_states,
    changes,
    load_callbacks,
    named_modules,
    named_parameters,
    with_changes,
)
from lrsearch.training.state.backup import Backup, Named
from lrsearch.training.state.encoding import Decoder, Encoder
from lrsearch.training.state.weights import LARGE, OtherEntriesError, looks_equal

_LOSS = LOSS_PREFIX + "."


class LoopBackup(Backup):
    """Of `data`, and of data sets and loaders, this keeps only the attributes.

    It also keeps the global numbers of the Python modules that define the roots' classes.
    """

    def __init__(self, roots: Iterable[Any], data: Iterable[Any]) -> None:
        named = {str(number): root for number, root in enumerate(roots)}
        modules = {type(root).__module__ for root in named.values()} & sys.modules.keys()
        self._numbers = {module: _numbers_in(module) for module in modules}
        self._data = {id(each) for each in data}
        super().__init__(named)

    def changed_numbers(self) -> dict[str, dict[str, Any]]:
        return {
            module: {k: v for k, v in _numbers_in(module).items() if v != own.get(k, v)}
            for module, own in self._numbers.items()
        }

    def set_numbers(self, changed: Mapping[str, Mapping[str, Any]]) -> None:
        for module, own in self._numbers.items():
            vars(sys.modules[module]).update(own | dict(changed.get(module, {})))

    def restore(self, is_quick: bool = False) -> None:
        self.set_numbers({})
        super().restore(is_quick)

    def _has_room_for(self, array: Any) -> bool:
        return array.is_leaf if isinstance(array, Tensor) else array.size < LARGE

    def _remember(self, name: str, value: Any) -> Named:
        if is_lazy(value):  # it becomes an ordinary parameter in place, which cannot be undone
            raise InputError(
                "The model has lazy layers without weights yet. Run one batch through it first."
            )
        if id(value) not in self._data and not isinstance(value, Dataset | DataLoader):
            return super()._remember(name, value)
        if hasattr(value, "__dict__"):
            self._remember_attributes(name, value)
        return [(name, value.dataset)] if isinstance(value, DataLoader) else []


def _numbers_in(module: str) -> dict[str, Any]:
    variables = vars(sys.modules[module]).items()
    return {name: value for name, value in variables if type(value) in (int, float, bool)}


class LoopObjects(Trainable, Protocol):
    """What `FrameworkLoop` tells of its objects."""

    keeps_gradients: bool

    def holders(self) -> dict[str, Any]: ...
    def fixtures(self) -> dict[str, Any]: ...
    def saves_itself(self, holder: Any) -> bool: ...


class LoopState(ExtraState):
    """Make it once the loop's start hooks have run. `frozen` has the weights that need no saving.

    Each call of the loop runs those hooks, so a snapshot holds only what has changed since.
    """

    def __init__(
        self,
        loop: LoopObjects,
        device: torch.device,
        frozen: Mapping[str, Tensor],
        backup: LoopBackup,
    ) -> None:
        self._loop, self._frozen, self._backup = loop, frozen, backup
        super().__init__(loop, device)
        self._at_start = to_host(self.capture(whole=True))

    def weights(self) -> dict[str, Any]:
        """The model's, without the frozen ones that are as they were. They are not copied."""
        parameters = dict(self._loop.model.named_parameters(remove_duplicate=False))
        return {
            name: value
            for name, value in self._loop.model.state_dict(keep_vars=True).items()
            if name not in self._frozen
            or (name in parameters and not looks_equal(value, self._frozen[name]))
        }

    def snapshot(self) -> Snapshot:
        """All but the optimizer's state, on the host."""
        loop, encode = self._loop, Encoder({}, self._device)
        parameters = named_parameters(loop)
        others = {
            name.removeprefix(_LOSS): parameter
            for name, parameter in parameters.items()
            if name.startswith(_LOSS) and not self._backup.is_unchanged(parameter)
        }
        saved = {
            "model": self.weights(),
            "loss": others,
            "state": changes(self.capture(whole=True), self._at_start),
            "in_eval": [name for name, each in named_modules(loop).items() if not each.training],
            "trainable": [name for name, each in parameters.items() if each.requires_grad],
            "gradients": {n: p.grad for n, p in parameters.items() if loop.keeps_gradients},
            "own_states": {n: encode(each.state_dict()) for n, each in self._self_saving().items()},
            "variables": self._backup.changed_numbers(),
        }
        return to_host(saved | callback_states(loop.callbacks, self._device))

    def attributes(self) -> dict[str, Any]:
        """Those that have changed since the start, on the host, for `put_back`."""
        return to_host(changes(self.capture(whole=True) | {"buffers": {}}, self._at_start))

    def put_back(self, attributes: Mapping[str, Any]) -> None:
        """Attributes that were added since then stay, because the weights may need them."""
        then = with_changes(self._at_start, attributes)
        self.restore_attributes(with_changes(self.capture(whole=True), then))

    def set_up_since(self, task: Trainable) -> dict[str, Any]:
        """What the start hooks have made otherwise than for the task, as for another length.

        What they have added is left out, since that includes the framework's own attributes.
        """
        then = ExtraState(task, self._device).capture()
        changed = changes(self._at_start, then)
        attributes = {
            name: (kind, {k: v for k, v in own.items() if k in then["attributes"][name][1]})
            for name, (kind, own) in changed["attributes"].items()
            if name in then["attributes"]
        }
        buffers = {name: own for name, own in changed["buffers"].items() if name in then["buffers"]}
        return changed | {"attributes": attributes, "buffers": buffers}

    @torch.no_grad()
    def load(self, saved: Mapping[str, Any]) -> None:
        """Load a snapshot or an export. Parts that it lacks become what they were at the start."""
        loop, state = self._loop, with_changes(self._at_start, saved.get("state"))
        try:
            self.load_model(saved["model"], state, may_lack=self._frozen)
        except OtherEntriesError as error:
            raise _cannot_fork(error.args[0]) from None
        parameters = named_parameters(loop)
        for name, value in (saved.get("loss") or {}).items():
            if _LOSS + name not in parameters:
                raise _cannot_fork(name)
            parameters[_LOSS + name].copy_(value)
        self.restore_attributes(state)
        if "callbacks" in saved:
            load_callbacks(loop.callbacks, {**saved, "state": state}, self._device)
        if "trainable" in saved:
            self._load_training_state(saved, parameters)

    def _load_training_state(self, saved: Mapping[str, Any], parameters: Mapping[str, Any]) -> None:
        self._backup.set_numbers(saved["variables"])
        for name, holder in self._self_saving().items():
            if own := Decoder({}, self._device)(saved["own_states"].get(name)):
                holder.load_state_dict(own)
        trainable, in_eval = set(saved["trainable"]), set(saved["in_eval"])
        for name, parameter in parameters.items():
            parameter.requires_grad_(name in trainable)
            gradient = saved["gradients"].get(name)
            parameter.grad = gradient if gradient is None else gradient.to(self._device, copy=True)
        for name, module in named_modules(self._loop).items():
            module.training = name not in in_eval

    def _self_saving(self) -> dict[str, Any]:
        return {
            n: each for n, each in self._loop.holders().items() if self._loop.saves_itself(each)
        }

    def _holders(self, modules: Mapping[str, nn.Module], whole: bool) -> dict[str, Any]:
        own = {n: h for n, h in self._loop.holders().items() if not self._loop.saves_itself(h)}
        return super()._holders(modules, whole) | _in_brackets(own)

    def _known(self, modules: Mapping[str, nn.Module]) -> dict[str, Any]:
        return super()._known(modules) | _in_brackets(self._loop.fixtures() | self._loop.holders())


def _in_brackets(objects: Mapping[str, Any]) -> dict[str, Any]:
    """So that no name is a module's."""
    return {f"({name})": value for name, value in objects.items() if value is not None}


def _cannot_fork(name: str) -> InputError:
    return InputError(
        f"Training adds or removes {name!r} in mid-run, so a branch cannot be forked. Make such "
        "layers and copies in a hook at the start of training, or tune your script as it is: "
        "lrsearch tune -- python train.py"
    )
