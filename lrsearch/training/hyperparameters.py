"""Setting a hyperparameter by its name: in the optimizer, the model, the loss, or by `apply`."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer

from lrsearch.core.errors import InputError, StudyError, did_you_mean
from lrsearch.core.records import Values, is_root
from lrsearch.task import BranchState

Apply = Callable[[BranchState, Any], None]

_NOT_SETTINGS = {"params", "param_names", "lr", "initial_lr", "name", "no_decay", "part", "muon"}
_BETAS = {"beta1": 0, "beta2": 1}
_DROPOUTS = (nn.Dropout, nn.Dropout1d, nn.Dropout2d, nn.Dropout3d, nn.AlphaDropout)


def own_rates(optimizer: Optimizer) -> list[float]:
    """Each group's rate, from before any scheduler lowered it for a warm-up."""
    rates: list[Any] = [g.get("initial_lr", g.get("lr")) for g in optimizer.param_groups]
    if any(rate is None for rate in rates) or not any(rate > 0 for rate in rates):
        raise InputError(f"The optimizer needs a learning rate above 0 to start from, not {rates}.")
    return [float(rate) for rate in rates]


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
                accessor = self._attribute(name, owner, path)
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

    def _attribute(self, name: str, owner: str, path: str) -> _Accessor:
        def holders(state: BranchState) -> list[tuple[Any, str]]:
            return _holders(getattr(state, owner), name, path.split("."))

        own = [getattr(holder, attribute) for holder, attribute in holders(self._original)]

        def write(state: BranchState, values: list[Any]) -> None:
            for (holder, attribute), value in zip(holders(state), values, strict=True):
                setattr(holder, attribute, value)

        return _Accessor(own[0], lambda s, new: write(s, [new] * len(own)), lambda s: write(s, own))


def _holders(root: Any, name: str, path: list[str]) -> list[tuple[Any, str]]:
    """Where an attribute lives. "dropout", or a dropout layer's name, stands for their `p`."""
    holder, value = None, root
    for part in path:
        if not hasattr(value, part):
            inner = value.modules() if part == "dropout" and isinstance(value, nn.Module) else ()
            if layers := [module for module in inner if isinstance(module, _DROPOUTS)]:
                return [(layer, "p") for layer in layers]
            known = [*getattr(value, "__dict__", {}), *getattr(value, "_modules", {})]
            hint = did_you_mean(part, [each for each in known if not each.startswith("_")])
            raise _unknown(name, f"{type(value).__name__} has no attribute {part!r}{hint}")
        holder, value = value, getattr(value, part)
    if isinstance(value, _DROPOUTS):
        return [(value, "p")]
    if isinstance(value, nn.Module | Tensor):
        raise _unknown(name, f"is a {type(value).__name__}, not a setting; use apply for it")
    return [(holder, path[-1])]


def _unknown(name: str, message: str) -> StudyError:
    return StudyError.at(("search", "space", name), message)
