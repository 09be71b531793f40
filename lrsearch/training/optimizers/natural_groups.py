"""A model's natural groups of parameters, found without any names from its user."""

import math
import statistics

import torch
from torch import nn
from torch.optim import Optimizer

from lrsearch.task import Task
from lrsearch.training.optimizers.muon import Muon
from lrsearch.training.state.optimizer_state import is_stock

_TABLES = (nn.Embedding, nn.EmbeddingBag)
_DECAYING = (torch.optim.AdamW, torch.optim.SGD, Muon)


def split_groups(task: Task) -> None:
    """Split each of the optimizer's groups by its "part": body, head, embeddings or lower.

    The optimizer trains exactly as before. One that may rely on its groups as they are (LBFGS, a
    wrapper, anyone's own class) is left alone.
    """
    optimizer, parts = task.optimizer, natural_parts(task.model, task.pretrained)
    if not is_stock(optimizer) or isinstance(optimizer, torch.optim.LBFGS):
        return
    split = []
    for group in optimizer.param_groups:
        # Without decay, Adam is AdamW, whose decay has a timescale.
        if group.get("decoupled_weight_decay") is False and not group["weight_decay"]:
            group["decoupled_weight_decay"] = True
        labels = [parts.get(parameter, "body") for parameter in group["params"]]
        for part in sorted(set(labels)):
            lists = (key for key in ("params", "param_names") if key in group)
            own = {
                k: [x for x, p in zip(group[k], labels, strict=True) if p == part] for k in lists
            }
            split.append(group | own | {"part": part})
    optimizer.param_groups[:] = split


def natural_parts(model: nn.Module, pretrained: bool) -> dict[nn.Parameter, str]:
    """The parameters that are not the body's. The head is the last layer that the model defines.

    A pretrained model's embeddings and the first half of its layers are together its "lower" part.
    """
    own = {layer: list(layer.parameters(recurse=False)) for layer in model.modules()}
    layers = [layer for layer in own if any(p.requires_grad for p in own[layer])]
    tables: list[nn.Module] = [layer for layer in layers if isinstance(layer, _TABLES)]
    matrices = [m for m in layers if m not in tables and any(p.ndim > 1 for p in own[m])]
    members = {"head": matrices[-1:] if len(matrices) + len(tables) > 1 else []}
    if pretrained and len(matrices) > 2:
        members["lower"] = layers[: layers.index(matrices[(len(matrices) - 1) // 2])]
    elif matrices:
        members["embeddings"] = tables
    return {p: part for part, found in members.items() for layer in found for p in own[layer]}


def embedding_factor(model: nn.Module) -> float:
    """A factor on the embeddings' rate, from 1 to 4, which grows with the size of their weights.

    torch draws them about ten times as large as other layers' weights, so that steps of one size
    would hardly change them.
    """
    parts = natural_parts(model, pretrained=False)
    sizes: dict[bool, list[float]] = {True: [], False: []}
    for weight in (p for p in model.parameters() if p.ndim > 1):
        size = float(weight.detach().square().mean().sqrt())
        sizes[parts.get(weight) == "embeddings"].append(size)
    tables, others = (statistics.median(sizes[flag] or [0.0]) for flag in (True, False))
    return float(round(min(4, max(1, math.sqrt(tables / others))))) if others else 1.0


def decays_by_itself(optimizer: Optimizer) -> bool:
    """Whether weight decay shrinks the weights at a pace that no gradient statistic rescales."""
    groups = optimizer.param_groups
    return isinstance(optimizer, _DECAYING) or all(g.get("decoupled_weight_decay") for g in groups)
