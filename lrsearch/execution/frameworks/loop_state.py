"""All that a paused loop's objects remember, as plain data, and loading that into another loop.

A loop that goes on from a snapshot first runs its start hooks, which make what they make in every
run. So only what has changed since then is saved.
"""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from lrsearch.core.errors import InputError
from lrsearch.core.protocols import Snapshot
from lrsearch.execution.frameworks.backup import Backup, looks_equal
from lrsearch.execution.frameworks.paused_loop import FrameworkLoop
from lrsearch.task import Callback, Task
from lrsearch.training.nested import is_equal, to_host
from lrsearch.training.state import (
    LOSS_PREFIX,
    Decoder,
    Encoder,
    ExtraState,
    OtherEntriesError,
    callback_states,
    group_members,
    load_callbacks,
    load_model,
    load_optimizer,
    match_pruning,
    named_modules,
    named_parameters,
    regroup,
)

_PREFIX = LOSS_PREFIX + "."


def other_modules(loop: FrameworkLoop) -> dict[str, nn.Module]:
    """Those that the trainer and its callbacks hold, such as a teacher or averaged weights."""
    found, own = {}, {id(module) for module in loop.model.modules()}
    own |= {id(each) for each in loop.fixtures().values()}
    for owner, holder in loop.holders().items():
        for name, value in vars(holder).items():
            is_table = type(value) is dict and all(isinstance(v, nn.Module) for v in value.values())
            for number, item in enumerate(value.values() if is_table else [value]):
                if isinstance(item, nn.Module) and id(item) not in own:
                    found[f"{owner} {name} {number}"] = item
    return found


class LoopParts:
    """A loop's objects under the names that the runner's have. Other modules count as the loss."""

    def __init__(self, loop: FrameworkLoop, callbacks: Sequence[Callback]) -> None:
        self.loop, self.model, self.callbacks = loop, loop.model, callbacks
        self.refresh()

    def refresh(self) -> None:
        """Take in the modules that the loop's hooks have made since."""
        self.loss = nn.ModuleDict(other_modules(self.loop))

    @property
    def optimizer(self) -> Any:
        return self.loop.optimizer


class _Attributes(ExtraState):
    """Those of the framework's own objects too."""

    def __init__(self, parts: LoopParts) -> None:
        self._loop = parts.loop
        super().__init__(parts, parts.loop.settings.device)

    def _holders(self, modules: Mapping[str, nn.Module], whole: bool) -> dict[str, Any]:
        own = {
            n: each for n, each in self._loop.holders().items() if not self._loop.saves_itself(each)
        }
        return super()._holders(modules, whole) | _in_brackets(own)

    def _known(self, modules: Mapping[str, nn.Module]) -> dict[str, Any]:
        return super()._known(modules) | _in_brackets(self._loop.fixtures() | self._loop.holders())


def _in_brackets(objects: Mapping[str, Any]) -> dict[str, Any]:
    """So that no name is a module's."""
    return {f"({name})": value for name, value in objects.items() if value is not None}


class LoopState:
    """Make it once the start hooks have run. `frozen` has the weights that need no saving."""

    def __init__(self, parts: LoopParts, frozen: Mapping[str, Tensor], backup: Backup) -> None:
        self._parts, self._frozen, self._backup = parts, frozen, backup
        self._attributes = _Attributes(parts)
        self._at_start = to_host(self._attributes.capture(whole=True))
        self._encode = partial(Encoder, {}, parts.loop.settings.device)

    def _self_saving(self) -> dict[str, Any]:
        loop = self._parts.loop
        return {name: each for name, each in loop.holders().items() if loop.saves_itself(each)}

    def weights(self) -> dict[str, Any]:
        """The model's, without the frozen ones that are as they were. They are not copied."""
        parameters = dict(self._parts.model.named_parameters(remove_duplicate=False))
        return {
            name: value
            for name, value in self._parts.model.state_dict(keep_vars=True).items()
            if name not in self._frozen
            or (name in parameters and not looks_equal(value, self._frozen[name]))
        }

    def capture(self) -> Snapshot:
        """All but the optimizer's state, on the host."""
        parts, loop = self._parts, self._parts.loop
        parts.refresh()
        parameters = named_parameters(parts)
        others = {
            name.removeprefix(_PREFIX): parameter
            for name, parameter in parameters.items()
            if name.startswith(_PREFIX) and not self._backup.is_unchanged(parameter)
        }
        captured = {
            "model": self.weights(),
            "loss": others,
            "state": _changes(self._attributes.capture(whole=True), self._at_start),
            "in_eval": [n for n, m in named_modules(parts).items() if not m.training],
            "trainable": [name for name, each in parameters.items() if each.requires_grad],
            "gradients": {n: p.grad for n, p in parameters.items() if loop.keeps_gradients},
            "own_states": {
                n: self._encode()(h.state_dict()) for n, h in self._self_saving().items()
            },
            "variables": self._backup.changed_variables(),
            **callback_states(parts.callbacks, loop.settings.device),
        }
        return to_host(captured)

    def capture_optimizer(self) -> Snapshot:
        optimizer = self._parts.optimizer
        groups = group_members(optimizer, named_parameters(self._parts))
        return {"optimizer": to_host(optimizer.state_dict()), "groups": groups}

    def set_up_since(self, task: Task) -> dict[str, Any]:
        """What the start hooks have made otherwise than for the task, as for another length."""
        then = ExtraState(task, self._parts.loop.settings.device).capture()
        changes = _changes(self._at_start, then)
        attributes = {
            name: (kind, {k: v for k, v in own.items() if k in then["attributes"][name][1]})
            for name, (kind, own) in changes["attributes"].items()
            if name in then["attributes"]
        }
        buffers = {name: own for name, own in changes["buffers"].items() if name in then["buffers"]}
        return changes | {"attributes": attributes, "buffers": buffers}

    @torch.no_grad()
    def load(self, saved: Mapping[str, Any]) -> None:
        """Load a snapshot or an export. Parts that it lacks become what they were at the start."""
        parts, device = self._parts, self._parts.loop.settings.device
        parts.refresh()
        state = merged(self._at_start, saved.get("state"))
        try:
            match_pruning(parts.model, saved["model"])  # first, since a mask is a buffer
            self._attributes.restore_buffers(state)
            load_model(parts.model, saved["model"], may_lack=self._frozen)
        except OtherEntriesError as error:
            raise _cannot_fork([*error.unknown, *error.missing][0]) from None
        parameters = named_parameters(parts)
        for name, value in (saved.get("loss") or {}).items():
            if _PREFIX + name not in parameters:
                raise _cannot_fork(name)
            parameters[_PREFIX + name].copy_(value)
        self._attributes.restore_attributes(state)
        if "trainable" in saved:
            self._backup.set_variables(saved["variables"])
            for name, holder in self._self_saving().items():
                if own := Decoder({}, device)(saved["own_states"].get(name)):
                    holder.load_state_dict(own)
            trainable, in_eval = set(saved["trainable"]), set(saved["in_eval"])
            for name, parameter in parameters.items():
                parameter.requires_grad_(name in trainable)
                gradient = saved["gradients"].get(name)
                parameter.grad = gradient if gradient is None else gradient.to(device, copy=True)
            for name, module in named_modules(parts).items():
                module.training = name not in in_eval
        if "callbacks" in saved:
            load_callbacks(parts.callbacks, {**saved, "state": state}, device)

    def load_optimizer(self, saved: Mapping[str, Any]) -> None:
        if saved["groups"]:
            regroup(self._parts.optimizer, saved["groups"], named_parameters(self._parts))
        load_optimizer(self._parts.optimizer, saved["optimizer"])


def _cannot_fork(name: str) -> InputError:
    return InputError(
        f"Training adds or removes {name!r} in mid-run, so a branch cannot be forked. Make such "
        "layers and copies in a hook at the start of training."
    )


def _changes(now: Mapping[str, Any], then: Mapping[str, Any]) -> dict[str, Any]:
    attributes = {}
    for name, (kind, own) in now["attributes"].items():
        before = then["attributes"].get(name, (kind, {}))[1]
        if changed := {k: v for k, v in own.items() if not is_equal(v, before.get(k, ...))}:
            attributes[name] = kind, changed
    buffers = {
        name: own
        for name, own in now["buffers"].items()
        if not is_equal(own, then["buffers"].get(name, {}))
    }
    return {"attributes": attributes, "buffers": buffers, "transient": now["transient"]}


def merged(state: Mapping[str, Any], changes: Mapping[str, Any] | None) -> dict[str, Any]:
    if not changes:
        return dict(state)
    attributes = dict(state["attributes"])
    for name, (kind, changed) in changes["attributes"].items():
        if (before := attributes.get(name, (kind, {})))[0] == kind:
            attributes[name] = kind, before[1] | changed
    return {**changes, "attributes": attributes, "buffers": state["buffers"] | changes["buffers"]}
