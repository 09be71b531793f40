"""Starting a task from weights in a file, with notes on what was loaded and what was not."""

import pickle
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from lrsearch.config.study import Study
from lrsearch.core.errors import StudyError, import_extra
from lrsearch.store.files import DamagedError
from lrsearch.store.reader import verify_weights
from lrsearch.task import PreparedTask
from lrsearch.zoo.data.prepared import existing_path
from lrsearch.zoo.messages import listed
from lrsearch.zoo.models import heads

_WEIGHTS = ("state_dict", "model", "model_state_dict", "model_state", "net", "weights", "module")
_AVERAGES = ("ema", "model_ema", "state_dict_ema", "ema_state_dict", "ema_model")
_OPTIMIZERS = ("optimizer", "optimizer_state_dict", "optimizer_state", "optimizer_states")

StateDict = dict[str, Tensor]


def start_from(task: PreparedTask, study: Study, base: Path) -> list[str]:
    """Apply the study's `checkpoint`, if it has one, to the task in place; return the notes."""
    if (settings := study.checkpoint) is None:
        return []
    path = existing_path(base, settings.path, ("checkpoint", "path"))
    if path.is_dir():
        path = existing_path(path, "best.pt", ("checkpoint", "path"))
    content = _read(path)
    own = {k: v for k, v in task.model.state_dict().items() if isinstance(v, Tensor)}
    saved = _renamed(_weights(content, _WEIGHTS) or _tensors(content), own)
    if settings.ema:
        if not (averages := _weights(content, _AVERAGES)):
            message = f"{path} has no moving average; its keys are {listed([*content])}"
            raise StudyError.at(("checkpoint", "ema"), message)
        saved |= _renamed(averages, own)  # an average may lack buffers and frozen parameters

    head = list(task.head) or heads.output_layers(task.model)[-1:]
    kept_modules = head if settings.backbone_only else []
    kept = [key for key in own if heads.within(key, kept_modules)]
    wanted = {key: tensor for key, tensor in own.items() if key not in kept}
    if settings.match == "order":
        pairs = _by_order(wanted, saved)
    else:
        pairs = {key: key for key in wanted if key in saved and saved[key].shape == own[key].shape}
    taken = set(pairs.values())
    unused = [key for key in saved if key not in taken]
    missing = [key for key in wanted if key not in pairs and not _is_counter(key)]
    if settings.match == "strict":
        # lrsearch's snapshots leave out what is frozen.
        frozen = {key for key, each in task.model.named_parameters() if not each.requires_grad}
        optional = frozen - saved.keys() if "step" in content else set()
        absent = [key for key in missing if key not in optional]
        extra = [key for key in unused if key not in own and not heads.within(key, kept_modules)]
        _require_exact(path, absent, extra, own, saved)
    if not pairs:
        message = f"nothing in {path} fits the model: it has {listed([*saved], 3)}"
        raise StudyError.at(("checkpoint",), f"{message}; the model has {listed([*own], 3)}")

    task.model.load_state_dict({key: saved[name] for key, name in pairs.items()}, strict=False)
    what = "averaged tensors" if settings.ema else "tensors"
    notes = [f"Loaded {len(pairs)} of the model's {len(own)} {what} from {path.name}."]
    if left := [*missing, *kept]:
        notes.append(f"Not loaded, and so as they were: {listed(left)}.")
    if unused:
        notes.append(f"In the checkpoint but not used: {listed(unused)}.")
    if settings.optimizer:
        notes.append(_load_optimizer(task, content, pairs))
    return notes


def _read(path: Path) -> Mapping[str, Any]:
    key = ("checkpoint", "path")
    try:
        verify_weights(path)
        if path.suffix == ".safetensors":
            content = import_extra("safetensors.torch", "timm").load_file(path)
        else:
            content = torch.load(path, map_location="cpu", weights_only=True)
    except DamagedError as error:
        fix = "Copy it again; or if a run wrote it, repeat that run's command to rewrite it"
        raise StudyError.at(key, f"{error} {fix}") from error
    except pickle.UnpicklingError as error:
        named = re.search(r"GLOBAL (\S+)", str(error))
        problem = f"holds code ({named[1]}), which is never run" if named else "is no checkpoint"
        fix = "save the model's state_dict() instead"
        raise StudyError.at(key, f"{path} {problem}; {fix}") from error
    except Exception as error:  # damage surfaces as nearly any exception of either reader
        raise StudyError.at(key, f"{path} cannot be read as a checkpoint: {error}") from error
    if not isinstance(content, Mapping):
        raise StudyError.at(key, f"{path} holds a {type(content).__name__}, not a state_dict")
    return content


def _tensors(content: Mapping[str, Any]) -> StateDict:
    return {str(key): value for key, value in content.items() if isinstance(value, Tensor)}


def _weights(content: Mapping[str, Any], names: Sequence[str]) -> StateDict:
    """The state_dict under the first of these keys that has one."""
    inner = (content[name] for name in names if isinstance(content.get(name), Mapping))
    found = next(filter(None, (_weights(each, _WEIGHTS) or _tensors(each) for each in inner)), {})
    return {key: value for key, value in found.items() if key != "n_averaged"}  # AveragedModel's


def _renamed(saved: StateDict, own: StateDict) -> StateDict:
    """Replace the key prefixes of DataParallel, compile or Lightning by the model's own."""

    def bare(key: str) -> str:
        return re.sub(r"^((module|_orig_mod)\.)+", "", key)

    names = {bare(key): key for key in own}
    choices = [
        {bare(bare(key).removeprefix(prefix)): value for key, value in saved.items()}
        for prefix in ("", "model.", "net.")
    ]
    best = max(choices, key=lambda choice: len(choice.keys() & names.keys()))
    return {names.get(key, key): value for key, value in best.items()}


def _is_counter(key: str) -> bool:
    return key.endswith("num_batches_tracked")  # older files have none, and it rarely matters


def _by_order(own: StateDict, saved: StateDict) -> dict[str, str]:
    """Pair the tensors by position, wherever their shapes agree."""
    ours, theirs = ([key for key in each if not _is_counter(key)] for each in (own, saved))
    return {a: b for a, b in zip(ours, theirs, strict=False) if own[a].shape == saved[b].shape}


def _require_exact(
    path: Path, absent: Sequence[str], extra: Sequence[str], own: StateDict, saved: StateDict
) -> None:
    shapes = [
        f"{key} is {list(saved[key].shape)}, not {list(own[key].shape)}"
        for key in absent
        if key in saved
    ]
    lists = {"": shapes, "it lacks ": [key for key in absent if key not in saved], "it has ": extra}
    if problems := [title + listed(items, 3) for title, items in lists.items() if items]:
        fix = "to load a part, set backbone_only: true, or match: name or order"
        raise StudyError.at(("checkpoint",), f"{path} does not fit: {'; '.join([*problems, fix])}")


def _load_optimizer(
    task: PreparedTask, content: Mapping[str, Any], pairs: Mapping[str, str]
) -> str:
    """Take the state of each loaded parameter, and none of the settings."""
    key = ("checkpoint", "optimizer")
    found = next((content[name] for name in _OPTIMIZERS if content.get(name)), None)
    found = found[0] if isinstance(found, list) else found  # Lightning keeps a list
    if not (isinstance(found, Mapping) and {"state", "param_groups"} <= found.keys()):
        raise StudyError.at(key, f"the file has no optimizer state; it has {listed([*content])}")
    groups = task.optimizer.param_groups
    # The fused and foreach flags differ between versions; betas and momentum tell the kinds apart.
    settings = [
        {name for name in ("betas", "momentum", "alpha", "rho") if name in each[0]}
        for each in (groups, found["param_groups"])
    ]
    if settings[0] != settings[1]:
        message = f"the file's state is not that of {type(task.optimizer).__name__}"
        raise StudyError.at(key, message)

    names = {parameter: name for name, parameter in task.model.named_parameters()}
    ours = [parameter for group in groups for parameter in group["params"]]
    theirs = [index for group in found["param_groups"] for index in group["params"]]
    # The file knows parameters by position alone: in groups like ours, or in the model's order.
    sizes = [[len(group["params"]) for group in each] for each in (groups, found["param_groups"])]
    if sizes[0] != sizes[1] and len(sizes[1]) > 1:
        raise StudyError.at(key, f"its groups hold {sizes[1]} parameters, and ours {sizes[0]}")
    index_of = dict(zip(ours if sizes[0] == sizes[1] else names, theirs, strict=False))
    state = {}
    for position, parameter in enumerate(ours):
        each = found["state"].get(index_of.get(parameter))
        if each and names.get(parameter) in pairs:
            if not all(_fits(value, parameter) for value in each.values()):
                raise StudyError.at(key, f"its state does not fit {names[parameter]}")
            state[position] = each
    task.optimizer.load_state_dict(task.optimizer.state_dict() | {"state": state})
    return f"Loaded the optimizer's state for {len(state)} of {len(ours)} parameters."


def _fits(state: Any, parameter: Tensor) -> bool:
    """Step counters are scalars, and Adafactor's factored statistics have a dimension of 1."""
    shape = getattr(state, "shape", ())
    sides = zip(shape, parameter.shape, strict=False)
    return len(shape) in (0, parameter.ndim) and all(own in (1, full) for own, full in sides)
