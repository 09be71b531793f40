"""A model's head, which is replaced, and its backbone, which is everything else."""

from collections.abc import Sequence
from functools import partial

from torch import nn

from lrsearch.config.model import Head

WithHead = tuple[nn.Module, list[str]]
"""A model, and the names of the modules that are its head."""


def output_layers(model: nn.Module) -> list[str]:
    """The last linear layer or convolution, preceded by others of its width (auxiliary outputs)."""
    widths = {
        name: layer.weight.shape[0]
        for name, layer in model.named_modules()
        if isinstance(layer, nn.Linear | nn.Conv2d)
    }
    last = [*widths.values()][-1:]
    return [name for name, width in widths.items() if width in last]


def replace(model: nn.Module, names: Sequence[str], outputs: int, head: Head) -> None:
    """A plain head keeps the old layer's name, and so the model keeps its `state_dict` keys."""
    for name in names:
        old = model.get_submodule(name)
        width = old.get_parameter("weight").shape[1]

        def layer(inputs: int, outputs: int, old: nn.Module = old) -> nn.Module:
            flat = isinstance(old, nn.Linear)
            return nn.Linear(inputs, outputs) if flat else nn.Conv2d(inputs, outputs, 1)

        layers = [layer(width, head.hidden), nn.ReLU()] if head.hidden else []
        layers += [nn.Dropout(head.dropout)] if head.dropout or head.hidden else []
        layers.append(layer(head.hidden or width, outputs))
        model.set_submodule(name, nn.Sequential(*layers) if len(layers) > 1 else layers[0])


def within(key: str, modules: Sequence[str]) -> bool:
    """Whether a parameter, buffer or module belongs to one of these modules."""
    return any(f"{key}.".startswith(f"{module}.") for module in modules)


def freeze_backbone(model: nn.Module, head: Sequence[str]) -> None:
    for name, parameter in model.named_parameters():
        parameter.requires_grad_(within(name, head))
    for name, module in model.named_modules():
        if getattr(module, "track_running_stats", False) and not within(name, head):
            # A partial and not a closure, so that copies and pickles of the layer get their own.
            vars(module)["train"] = partial(_stay_in_eval_mode, module)
            module.train()


def _stay_in_eval_mode(layer: nn.Module, mode: bool = True) -> nn.Module:
    """A `train` method under which a normalization layer's statistics stay frozen too."""
    type(layer).train(layer, mode)  # timm's layers hold an activation and dropout
    layer.training = False
    return layer
