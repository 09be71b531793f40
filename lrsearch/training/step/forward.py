"""From a batch to a loss: the user's step function, or the usual `loss(model(x), y)`."""

from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from typing import Any

from torch import Tensor, nn

from lrsearch.core.errors import InputError
from lrsearch.task import Task
from lrsearch.training.job import Job
from lrsearch.training.nested import sample_count
from lrsearch.training.step.denominators import (
    STOCK_LOSSES,
    Reduction,
    ReductionWatcher,
    TermWatcher,
    reduction_by,
)
from lrsearch.training.step.inputs import ModelCaller

ROWS = "(rows)"
"""The key of the number of samples in a step's output."""
TERMS, WEIGHTS = "(terms)", "(weights)"
"""In validation: the terms that the loss is the sum of, and the components' own denominators."""
_NOT_COMPONENTS = frozenset({"predictions", "targets", "weight", ROWS})

Output = dict[str, Any]


class Forward:
    """Gives a mapping with "loss" and "weight", and perhaps "predictions", "targets" and more.

    "weight" is what the loss is a mean over.

    Attributes:
        sums: Whether the last loss was a sum. Its weight is then the number of rows.
        loss_call: The first loss function of torch that the last batch went through.
    """

    def __init__(self, task: Task, job: Job) -> None:
        self._model, self._step, self._loss = task.model, task.step, task.loss
        self._eval_step = task.eval_step or task.step
        reduction = self._option("reduction") if isinstance(task.loss, nn.Module) else None
        self._stock_loss = STOCK_LOSSES.get(type(task.loss)) if reduction != "none" else None
        self._takes_main_only: set[type] = set()
        self._model_reduces: bool | None = None
        # These would leave their fast path, and its treatment of padding, if they were watched.
        self._encoders = [m for m in task.model.modules() if isinstance(m, nn.TransformerEncoder)]
        self.predict = ModelCaller(task, job)
        self.sums = self._is_sum = reduction == "sum"
        self.loss_call: Reduction | None = None

    def train(self, model: Callable[..., Any], batch: Any) -> Output:
        if self._step:
            output = self._training_step(self._step, model, batch)
        else:
            output = self._usual_step(model, batch, ReductionWatcher)
        if "loss" not in output:
            raise InputError(f"The step gave no 'loss' in training, only {list(output)}.")
        return output

    def evaluate(self, model: Callable[..., Any], batch: Any) -> Output:
        if not self._eval_step:
            return self._usual_step(model, batch, TermWatcher)
        rows, watcher = sample_count(batch), TermWatcher()
        with self._outside_of_encoders(watcher):
            output = _as_output(self._eval_step(model, batch), "step")
        return self._watched(output, rows, watcher)

    def _training_step(self, step: Callable[..., Any], model: Any, batch: Any) -> Output:
        """Watching slows each torch call, so it skips a model that computes no loss itself."""
        rows, watcher = sample_count(batch), ReductionWatcher()  # the step may take the batch apart
        if self._model_reduces or model is not self._model:
            watching = self._outside_of_encoders(watcher)
        elif self._model_reduces is None:
            watching = watcher.noting_reductions_in(self._model)
        else:
            watching = watcher.outside_of([self._model])
        with watching:
            output = _as_output(step(model, batch), "step")
        if self._model_reduces is None and model is self._model:
            self._model_reduces = watcher.model_reduces
        return self._watched(output, rows, watcher)

    def _outside_of_encoders(self, watcher: ReductionWatcher) -> AbstractContextManager[None]:
        return watcher.outside_of([encoder for encoder in self._encoders if not encoder.training])

    def _usual_step(self, model: Any, batch: Any, watcher_type: type[ReductionWatcher]) -> Output:
        rows = sample_count(batch)
        predictions, targets = self.predict(model, batch)
        if isinstance(targets, Tensor) and targets.dim() == 1:
            rows = targets.shape[0]
        output = {"predictions": predictions, "targets": targets}
        if self._stock_loss and isinstance(predictions, Tensor):
            output["loss"] = self._apply_loss(predictions, targets)
            self.loss_call = reduction_by(self._stock_loss, predictions, targets, self._option)
            return self._weighted(output, rows, self.loss_call)
        with watcher_type() as watcher:
            output |= _as_output(self._apply_loss(predictions, targets), "loss")
        return self._watched(output, rows, watcher)

    def _option(self, name: str) -> Any:
        return getattr(self._loss, name, None)

    def _apply_loss(self, predictions: Any, targets: Any) -> Any:
        """A loss that cannot take several outputs, such as Inception's, gets the main one."""
        assert self._loss is not None
        if type(predictions) not in self._takes_main_only:
            try:
                return self._loss(predictions, targets)
            except (TypeError, AttributeError):
                if main_output(predictions) is predictions:
                    raise
                self._takes_main_only.add(type(predictions))
        return self._loss(main_output(predictions), targets)

    def _watched(self, output: Output, rows: int, watcher: ReductionWatcher) -> Output:
        """The output with what the watcher found, unless it has a "weight" of its own."""
        self.loss_call = watcher.first_loss
        if "weight" in output or "loss" not in output:
            return self._weighted(output, rows, None)
        self._weighted(output, rows, watcher.reduction_of(output["loss"]))
        if isinstance(watcher, TermWatcher) and not self.sums:
            found = {name: watcher.reduction_of(v) for name, v in components(output).items()}
            output[WEIGHTS] = {n: r.size for n, r in found.items() if r and r.size is not None}
            output[TERMS] = watcher.terms_of(output["loss"])
        return output

    def _weighted(self, output: Output, rows: int, found: Reduction | None) -> Output:
        size = found.size if found else None
        self.sums = size is None and bool(self._is_sum or (found and found.function))
        output.setdefault("weight", rows if size is None else size)
        output[ROWS] = rows
        return output


def main_output(predictions: Any) -> Any:
    """The scores among a model's several outputs."""
    if isinstance(predictions, Mapping):
        return next((predictions[k] for k in ("logits", "out") if k in predictions), predictions)
    return predictions[0] if isinstance(predictions, tuple) and predictions else predictions


def _as_output(result: Any, source: str) -> Output:
    if isinstance(result, Tensor):
        return {"loss": result.mean() if result.dim() else result}
    if not isinstance(result, Mapping):
        raise InputError(
            f"The {source} function should return a tensor or a mapping with 'loss', "
            f"not {type(result).__name__}."
        )
    output = dict(result)
    if "loss" not in output and (parts := list(components(output).values())):
        output["loss"] = sum(parts)  # torchvision's detectors return only the parts
    elif isinstance(loss := output.get("loss"), Tensor) and loss.numel() != 1:
        output["loss"] = loss.mean()
    return output


def components(output: Mapping[str, Any]) -> dict[str, Any]:
    """The single numbers in a step's output, which are averaged and logged."""
    return {
        name: value
        for name, value in output.items()
        if name not in _NOT_COMPONENTS
        and (value.numel() == 1 if isinstance(value, Tensor) else isinstance(value, int | float))
    }
