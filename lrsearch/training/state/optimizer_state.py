"""Loading an optimizer's state, also where it wraps other optimizers or has gained groups."""

from collections.abc import Mapping, Sequence
from types import FunctionType
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from lrsearch.core.errors import InputError
from lrsearch.training.nested import cloned
from lrsearch.training.state.user_code import is_known, module_of

_IMPLEMENTATION_FLAGS = ("fused", "foreach", "capturable")


def optimizers_in(optimizer: Optimizer) -> list[Optimizer]:
    """An optimizer, and all those that it wraps."""
    found = [optimizer]
    for outer in found:
        for value in vars(outer).values():
            items = value.values() if type(value) is dict else value
            for inner in items if type(value) in (list, tuple, dict) else [value]:
                if isinstance(inner, Optimizer) and inner not in found:
                    found.append(inner)
    return found


def own_attributes(optimizer: Optimizer) -> dict[str, Any]:
    """All attributes but those that a scheduler has added. An optimizer's pickle has far fewer."""
    own = {name: value for name, value in vars(optimizer).items() if name != "_opt_called"}
    if isinstance(step := own.get("step"), FunctionType) and is_known(step):
        del own["step"]
    return own


def is_stock(optimizer: Optimizer) -> bool:
    """Whether this is one of torch's or lrsearch's, with no hook and no replaced method."""
    own = own_attributes(optimizer)
    is_changed = "step" in own or any(own[name] for name in own if name.endswith("_hooks"))
    return module_of(type(optimizer)).startswith(("torch.optim", "lrsearch.")) and not is_changed


def load_optimizer(optimizer: Optimizer, state: Mapping[str, Any]) -> None:
    """Load a copy of `state` (torch would share its tensors), keeping `fused` and `foreach`.

    torch replaces `param_groups` and `state` with new objects, which would cut a wrapper off from
    the optimizer inside it. So the old objects are kept, and filled with what was loaded.
    """
    state = cloned(state)
    for saved, own in zip(state.get("param_groups", ()), optimizer.param_groups, strict=False):
        saved.update({flag: own[flag] for flag in _IMPLEMENTATION_FLAGS if flag in own})
    before = [(each, dict(vars(each))) for each in optimizers_in(optimizer)]
    optimizer.load_state_dict(dict(state))
    for each, old in before:
        new = vars(each)
        if new.get("param_groups") is not old.get("param_groups") and "param_groups" in old:
            for group, loaded in zip(old["param_groups"], new["param_groups"], strict=True):
                refill(group, loaded)
            new["param_groups"] = old["param_groups"]
        if new.get("state") is not old.get("state") and "state" in old:
            new["state"] = refill(old["state"], new["state"])
        for parameter, entries in new.get("state", {}).items():
            if isinstance(parameter, Tensor) and isinstance(entries, dict):
                _match_layout(parameter, entries)


def refill(target: dict[Any, Any], entries: Mapping[Any, Any]) -> dict[Any, Any]:
    entries = dict(entries)
    target.clear()
    for key, value in entries.items():
        target[key] = value
    return target


def _match_layout(parameter: Tensor, entries: dict[str, Any]) -> None:
    for name, value in entries.items():
        if isinstance(value, Tensor) and value.dim() > 1 and value.shape == parameter.shape:
            entries[name] = laid_out_like(parameter, value)


def laid_out_like(parameter: Tensor, value: Tensor) -> Tensor:
    """Fused kernels take for granted that gradients and state are laid out like their parameter."""
    if value.is_sparse or value.stride() == parameter.stride():
        return value.to(parameter.device)
    return torch.empty_like(parameter, dtype=value.dtype).copy_(value)


def group_members(optimizer: Optimizer, parameters: Mapping[str, nn.Parameter]) -> list[list[str]]:
    """The names of each group's parameters."""
    names = {id(parameter): name for name, parameter in parameters.items()}
    if any(id(p) not in names for group in optimizer.param_groups for p in group["params"]):
        raise InputError(
            "The optimizer was given parameters that are neither the branch's model's nor its "
            "loss's. In a callback, take them from state.model or state.loss."
        )
    return [[names[id(p)] for p in group["params"]] for group in optimizer.param_groups]


def regroup(
    optimizer: Optimizer, members: Sequence[Sequence[str]], parameters: Mapping[str, nn.Parameter]
) -> None:
    """Give the optimizer the groups that it had when `group_members` was called."""
    groups = optimizer.param_groups
    if group_members(optimizer, parameters) != members:
        groups[:] = [*groups, *(dict(groups[0]) for _ in members)][: len(members)]
        for group, names in zip(groups, members, strict=True):
            group["params"] = [parameters[name] for name in names]
            group.pop("param_names", None)
