"""Device, precision and fast paths. `auto` follows fixed rules, never timings, and says why."""

import os
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any, Self

import joblib
import torch
from torch import nn

from lrsearch.config.study import Study
from lrsearch.core.errors import StudyError
from lrsearch.core.records import Choice
from lrsearch.task import Task
from lrsearch.training.nested import size_in_bytes

_HALF = {"bf16": torch.bfloat16, "fp16": torch.float16}
_FUSABLE = (torch.optim.SGD, torch.optim.Adam, torch.optim.AdamW)
_STACK_PARAMETERS = 100_000
_SHORT_STEPS, _SHORT_BYTES = 50, 4 * 2**20
"""CPU epochs below both limits gain nothing from fast paths, so these stay off."""


@dataclass(frozen=True)
class RuntimeOptions:
    device: torch.device
    precision: str = "fp32"
    channels_last: bool = False
    fused: bool = False
    tf32: bool = False
    stack: bool = False
    threads: int | None = None

    @classmethod
    def of(cls, choices: Mapping[str, Choice]) -> Self:
        values = {name: choice.value for name, choice in choices.items()}
        return cls(torch.device(values.pop("device")), **values)

    def autocast(self) -> AbstractContextManager[Any]:
        if self.precision == "fp32":
            return nullcontext()
        return torch.autocast(self.device.type, _HALF[self.precision])


def choose_device(wanted: str, key: str = "device") -> Choice:
    has_cuda, has_mps = torch.cuda.is_available(), torch.backends.mps.is_available()
    if wanted == "auto":
        found = "cuda" if has_cuda else "mps" if has_mps else "cpu"
        reason = "no GPU was found" if found == "cpu" else "the best device found"
        return Choice(choose_device(found).value, reason)
    device = torch.device(wanted)
    count = {"cpu": 1, "mps": has_mps, "cuda": torch.cuda.device_count() if has_cuda else 0}
    if (device.index or 0) >= count[device.type]:
        raise StudyError.at((key,), f"{wanted} is not available on this machine")
    if device.type == "cuda" and device.index is None:
        device = torch.device("cuda", torch.cuda.current_device())
    return Choice(str(device), "as set")


def choose(
    study: Study,
    task: Task,
    device: Choice,
    steps: int,
    batch: Any,
    width: int,
    needs_closure: bool,
) -> dict[str, Choice]:
    """Decide every `auto`, for epochs of `steps` such batches and about `width` siblings."""
    where = torch.device(device.value)
    is_short = steps < _SHORT_STEPS and steps * size_in_bytes(batch) < _SHORT_BYTES
    plain = None
    if study.deterministic:
        plain = "deterministic is set"
    elif where.type == "mps":
        plain = "untried on MPS"
    elif where.type == "cpu" and (width == 1 or is_short):
        plain = "a short or unforked CPU run equals a plain loop exactly without it"
    rules = {
        "channels_last": _channels_last(task.model, where),
        "fused": _fused(task),
        "tf32": Choice(where.type == "cuda", "it exists on CUDA only"),
        "stack": _stack(task.model, width),
    }
    choices = {"device": device, "precision": _precision(study, task, where, needs_closure)}
    for name, rule in rules.items():
        if (setting := getattr(study, name)) == "auto":
            choices[name] = Choice(False, plain) if plain else rule
        elif setting and name == "fused" and not rule.value:
            choices[name] = rule
        else:
            choices[name] = Choice(setting, "as set")
    if study.deterministic:
        choices["stack"] = Choice(False, "deterministic is set")
    elif torch.distributed.is_available() and torch.distributed.is_initialized():
        choices["stack"] = Choice(False, "ranks train each branch together")
    return choices | {"threads": _threads(study)}


def _precision(study: Study, task: Task, device: torch.device, needs_closure: bool) -> Choice:
    if study.precision == "fp16" and needs_closure:
        name = type(task.optimizer).__name__
        raise StudyError.at(
            ("precision",), f"fp16 needs a gradient scaler, which {name} cannot use"
        )
    if study.precision != "auto":
        return Choice(study.precision, "as set")
    if device.type != "cuda":
        return Choice("fp32", f"half precision is seldom faster on the {device.type.upper()}")
    if needs_closure or isinstance(task.loss, nn.BCELoss):
        return Choice("fp32", "this optimizer or loss is not safe under autocast")
    major, _ = torch.cuda.get_device_capability(device)
    if major >= 8:
        return Choice("bf16", "this GPU has bfloat16 tensor cores, which need no loss scaling")
    if major == 7:
        return Choice("fp16", "this GPU has float16 tensor cores; a gradient scaler keeps it safe")
    return Choice("fp32", "this GPU has no tensor cores")


def _channels_last(model: nn.Module, device: torch.device) -> Choice:
    if any(parameter.dim() == 5 for parameter in model.parameters()):
        return Choice(False, "the model has 3-d convolutions")
    convolutions = [module for module in model.modules() if isinstance(module, nn.Conv2d)]
    if device.type == "cpu" and any(map(_overruns_onednn, convolutions)):
        return Choice(False, "it is unsafe on the CPU for a narrow, strided 1x1 convolution")
    found = "2-d convolutions" if convolutions else "no 2-d convolutions"
    return Choice(bool(convolutions), f"the model has {found}")


def _overruns_onednn(layer: nn.Conv2d) -> bool:
    """In channels-last, its backward pass writes past a buffer: a crash, or wrong gradients."""
    is_narrow = layer.in_channels // layer.groups < 16
    return is_narrow and layer.kernel_size == (1, 1) and layer.stride != (1, 1)


def _stack(model: nn.Module, width: int) -> Choice:
    if width < 4:
        return Choice(False, "it is faster only with four branches or more")
    weighted = (m for m in model.modules() if next(m.parameters(recurse=False), None) is not None)
    is_dense = all(isinstance(m, nn.Linear | nn.LayerNorm | nn.BatchNorm1d) for m in weighted)
    if (
        not is_dense
        or sum(parameter.numel() for parameter in model.parameters()) > _STACK_PARAMETERS
    ):
        return Choice(False, "it is faster only for small dense networks")
    return Choice(True, "the model is a small dense network")


def _fused(task: Task) -> Choice:
    optimizer = task.optimizer
    if type(optimizer) not in _FUSABLE:
        return Choice(False, f"{type(optimizer).__name__} has no fused kernel")
    if any(getattr(module, "sparse", False) is True for module in task.model.modules()):
        return Choice(False, "the model has sparse gradients")
    groups = optimizer.param_groups
    if not all(p.is_floating_point() for group in groups for p in group["params"]):
        return Choice(False, "some parameters are not real floating point")
    return Choice(True, f"{type(optimizer).__name__} has a fused kernel")


def _threads(study: Study) -> Choice:
    if study.threads:
        return Choice(study.threads, "as set")
    processes = study.workers or len(study.devices) or 1
    cores = max(1, joblib.cpu_count() // processes)  # joblib heeds CPU affinity and cgroups
    return Choice(
        min(torch.get_num_threads(), cores), "torch's default, limited to the available cores"
    )


@contextmanager
def configured(runtime: RuntimeOptions, deterministic: bool) -> Iterator[None]:
    """Set torch's process-wide switches for a run, and put them back afterwards."""
    with ExitStack() as undo:

        def switch(owner: Any, name: str, value: Any) -> None:
            undo.callback(setattr, owner, name, getattr(owner, name))
            setattr(owner, name, value)

        undo.enter_context(torch.enable_grad())
        if runtime.threads and runtime.threads != torch.get_num_threads():
            undo.callback(torch.set_num_threads, torch.get_num_threads())
            torch.set_num_threads(runtime.threads)
        if (device := runtime.device).type != "cpu":
            undo.enter_context(torch.random.fork_rng([device.index or 0], device_type=device.type))
        if device.type == "cuda":
            undo.enter_context(torch.cuda.device(device))
            switch(torch.backends.cuda.matmul, "allow_tf32", runtime.tf32)
            switch(torch.backends.cudnn, "allow_tf32", runtime.tf32)
            if deterministic:
                switch(torch.backends.cudnn, "benchmark", False)
                undo.enter_context(deterministic_algorithms())
        yield


@contextmanager
def deterministic_algorithms() -> Iterator[None]:
    with ExitStack() as undo:
        if "CUBLAS_WORKSPACE_CONFIG" not in os.environ:
            os.environ["CUBLAS_WORKSPACE_CONFIG"] = ":4096:8"
            undo.callback(os.environ.pop, "CUBLAS_WORKSPACE_CONFIG", None)
        if not torch.are_deterministic_algorithms_enabled():
            undo.callback(torch.use_deterministic_algorithms, False)
            torch.use_deterministic_algorithms(True, warn_only=True)
        yield
