"""Setting a hyperparameter by its name: in the optimizer, the model, the loss, or by `apply`."""

import math
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn
from torch.nn.modules.dropout import _DropoutNd
from torch.optim import Adadelta, Optimizer, RMSprop

from lrsearch.core.errors import InputError, StudyError, did_you_mean
from lrsearch.core.records import Values, is_root
from lrsearch.task import BranchState

Apply = Callable[[BranchState, Any], None]

_NOT_SETTINGS = {"params", "param_names", "lr", "initial_lr", "name", "no_decay", "part", "muon"}
_BETAS = {"beta1": 0, "beta2": 1}
_DECAY_RATES: dict[str, type] = {"alpha": RMSprop, "rho": Adadelta}
_DECAY_RATES |= dict.fromkeys(("momentum", *_BETAS), Optimizer)


def own_rates(optimizer: Optimizer) -> list[float]:
    """Each group's rate, from before any scheduler lowered them all for a warm-up."""
    groups = optimizer.param_groups
    rates: list[Any] = [group.get("lr") for group in groups]
    if None not in rates:
        rates = _before_warm_up(groups)
    if None in rates or not any(rate > 0 for rate in rates):
        raise InputError(f"The optimizer needs a learning rate above 0 to start from, not {rates}.")
    return rates


def _before_warm_up(groups: Sequence[Mapping[str, Any]]) -> list[float]:
    """A scheduler's `initial_lr` gives the level, and the current rates give the groups' shares.

    So layer decay is kept, and a group that was set to 0 beside others stays there.
    """
    now = [float(group["lr"]) for group in groups]
    scales = [group.get("lr_scale", 1) for group in groups]  # timm's schedulers multiply by this
    unscaled = [rate / scale for rate, scale in zip(now, scales, strict=True) if rate and scale]
    # A warm-up that starts every group at one rate, or at 0, has erased their shares.
    is_erased = all(math.isclose(rate, unscaled[0]) for rate in unscaled)
    lowered = [float(g["initial_lr"] / g["lr"]) for g in groups if "initial_lr" in g and g["lr"]]
    level = max(1, min(lowered, default=1))
    rates = []
    for group, rate, scale in zip(groups, now, scales, strict=True):
        if "initial_lr" not in group or (any(now) and not rate):
            rates.append(rate)
        elif is_erased:
            rates.append(max(rate, float(group["initial_lr"]) * scale))
        else:
            initial = float(group["initial_lr"])
            rates.append(initial if math.isclose(rate * level, initial) else rate * level)
    return rates


def is_decay_rate(optimizer: Optimizer, name: str) -> bool:
    """Whether this setting is how much of a running average is kept, and so must be under 1."""
    return isinstance(optimizer, _DECAY_RATES.get(name.removeprefix("optimizer."), ()))


def optimizer_settings(optimizer: Optimizer) -> Values:
    """The first group's settings by the names that a space knows them by."""
    group = optimizer.param_groups[0]
    settings = {k: v for k, v in group.items() if k not in _NOT_SETTINGS}
    settings = {k: v for k, v in settings.items() if isinstance(v, int | float | tuple)}
    return settings | {k: group["betas"][i] for k, i in _BETAS.items() if "betas" in group}


@dataclass(frozen=True)
class _Accessor:
    """Access to one hyperparameter. `own` is the task's value, which `reset` puts back."""

    own: Any
    set: Apply = lambda state, value: None  # the runner reads rates and `accumulate` itself
    reset: Callable[[BranchState], None] = lambda state: None


class HyperparameterSetter:
    """Applies a branch's values to any copy of one task.

    A name is resolved on first use, so its original value is read before any branch changes it.
    """

    def __init__(
        self,
        state: BranchState,
        applies: Mapping[str, Apply],
        accumulate: int,
        root_keys: Collection[str] = (),
    ) -> None:
        self._original, self._applies, self._root_keys = state, applies, root_keys
        self._groups = [dict(group) for group in state.optimizer.param_groups]
        self._rates = own_rates(state.optimizer)
        self._rate = next(rate for rate in self._rates if rate)
        self._accessors = {"lr": _Accessor(self._rate), "accumulate": _Accessor(accumulate)}

    def own_value(self, name: str) -> Any:
        return self._accessor(name).own

    def apply(self, state: BranchState, values: Values) -> None:
        named = {
            name: self._accessor(name) for name in values if not is_root(name, self._root_keys)
        }
        for name, accessor in self._accessors.items():
            if name not in named:
                accessor.reset(state)
        for name, accessor in named.items():
            accessor.set(state, values[name])

    def restore_loss(self, state: BranchState) -> None:
        """Undo searched `loss.` values, so that all branches are validated with the same loss."""
        for name, accessor in self._accessors.items():
            if name.startswith("loss."):
                accessor.reset(state)

    def rates(self, values: Values) -> list[float]:
        """Each group's rate. Groups keep their ratios, unless "lr.GROUP" multiplies one."""
        lr = values["lr"]
        rates = [lr if own == self._rate else own * (lr / self._rate) for own in self._rates]
        for name, factor in values.items():
            for index in self._named_groups(name) if name.startswith("lr.") else ():
                rates[index] *= factor
        return rates

    def _accessor(self, name: str) -> _Accessor:
        if name not in self._accessors:
            owner, _, path = name.partition(".")
            if name in self._applies:
                accessor = _Accessor(None, self._applies[name])
            elif owner == "lr" and self._named_groups(name):
                accessor = _Accessor(1.0)
            elif owner in ("model", "loss") and path:
                accessor = self._attribute(name, owner)
            else:
                accessor = self._setting(name)
            self._accessors[name] = accessor
        return self._accessors[name]

    def _named_groups(self, name: str) -> list[int]:
        wanted = name.removeprefix("lr.")
        labels = [
            (str(i), str(g.get("name", i)), g.get("part")) for i, g in enumerate(self._groups)
        ]
        if found := [index for index, own in enumerate(labels) if wanted in own]:
            return found
        known = did_you_mean(wanted, [label for _, label, _ in labels])
        raise _unknown(name, f"the optimizer has no parameter group {wanted!r}{known}")

    def _setting(self, name: str) -> _Accessor:
        setting = name.removeprefix("optimizer.")
        known = optimizer_settings(self._original.optimizer)
        if setting not in known:
            others = ["accumulate", "model.dropout", "loss.label_smoothing"]
            kind, hint = type(self._original.optimizer), did_you_mean(name, [*known, *others])
            raise _unknown(name, f"{kind.__name__} has no such setting{hint}")
        part = _BETAS.get(setting) if "betas" in self._groups[0] else None
        key = setting if part is None else "betas"
        own = [group[key] if part is None else group[key][part] for group in self._groups]
        # Groups that were exempt from weight decay stay so.
        exempt = [
            key == "weight_decay" and (group.get("no_decay") or (any(own) and not value))
            for group, value in zip(self._groups, own, strict=True)
        ]

        def write(state: BranchState, values: list[Any]) -> None:
            groups = state.optimizer.param_groups[: len(own)]  # a callback may have added more
            for group, value, skip in zip(groups, values, exempt, strict=True):
                if part is not None:
                    value = tuple(value if i == part else b for i, b in enumerate(group[key]))
                if not skip:
                    group[key] = tuple(value) if isinstance(value, list) else value

        first = next((value for value, skip in zip(own, exempt, strict=True) if not skip), own[0])
        return _Accessor(first, lambda s, new: write(s, [new] * len(own)), lambda s: write(s, own))

    def _attribute(self, name: str, owner: str) -> _Accessor:
        def holders(state: BranchState) -> list[tuple[Any, str]]:
            return attribute_holders(getattr(state, owner), name)

        own = [getattr(holder, attribute) for holder, attribute in holders(self._original)]

        def write(state: BranchState, values: list[Any]) -> None:
            for (holder, attribute), value in zip(holders(state), values, strict=True):
                setattr(holder, attribute, value)

        return _Accessor(own[0], lambda s, new: write(s, [new] * len(own)), lambda s: write(s, own))


def attribute_holders(root: Any, name: str) -> list[tuple[Any, str]]:
    """The (object, attribute) pairs that a key such as "model.head.p" sets, in the model `root`.

    A dropout layer's name stands for its `p`. "model.dropout" stands for that of all such layers,
    and so does "model.part.dropout" for a part's, unless the part has something of that name.
    """
    holder, value, path = None, root, name.split(".")[1:]
    for depth, part in enumerate(path, start=1):
        own = getattr(value, part, None)
        is_all = path == ["dropout"] or (depth == len(path) and not hasattr(value, part))
        if part == "dropout" and is_all and isinstance(value, nn.Module):
            layers = [layer for layer in value.modules() if isinstance(layer, _DropoutNd)]
            found: list[tuple[Any, str]] = [(layer, "p") for layer in layers]
            found.sort(key=lambda pair: pair[0] is not own)  # the first has the starting value
            if found and not isinstance(own, bool):
                return [(value, part), *found] if isinstance(own, int | float) else found
        if not hasattr(value, part):
            known = [*getattr(value, "__dict__", {}), *getattr(value, "_modules", {})]
            hint = did_you_mean(part, [each for each in known if not each.startswith("_")])
            raise _unknown(name, f"{type(value).__name__} has no attribute {part!r}{hint}")
        holder, value = value, own
    if isinstance(value, _DropoutNd):
        return [(value, "p")]
    if isinstance(value, nn.Module | Tensor):
        raise _unknown(name, f"is a {type(value).__name__}, not a setting; use apply for it")
    return [(holder, path[-1])]


def _unknown(name: str, message: str) -> StudyError:
    return StudyError.at(("search", "space", name), message)
