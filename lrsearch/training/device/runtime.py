"""Device, precision and fast paths. `auto` follows fixed rules, never timings, and says why."""

import itertools
import logging
import os
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext, suppress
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
from lrsearch.training.randomness import preserved_device_randomness

log = logging.getLogger(__name__)

HALF_TYPES = {"bf16": torch.bfloat16, "fp16": torch.float16}
FUSABLE = (torch.optim.SGD, torch.optim.Adam, torch.optim.AdamW)
_STACK_PARAMETERS = 100_000
_SHORT_STEPS, _SHORT_BYTES = 50, 4 * 2**20
"""CPU epochs below both limits gain nothing from fast paths, so these stay off."""


@dataclass(frozen=True)
class RuntimeOptions:
    """Where and how a job computes. With `tf32` None, torch's switches stay as they are."""

    device: torch.device
    precision: str = "fp32"
    channels_last: bool = False
    fused: bool = False
    tf32: bool | None = None
    stack: bool = False
    threads: int | None = None

    def __post_init__(self) -> None:
        if self.device.type == "mps":  # its tensors say mps:0, which is not equal to mps
            object.__setattr__(self, "device", torch.device("mps", 0))

    @classmethod
    def of(cls, choices: Mapping[str, Choice]) -> Self:
        values = {name: choice.value for name, choice in choices.items()}
        return cls(torch.device(values.pop("device")), **values)

    def autocast(self) -> AbstractContextManager[Any]:
        if self.precision == "fp32":
            return nullcontext()
        return torch.autocast(self.device.type, HALF_TYPES[self.precision])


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
    if device.type == "cuda":
        current = torch.cuda.current_device()  # this starts CUDA, whose generators exist only then
        device = torch.device("cuda", current if device.index is None else device.index)
    return Choice(str(device), "as set")


def device_for(model: nn.Module, found: Choice, wanted: str) -> Choice:
    """The device that was `found` for `wanted`, unless the model calls for another."""
    tensors = list(itertools.chain(model.parameters(), model.buffers()))
    if found.value.startswith("mps") and any(t.dtype == torch.float64 for t in tensors):
        if wanted != "auto":
            raise StudyError.at(("device",), "MPS has no float64: use cpu, or call model.float()")
        return Choice("cpu", "the model is in float64, which MPS lacks")
    gpus = {tensor.device for tensor in tensors if tensor.is_cuda}
    if wanted in ("auto", "cuda") and len(gpus) == 1 and not is_distributed():
        return Choice(str(gpus.pop()), "the model is there")
    return found


def is_distributed() -> bool:
    return torch.distributed.is_available() and torch.distributed.is_initialized()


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
    precision = _precision(study, task, where, needs_closure)
    rules = {
        "channels_last": _channels_last(task.model, where),
        "fused": _fused(task, where),
        "tf32": tf32_for(where, study.precision == "auto" and precision.value != "fp32"),
        "stack": _stack(task.model, width),
    }
    choices = {"device": device, "precision": precision}
    for name, rule in rules.items():
        if (setting := getattr(study, name)) == "auto":
            choices[name] = Choice(False, plain) if plain else rule
        elif setting and name == "fused" and not rule.value:
            choices[name] = rule
        elif setting and name == "channels_last" and overruns_onednn(task.model, where):
            log.warning("channels_last is off, because %s.", rule.reason)
            choices[name] = rule
        else:
            choices[name] = Choice(setting, "as set")
    if study.deterministic:
        choices["stack"] = Choice(False, "deterministic is set")
    elif is_distributed():
        choices["stack"] = Choice(False, "ranks train each branch together")
    return choices | {"threads": threads_for(study)}


def _precision(study: Study, task: Task, device: torch.device, needs_closure: bool) -> Choice:
    if study.precision == "fp16" and needs_closure:
        message = f"fp16 needs a gradient scaler, which {type(task.optimizer).__name__} cannot use"
        raise StudyError.at(("precision",), message)
    if study.precision != "auto":
        return Choice(study.precision, "as set")
    if device.type != "cuda":
        return Choice("fp32", f"half precision is seldom faster on the {device.type.upper()}")
    if study.deterministic:
        return Choice("fp32", "deterministic is set")
    if needs_closure:
        return Choice("fp32", "this optimizer is not safe under autocast")
    major, _ = torch.cuda.get_device_capability(device)
    if major >= 8:
        return Choice("bf16", "this GPU has bfloat16 tensor cores")
    if major == 7:
        return Choice("fp16", "this GPU has float16 tensor cores; a gradient scaler keeps it safe")
    return Choice("fp32", "this GPU has no tensor cores")


def tf32_for(device: torch.device, tolerates_rounding: bool) -> Choice:
    """TF32 has the digits of fp16, so it is turned on only where `auto` takes half precision."""
    if device.type != "cuda":
        return Choice(False, "it exists on CUDA only")
    backends: Any = torch.backends
    products, convolutions = backends.cuda.matmul, backends.cudnn.conv
    if products.fp32_precision == "ieee" or convolutions.fp32_precision != "tf32":
        return Choice(False, "the program has turned it off")
    if tolerates_rounding:
        return Choice(True, "the task tolerates half precision")
    return Choice(None, "torch's switches stay as the program has them")


def _channels_last(model: nn.Module, device: torch.device) -> Choice:
    if overruns_onednn(model, device):
        return Choice(False, "it is unsafe on the CPU for a narrow, strided 1x1 convolution")
    if any(parameter.dim() == 5 for parameter in model.parameters()):
        return Choice(False, "the model has 3-d convolutions")
    convolutions = [module for module in model.modules() if isinstance(module, nn.Conv2d)]
    found = "2-d convolutions" if convolutions else "no 2-d convolutions"
    return Choice(bool(convolutions), f"the model has {found}")


def overruns_onednn(model: nn.Module, device: torch.device) -> bool:
    """Whether channels-last makes a layer write past a buffer: a crash, or wrong gradients."""
    return device.type == "cpu" and any(
        isinstance(layer, nn.Conv2d)
        and layer.in_channels // layer.groups < 16
        and layer.kernel_size == (1, 1)
        and layer.stride != (1, 1)
        for layer in model.modules()
    )


def _stack(model: nn.Module, width: int) -> Choice:
    if width < 4:
        return Choice(False, "it is faster only with four branches or more")
    weighted = (m for m in model.modules() if next(m.parameters(recurse=False), None) is not None)
    is_dense = all(isinstance(m, nn.Linear | nn.LayerNorm | nn.BatchNorm1d) for m in weighted)
    if not is_dense or sum(p.numel() for p in model.parameters()) > _STACK_PARAMETERS:
        return Choice(False, "it is faster only for small dense networks")
    return Choice(True, "the model is a small dense network")


def _fused(task: Task, device: torch.device) -> Choice:
    optimizer = task.optimizer
    # Unfused, AdamW takes one more copy of the weights on CUDA, even as another's challenger.
    has_variants = device.type == "cuda" and getattr(task, "chooses_optimizer", False)
    if type(optimizer) not in FUSABLE and not has_variants:
        return Choice(False, f"{type(optimizer).__name__} has no fused kernel")
    if any(getattr(module, "sparse", False) is True for module in task.model.modules()):
        return Choice(False, "the model has sparse gradients")
    groups = optimizer.param_groups
    if not all(p.is_floating_point() for group in groups for p in group["params"]):
        return Choice(False, "some parameters are not real floating point")
    if any(group.get("momentum") and group.get("dampening") for group in groups):
        return Choice(False, "fused SGD cannot start a dampened momentum late")
    name = "AdamW" if has_variants else type(optimizer).__name__
    return Choice(True, f"{name} has a fused kernel")


def threads_for(study: Study) -> Choice:
    if study.threads:
        return Choice(study.threads, "as set")
    processes = study.workers or len(study.devices) or 1
    cores = max(1, joblib.cpu_count() // processes)  # joblib heeds CPU affinity and cgroups
    reason = "torch's default, limited to the available cores"
    return Choice(min(torch.get_num_threads(), cores), reason)


@contextmanager
def configured(runtime: RuntimeOptions, deterministic: bool) -> Iterator[None]:
    """Set torch's process-wide switches for a run, and put them back afterwards."""
    with ExitStack() as undo:
        undo.enter_context(torch.enable_grad())
        if runtime.threads and runtime.threads != torch.get_num_threads():
            undo.callback(torch.set_num_threads, torch.get_num_threads())
            torch.set_num_threads(runtime.threads)
        undo.enter_context(preserved_device_randomness(device := runtime.device))
        if device.type == "cuda":
            undo.enter_context(torch.cuda.device(device))
            if runtime.tf32 is not None:
                undo.enter_context(_allowing_tf32(runtime.tf32))
            if deterministic:
                cudnn = torch.backends.cudnn
                undo.callback(setattr, cudnn, "benchmark", cudnn.benchmark)
                cudnn.benchmark = False
                undo.enter_context(deterministic_algorithms())
        yield


@contextmanager
def _allowing_tf32(is_allowed: bool) -> Iterator[None]:
    """torch has old and new switches for this, and reading an old one raises if they disagree.

    So the old ones are kept in step, for code that reads them, unless they disagree already.
    """
    backends: Any = torch.backends
    on_cuda = (backends.cuda.matmul, backends.cudnn.conv, backends.cudnn.rnn)
    before = [(each, each.fp32_precision) for each in (*on_cuda, backends.mkldnn.matmul)]
    with ExitStack() as undo:
        for operation, precision in before:
            undo.callback(_restore_precision, operation, precision)
        with suppress(RuntimeError):
            undo.callback(torch.set_float32_matmul_precision, torch.get_float32_matmul_precision())
            backends.cuda.matmul.allow_tf32 = is_allowed
        with suppress(RuntimeError):
            undo.callback(setattr, backends.cudnn, "allow_tf32", backends.cudnn.allow_tf32)
            backends.cudnn.allow_tf32 = is_allowed
        for operation in on_cuda:
            operation.fp32_precision = "tf32" if is_allowed else "ieee"
        yield


def _restore_precision(operation: Any, precision: str) -> None:
    operation.fp32_precision = "none"  # it may have been following the setting for all operations
    if operation.fp32_precision != precision:
        operation.fp32_precision = precision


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
