"""All that a task's objects remember beside their parameters: buffers, attributes and modes."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any, Protocol

import torch
from torch import Tensor, nn

from lrsearch.core.protocols import Export, Snapshot
from lrsearch.task import Callback
from lrsearch.training.nested import cloned, is_equal, is_plain, map_tensors, tensors_in, to_host
from lrsearch.training.state.encoding import OPAQUE, Decoder, Encoder
from lrsearch.training.state.optimizer_state import (
    group_members,
    is_stock,
    load_optimizer,
    optimizers_in,
    regroup,
)
from lrsearch.training.state.user_code import has_attributes
from lrsearch.training.state.weights import load_model, match_pruning

MODULE_FIELDS = frozenset(vars(nn.Module()))
LOSS_PREFIX = "(loss)"
"""What the names of the loss's modules and parameters begin with. The model's have no prefix."""


class Trainable(Protocol):
    """A `Task`, or a `BranchState`."""

    @property
    def model(self) -> nn.Module: ...
    @property
    def optimizer(self) -> Any: ...
    @property
    def loss(self) -> Any: ...
    @property
    def callbacks(self) -> Any: ...


def named_modules(parts: Trainable) -> dict[str, nn.Module]:
    found = dict(parts.model.named_modules())
    if isinstance(parts.loss, nn.Module):
        found |= parts.loss.named_modules(set(found.values()), LOSS_PREFIX)
    return found


def named_parameters(parts: Trainable) -> dict[str, nn.Parameter]:
    found = dict(parts.model.named_parameters())
    if isinstance(parts.loss, nn.Module):
        known = set(found.values())
        found |= {n: p for n, p in parts.loss.named_parameters(LOSS_PREFIX) if p not in known}
    return found


def loss_state(parts: Trainable) -> dict[str, Any]:
    return dict(parts.loss.state_dict(keep_vars=True)) if isinstance(parts.loss, nn.Module) else {}


def saved_optimizer(parts: Trainable) -> Export:
    """The optimizer's `state_dict`, and the names of the parameters in each of its groups."""
    groups = group_members(parts.optimizer, named_parameters(parts))
    return {"optimizer": parts.optimizer.state_dict(), "groups": groups}


def restore_optimizer(parts: Trainable, saved: Mapping[str, Any]) -> None:
    if saved.get("groups"):  # the starting weights have the task's own
        regroup(parts.optimizer, saved["groups"], named_parameters(parts))
    load_optimizer(parts.optimizer, saved["optimizer"])


def initial_state(parts: Trainable) -> Export:
    """The weights and optimizer state that a task starts from."""
    is_module = isinstance(parts.loss, nn.Module)
    loss = dict(parts.loss.named_parameters()) if is_module else {}
    model, optimizer = dict(parts.model.state_dict()), parts.optimizer.state_dict()
    return to_host({"model": model, "optimizer": optimizer, "loss": loss})


def load_initial(parts: Trainable, initial: Export) -> None:
    load_model(parts.model, initial["model"])
    load_optimizer(parts.optimizer, initial["optimizer"])
    if isinstance(parts.loss, nn.Module):
        parts.loss.load_state_dict(initial["loss"], strict=False)


def modules_in_eval(parts: Trainable) -> list[str]:
    """The modules that stay in eval mode in training, such as a frozen BatchNorm.

    A model that is in eval mode as a whole was only left so by an evaluation or by its loader.
    """
    in_eval = [name for name, module in named_modules(parts).items() if not module.training]
    return [name for name in in_eval if parts.model.training or name.startswith(LOSS_PREFIX)]


def start_training(parts: Trainable, in_eval: list[str]) -> None:
    set_mode(parts, training=True)
    modules = named_modules(parts) if in_eval else {}
    for name in modules.keys() & in_eval:
        modules[name].training = False


def set_mode(parts: Trainable, training: bool) -> None:
    for module in (parts.model, parts.loss):
        if isinstance(module, nn.Module):
            module.train(training)


def saves_itself(callback: Callback) -> bool:
    """Whether a callback has its own `state_dict` or `load_state_dict`."""
    names = ("state_dict", "load_state_dict")
    return any(getattr(type(callback), name) is not getattr(Callback, name) for name in names)


def callback_states(callbacks: Sequence[Callback], device: torch.device) -> Snapshot:
    """A snapshot's entries for callbacks that save themselves: their states, and which tensors
    stay on the host. `ExtraState` has the attributes of the others."""
    saved = [
        {n: v for n, v in each.state_dict().items() if is_plain(v)} if saves_itself(each) else {}
        for each in callbacks
    ]
    on_host = [tensor.is_cpu and device.type != "cpu" for tensor in tensors_in(saved)]
    return {"callbacks": saved, "callbacks_on_host": on_host}


def load_callbacks(callbacks: Sequence[Callback], snapshot: Snapshot, device: torch.device) -> None:
    on_host = iter(snapshot["callbacks_on_host"])
    placed = map_tensors(
        lambda t: t if next(on_host, False) else t.to(device), cloned(snapshot["callbacks"])
    )
    for index, (callback, saved) in enumerate(zip(callbacks, placed, strict=True)):
        if f"(callback {index})" not in snapshot["state"]["attributes"]:
            callback.load_state_dict(saved)


class ExtraState:
    """Saves and restores what `state_dict` leaves out, such as a step counter or a hidden state."""

    def __init__(self, parts: Trainable, device: torch.device) -> None:
        self._parts, self._device = parts, device
        holders = self._holders(modules := named_modules(parts), whole=True)
        self._buffers = {name: set(_buffers_of(m).keys()) for name, m in modules.items()}
        self._original = {name: set(vars(holder)) for name, holder in holders.items()}

    def capture(self, whole: bool = False) -> dict[str, Any]:
        """The modules' state; if `whole`, also that of callbacks and of a custom optimizer.

        It refers to live tensors, so the caller copies it.
        """
        modules = named_modules(self._parts)
        encode = Encoder(self._known(modules), self._device)
        return {
            "buffers": {name: dict(_buffers_of(each).items()) for name, each in modules.items()},
            "attributes": {
                name: (type(holder).__name__, encode.attributes(holder, _unsaved(holder)))
                for name, holder in self._holders(modules, whole).items()
            },
            "transient": [
                (name, key) for name, m in modules.items() for key in sorted(_transient_of(m))
            ],
        }

    def restore_buffers(self, saved: Mapping[str, Any]) -> None:
        modules, written = named_modules(self._parts), dict[int, Tensor]()
        for name in modules.keys() & saved["buffers"].keys():
            own, wanted = _buffers_of(modules[name]), saved["buffers"][name]
            for added in set(own.keys()) - wanted.keys() - self._buffers.get(name, set()):
                del own[added]
            for key, value in wanted.items():
                current: Any = own[key] if key in own else None  # noqa: SIM401 (TorchScript)
                if value is not None and _fits(current, value, written):
                    value = current.detach().copy_(value)
                    value = current if current.is_leaf else value
                elif value is not None:  # a cache that grows, or a state that starts as None
                    value = value.detach().to(self._device, copy=True)
                if value is not current or key not in own:
                    own[key] = value
        for name, key in saved["transient"]:
            if name in modules:
                _transient_of(modules[name]).add(key)

    def restore_attributes(self, saved: Mapping[str, Any]) -> None:
        modules = named_modules(self._parts)
        holders, known = self._holders(modules, whole=True), self._known(modules)
        decode, encode = Decoder(known, self._device), Encoder(known, self._device)
        for name, (kind, attributes) in saved["attributes"].items():
            if type(holder := holders.get(name)).__name__ != kind:
                continue
            own = vars(holder)
            for added in own.keys() - attributes.keys() - self._original.get(name, own.keys()):
                if added not in _unsaved(holder) and encode(own[added]) is not OPAQUE:
                    del own[added]
            # A model's late objects are outputs of its last batch, which nothing needs again.
            decode.attributes(holder, attributes, kind if name.startswith("(callback ") else None)

    def changes_since(self, original: Trainable) -> Export:
        """What an export needs beside the model's `state_dict`: only what training has changed.

        So the weights can also be tested with a loss, say, that is set up differently.
        """
        state = changes(self.capture(), ExtraState(original, self._device).capture())
        return {"state": state, "loss": _changed(loss_state(self._parts), loss_state(original))}

    def load_export(self, export: Export) -> None:
        """The starting weights and an average of several have no state beside them."""
        empty: Export = {"state": {"buffers": {}, "attributes": {}, "transient": []}, "loss": {}}
        weights = empty | export
        self.load_weights(weights)
        self.restore_attributes(weights["state"])

    def load_weights(self, weights: Export, strict: bool = True) -> None:
        """Load a snapshot's or an export's model and loss."""
        parts = self._parts
        if strict:
            self.load_model(weights["model"], weights["state"])
        else:
            self.restore_buffers(weights["state"])
            parts.model.load_state_dict(weights["model"], strict=False)
        if isinstance(parts.loss, nn.Module):
            parts.loss.load_state_dict(weights["loss"], strict=False)

    def load_model(
        self, weights: Mapping[str, Any], saved: Mapping[str, Any], may_lack: Collection[str] = ()
    ) -> None:
        """Load a `state_dict` that must fit, with the buffers that `capture` saved beside it."""
        match_pruning(self._parts.model, weights)  # first, since a mask is a buffer
        self.restore_buffers(saved)
        load_model(self._parts.model, weights, may_lack)

    def _holders(self, modules: Mapping[str, nn.Module], whole: bool) -> dict[str, Any]:
        parts, holders = self._parts, dict[str, Any](modules)
        if not isinstance(parts.loss, nn.Module) and has_attributes(parts.loss):
            holders[LOSS_PREFIX] = parts.loss
        if whole:
            callbacks = enumerate(parts.callbacks)
            holders |= {f"(callback {i})": each for i, each in callbacks if not saves_itself(each)}
        if whole and parts.optimizer and not is_stock(parts.optimizer):
            holders |= self._optimizers()
        return holders

    def _optimizers(self) -> dict[str, Any]:
        family = optimizers_in(self._parts.optimizer) if self._parts.optimizer else []
        return {f"(optimizer {index})": each for index, each in enumerate(family)}

    def _known(self, modules: Mapping[str, nn.Module]) -> dict[str, Any]:
        callbacks = {f"(callback {i})": each for i, each in enumerate(self._parts.callbacks)}
        return {**modules, **named_parameters(self._parts), **self._optimizers(), **callbacks}


def changes(now: Mapping[str, Any], then: Mapping[str, Any]) -> dict[str, Any]:
    """The part of one `ExtraState.capture` that differs from an earlier one."""
    attributes = {}
    for name, (kind, own) in now["attributes"].items():
        if changed := _changed(own, then["attributes"].get(name, (kind, {}))[1]):
            attributes[name] = kind, changed
    return {**now, "attributes": attributes, "buffers": _changed(now["buffers"], then["buffers"])}


def with_changes(then: Mapping[str, Any], changed: Mapping[str, Any] | None) -> dict[str, Any]:
    """The opposite of `changes`."""
    if not changed:
        return dict(then)
    attributes = dict(then["attributes"])
    for name, (kind, own) in changed["attributes"].items():
        if (before := attributes.get(name, (kind, {})))[0] == kind:
            attributes[name] = kind, before[1] | own
    return {**changed, "attributes": attributes, "buffers": then["buffers"] | changed["buffers"]}


def _changed(now: Mapping[str, Any], then: Mapping[str, Any]) -> dict[str, Any]:
    return {name: v for name, v in now.items() if name not in then or not is_equal(v, then[name])}


def _unsaved(holder: Any) -> frozenset[str]:
    return MODULE_FIELDS if isinstance(holder, nn.Module) else frozenset()


def _fits(buffer: Any, value: Tensor, written: dict[int, Tensor]) -> bool:
    """Whether a value can be copied into a buffer. `written` has those that already got one."""
    if buffer is None or (buffer.shape, buffer.dtype) != (value.shape, value.dtype):
        return False
    is_dense = buffer.layout == torch.strided and (buffer.is_contiguous() or all(buffer.stride()))
    return is_dense and written.setdefault(id(buffer), value) is value


def _buffers_of(module: nn.Module) -> Any:
    """A module's own buffers by name. torch's public listing leaves out those that are None."""
    return module._buffers


def _transient_of(module: nn.Module) -> set[str]:
    """The buffers that `state_dict` leaves out. torch has no public way to ask."""
    return module._non_persistent_buffers_set
