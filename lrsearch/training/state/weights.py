"""Loading weights into a model, also where it is pruned or quantized."""

from collections.abc import Collection, Mapping
from typing import Any

from torch import nn
from torch.nn.utils import prune


class OtherEntriesError(RuntimeError):
    def __init__(self, missing: list[str], unknown: list[str]) -> None:
        super().__init__(missing, unknown)
        self.missing, self.unknown = missing, unknown

    def __str__(self) -> str:
        lists = {"Missing": self.missing, "Unexpected": self.unknown}
        return " ".join(f"{name} keys: {', '.join(keys)}." for name, keys in lists.items() if keys)


def load_model(
    model: nn.Module, weights: Mapping[str, Any], may_lack: Collection[str] = ()
) -> None:
    """Raises RuntimeError unless the weights have all of the model's entries, and no others."""
    match_pruning(model, weights)
    loaded = model.load_state_dict(weights, strict=False)
    missing, unknown = (
        [key for key in loaded.missing_keys if key not in may_lack],
        loaded.unexpected_keys,
    )
    if unknown:  # a quantized layer saves its scales, but does not take them back
        own = model.state_dict()
        unknown = [key for key in unknown if key not in own]
    if missing or unknown:
        raise OtherEntriesError(missing, unknown)
    _apply_masks(model)


def match_pruning(model: nn.Module, weights: Mapping[str, Any]) -> None:
    """Give the model a mask of `torch.nn.utils.prune` exactly where the weights have one."""
    for path, module in model.named_modules():
        for name in [name for name, _ in module.named_parameters(recurse=False)]:
            key = f"{path}.{name}".lstrip(".")
            if f"{key}_orig" in weights and f"{key}_mask" in weights:
                prune.identity(module, name)
            elif key not in weights and key.removesuffix("_orig") in weights:
                prune.remove(module, name.removesuffix("_orig"))


def _apply_masks(model: nn.Module) -> None:
    """Apply the masks to weights that were just loaded, as the next forward pass would."""
    for module in model.modules():
        for hook in module._forward_pre_hooks.values():
            if isinstance(hook, prune.BasePruningMethod):
                hook(module, ())
