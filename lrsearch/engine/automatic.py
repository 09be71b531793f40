"""What `optimizer: auto` and `space: auto` come to for a given task."""

from dataclasses import replace
from typing import Any, TypeVar

import torch
from torch import nn

from lrsearch.config.dimensions import Dimension
from lrsearch.config.study import Study
from lrsearch.core.errors import InputError, StudyError
from lrsearch.core.records import OPTIMIZER
from lrsearch.task import PreparedTask, Task
from lrsearch.training.optimizers import Muon, decays_by_itself, embedding_factor, muon_groups

T = TypeVar("T", bound=Task)

_GROUP_GAMMAS = {"embeddings": (3.0, 1 / 3), "lower": (0.3, 3.0), "head": (2.5, 0.4)}
"""The likelier direction comes first. Embeddings are rarely visited, and a pretrained model's lower
layers have the least to learn."""


def wants_a_choice(task: Any, study: Study) -> bool:
    if not (isinstance(task, Task) and isinstance(task.model, nn.Module)):
        return False  # the check of the task will say what is wrong with it
    given: Any = study.optimizer.name if study.optimizer else task.optimizer
    return given == "auto"


def optimizer_names(task: Task) -> tuple[str, ...]:
    """The choices, the favourite first. Muon can hurt a model that was pretrained without it."""
    if not any(group["muon"] for group in muon_groups(task.model)):
        return "adamw", "sgd"
    return ("adamw", "muon", "sgd") if task.pretrained else ("muon", "adamw", "sgd")


def with_optimizer(task: T, name: str | None) -> T:
    """The task with one of the optimizers to choose from; by default the favourite."""
    groups = muon_groups(task.model)
    if isinstance(task.loss, nn.Module):
        known = set(task.model.parameters())
        if own := [p for p in task.loss.parameters() if p.requires_grad and p not in known]:
            groups.append({"params": own, "muon": False})
    if not (parameters := [parameter for group in groups for parameter in group["params"]]):
        raise InputError("The model has no parameter to train.")
    match name or optimizer_names(task)[0]:
        case "muon":
            return replace(task, optimizer=Muon(groups, lr=3e-3))
        case "sgd":
            sgd = torch.optim.SGD(parameters, 0.1, momentum=0.9, weight_decay=1e-4)
            return replace(task, optimizer=sgd)
        case "adamw":
            return replace(task, optimizer=torch.optim.AdamW(parameters, lr=3e-3))
    message = f"the optimizer auto chooses among adamw, muon and sgd, which {name!r} is not"
    raise StudyError.at(("search", "space", OPTIMIZER), message)


def added_dimensions(
    task: PreparedTask, study: Study, follows_a_schedule: bool, has_variants: bool
) -> dict[str, Dimension]:
    """The dimensions that the study leaves to lrsearch."""
    added: dict[str, Dimension] = {}
    if follows_a_schedule:
        return added
    if task.chooses_optimizer:
        if not study.search.forks:
            raise InputError("The optimizer `auto` needs a strategy that searches.")
        # AdamW's probes serve Muon too. SGD's own are too dear for each variant, or where they
        # shorten the run.
        names = optimizer_names(task)[: 2 if has_variants or not study.epochs else None]
        added[OPTIMIZER] = study.search.dimensions.get(OPTIMIZER, Dimension(choices=names))
    if study.search.space == "auto":
        parts = {group.get("part") for group in task.optimizer.param_groups}
        added |= {f"lr.{p}": Dimension(gammas=g) for p, g in _GROUP_GAMMAS.items() if p in parts}
        if "embeddings" in parts:
            start = embedding_factor(task.model)
            added["lr.embeddings"] = added["lr.embeddings"].model_copy(update={"start": start})
        # Decay pulls weights towards zero, and so away from what pretraining has put there.
        if decays_by_itself(task.optimizer) and not task.pretrained:
            added["weight_decay"] = _weight_decay(task.optimizer)
    return added


def _weight_decay(optimizer: torch.optim.Optimizer) -> Dimension:
    """It matters only by orders of magnitude. No gamma can move a zero, so a usual one is tried."""
    if any(group["weight_decay"] for group in optimizer.param_groups):
        return Dimension(gammas=(10.0, 0.1))
    return Dimension(choices=(0.0, 5e-4 if isinstance(optimizer, torch.optim.SGD) else 0.1))
