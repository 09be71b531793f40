"""The optimizer, with parameter groups for head and backbone, with and without weight decay."""

import inspect
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from torch import nn

from lrsearch.config import imports
from lrsearch.config.model import LibraryModel, ModelSettings
from lrsearch.config.objective import OPTIMIZERS, OptimizerSettings
from lrsearch.core.errors import InputError, StudyError
from lrsearch.training.optimizers import Muon, muon_groups
from lrsearch.zoo.models.heads import within


def build_optimizer(
    settings: OptimizerSettings,
    model: nn.Module,
    model_settings: ModelSettings,
    head: Sequence[str],
    base: Path,
) -> torch.optim.Optimizer:
    if settings.name in OPTIMIZERS:
        kind = getattr(torch.optim, OPTIMIZERS[settings.name].split()[0])
    else:
        kind = imports.resolve(settings.name, base, ("optimizer", "name"))
    arguments = {
        key: tuple(value) if isinstance(value, list) else value
        for key, value in settings.arguments.items()
    }
    if settings.lr:
        arguments["lr"] = settings.lr
    scale = model_settings.backbone_lr_scale
    has_backbone = bool(scale) or isinstance(model_settings, LibraryModel)
    groups = _groups(model, head if has_backbone else None, settings.decay_biases_and_norms)
    # torch's own Muon takes nothing but matrices.
    if settings.name == "muon" and any(p.ndim != 2 for group in groups for p in group["params"]):
        kind, groups = Muon, _by_algorithm(groups, model)
    try:
        optimizer = imports.call(kind, arguments, ("optimizer",), groups)
    except InputError:
        raise
    except (TypeError, ValueError) as error:
        if not inspect.isclass(kind):
            raise
        raise StudyError.at(("optimizer",), str(error)) from error
    if not isinstance(optimizer, torch.optim.Optimizer):
        raise StudyError.at(("optimizer", "name"), "should give a torch.optim.Optimizer")
    for group in optimizer.param_groups:  # only now is a default rate known
        if scale and group.get("name") == "backbone":
            group["lr"] *= scale
    return optimizer


def _by_algorithm(groups: list[dict[str, Any]], model: nn.Module) -> list[dict[str, Any]]:
    return [
        group | {"params": members, "muon": part["muon"]}
        for group in groups
        for part in muon_groups(model)
        if (members := [p for p in group["params"] if any(p is own for own in part["params"])])
    ]


def _groups(model: nn.Module, head: Sequence[str] | None, decay_all: bool) -> list[dict[str, Any]]:
    """The head's groups come first. If `head` is None, every parameter counts as the head's."""
    members: dict[tuple[bool, bool], list[nn.Parameter]] = {}
    for name, parameter in model.named_parameters():
        if parameter.requires_grad:
            in_backbone = head is not None and not within(name, head)
            no_decay = not decay_all and (parameter.ndim <= 1 or name.endswith("bias"))
            members.setdefault((in_backbone, no_decay), []).append(parameter)
    return [
        {"params": members[in_backbone, no_decay], "name": "backbone" if in_backbone else "head"}
        | ({"no_decay": True, "weight_decay": 0.0} if no_decay else {})
        for in_backbone, no_decay in sorted(members)
    ]
