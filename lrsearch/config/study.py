"""The whole study. Its keys are flat; the classes here only group them for the reader."""

import re
from collections.abc import Iterable, Mapping
from typing import Annotated, Any, Literal, Self

from pydantic import (
    AfterValidator,
    BeforeValidator,
    Field,
    ValidationInfo,
    WithJsonSchema,
    model_validator,
)

from lrsearch.config.builtin import BuiltinSettings
from lrsearch.config.command import CommandSettings
from lrsearch.config.search import SearchSettings
from lrsearch.config.settings import (
    Count,
    Fraction,
    Positive,
    Seconds,
    Settings,
    Spec,
    Whole,
    as_list,
    invalid,
    spec_or_object,
)
from lrsearch.config.tracking import TrackingSettings
from lrsearch.core.errors import Fault, did_you_mean

METRICS = (
    *("accuracy", "f1", "precision", "recall", "auroc", "iou", "mae", "mse", "rmse", "r2"),
    *(f"top{k}_accuracy" for k in (2, 3, 5, 10)),
)
TASK_KEYS = (
    *("epochs", "seed", "steps_per_epoch", "valid_steps", "validate_every", "accumulate"),
    *("clip_norm", "clip_value", "precision", "deterministic", "tf32", "monitor", "direction"),
)
"""The keys that a task may bring values for, as one that was taken from a framework does.

It may also bring the search's `patience`."""
AWAITS_TASK = "awaits_task"
"""The context of a validation before the task is made, which may yet bring `epochs`."""


def _named_metrics(value: Any) -> Any:
    """A mapping of metrics by name, from Python, becomes (name, metric) pairs."""
    if isinstance(value, dict) and "name" not in value:
        return list(value.items())
    return [tuple(item) if isinstance(item, list) else item for item in as_list(value)]


def _switch(value: Any) -> Any:
    if (word := str(value).lower()) not in ("auto", "true", "yes", "on", "false", "no", "off"):
        raise ValueError(f"should be true, false or auto, not {value!r}")
    return word if word == "auto" else word in ("true", "yes", "on")


def _device(value: Any) -> str:
    if not re.fullmatch(r"auto|cpu|mps|cuda(:\d+)?", name := str(value)):
        hint = did_you_mean(name, ["auto", "cpu", "cuda", "mps"])
        raise ValueError(f"{name!r} is not known{hint}")
    return name


def _direction(value: Any) -> Any:
    """Optuna's words are understood too."""
    return value[:3] if value in ("minimize", "maximize") else value


Metrics = Annotated[
    tuple[Annotated[Any, spec_or_object(METRICS)], ...],
    BeforeValidator(_named_metrics),
    WithJsonSchema({"type": ["array", "string", "object"]}),
]
Switch = Annotated[Any, AfterValidator(_switch), WithJsonSchema({"enum": [True, False, "auto"]})]
Device = Annotated[str, BeforeValidator(_device)]


class TrainingSettings(Settings):
    """What happens around each step."""

    step: Annotated[Any, spec_or_object()] = None
    """A function `step(model, batch)` that gives the loss, as file.py:name."""
    eval_step: Annotated[Any, spec_or_object()] = None
    """The same for validation and test data, where the training step mixes its batch, say."""
    metrics: Metrics | None = None
    train_metrics: Metrics | None = None
    """The metrics of training, where they differ from those of validation."""
    monitor: str = "valid_loss"
    """The history column that picks winners and the best weights."""
    direction: Annotated[Literal["min", "max"], BeforeValidator(_direction)] | None = None
    """Whether lower or higher is better, for a monitor that lrsearch does not know."""
    steps_per_epoch: Count | None = None
    """Batches per epoch, where that is not one pass over the training loader."""
    valid_steps: Count | None = None
    """Validate on this many batches at most."""
    validate_every: Count = 1
    """Validate every so many epochs, and wherever branches are compared."""
    accumulate: Count = 1
    """Batches per step of the optimizer."""
    clip_norm: Positive | None = None
    clip_value: Positive | None = None
    ema: Fraction | None = None
    """The decay of a moving average of the weights, which is validated beside them."""
    precise_bn: Count | None = None
    """Validate with BatchNorm statistics computed afresh on this many training batches."""
    callbacks: Annotated[
        tuple[Annotated[Any, spec_or_object()], ...], BeforeValidator(as_list)
    ] = ()
    keep_epochs: Annotated[tuple[Count, ...], BeforeValidator(as_list)] = ()
    """Keep the winning branch's weights at the end of these epochs."""
    keep_best_of: Annotated[tuple[str, ...], BeforeValidator(as_list)] = ()
    """Also keep the best weights by each of these columns."""
    average_best: Annotated[Count, Field(ge=2, le=100)] | None = None
    """At the end, average this many of the best weights and evaluate the result."""


class ExecutionSettings(Settings):
    """Where and how fast branches run."""

    device: Device = "auto"
    precision: Literal["auto", "fp32", "bf16", "fp16"] = "auto"
    deterministic: bool = False
    """Turn off whatever would keep two runs from agreeing bit for bit."""
    channels_last: Switch = "auto"
    fused: Switch = "auto"
    tf32: Switch = "auto"
    stack: Switch = "auto"
    """Run siblings as one vectorised model."""
    compile: bool = False
    max_live: Count | None = None
    """How many branches share a device at once; the others wait their turn."""
    threads: Count | None = None
    """Torch's threads in each process that trains."""
    workers: Count | None = None
    devices: Annotated[tuple[Device, ...], BeforeValidator(as_list)] = ()
    """One worker process for each of these."""
    cluster: Any = None
    """The address of a Dask scheduler, or a Dask `Client`."""
    worker_timeout: Seconds = 600.0
    """How long a worker may stay silent before its branches are retried elsewhere."""
    worker_retries: Whole = 2
    sync_batchnorm: bool = False
    find_unused_parameters: bool = False
    max_time: Seconds | None = None
    """Checkpoint and stop after this long; the same command goes on from there."""
    checkpoint_every: Seconds = 2.0
    """The least time between checkpoints inside a round."""


class Study(
    BuiltinSettings, CommandSettings, TrainingSettings, ExecutionSettings, TrackingSettings
):
    """Everything that a study file can say."""

    name: Annotated[str, Field(coerce_numbers_to_str=True)] = "study"
    seed: Whole = 0
    epochs: Annotated[Count, Field(le=1_000_000)] | None = None
    """How long the model trains. Left out, it follows from `search.budget`."""
    task: Annotated[Any, spec_or_object()] = None
    """A function that returns a `lrsearch.Task`, as file.py:name or {name, ...arguments}."""
    search: SearchSettings = Field(default_factory=lambda: SearchSettings.model_validate({}))

    @classmethod
    def suggestions(cls) -> Iterable[str]:
        return [*cls.model_fields, *(f"search.{key}" for key in SearchSettings.model_fields)]

    @property
    def has_length(self) -> bool:
        """Whether it says how long to train: by `epochs`, or by a budget in their place."""
        return bool(self.epochs) or isinstance(self.search.budget, str)

    @model_validator(mode="after")
    def _parts_fit_together(self, info: ValidationInfo) -> Self:
        faults = self.command_faults(self.search, TrackingSettings.model_fields)
        if self.command:  # its length comes from the script
            if faults:
                raise invalid(*faults)
            return self
        faults += self.builtin_faults(has_task=self.task is not None)
        if self.search.score == "ema" and not self.ema:
            faults.append(Fault(("search", "score"), "needs a moving average: set ema"))
        if self.cluster is not None and (self.workers or self.devices):
            faults.append(Fault(("cluster",), "goes with neither workers nor devices"))
        faults += [
            Fault(("keep_epochs",), f"epoch {epoch} is past the run's end")
            for epoch in self.keep_epochs
            if self.epochs and epoch > self.epochs
        ]
        if not (isinstance(self.task, Spec) or callable(self.task)):
            faults += [
                Fault(("search", "space", name), "is an argument of a task factory: set task")
                for name in self.search.dimensions
                if name.startswith("task.")
            ]
        if faults:
            raise invalid(*faults)
        if not self.has_length and self.task is not None and info.context == AWAITS_TASK:
            return self
        return self.model_copy(update={"search": self.search.for_a_run_of(self.epochs)})


def with_keywords(study: Mapping[str, Any], keywords: Mapping[str, Any]) -> dict[str, Any]:
    """Override a study's keys by Python keywords. A key of `search:` is a keyword of its own."""
    search = {k: v for k, v in keywords.items() if k in SearchSettings.model_fields}
    merged = {**study, **{k: v for k, v in keywords.items() if k not in search}}
    if search:
        section = merged.get("search") or {}
        merged["search"] = ({"strategy": section} if isinstance(section, str) else section) | search
    return merged
