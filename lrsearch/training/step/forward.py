"""From a batch to a loss: the user's step function, or the usual `loss(model(x), y)`."""

from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from typing import Any, TypeGuard

from torch import Tensor, nn

from lrsearch.core.errors import InputError
from lrsearch.task import Task
from lrsearch.training.job import Findings
from lrsearch.training.nested import sample_count
from lrsearch.training.step.denominators import Reduction, ReductionWatcher, TermWatcher
from lrsearch.training.step.inputs import ModelCaller

ROWS = "(rows)"
"""The key of the number of samples in a step's output."""
TERMS, WEIGHTS = "(terms)", "(weights)"
"""In validation: the terms that the loss is the sum of, and the components' own denominators."""
NOT_COMPONENTS = frozenset({"predictions", "targets", "weight", ROWS})


class Forward:
    """Gives a mapping with "loss" and "weight", and perhaps "predictions", "targets" and more.

    "weight" is what the loss is a mean over. A loss that is a sum is reported per row.
    """

    def __init__(self, task: Task, findings: Findings) -> None:
        self._step, self._loss = task.step, task.loss
        self._eval_step = task.eval_step or task.step
        self.predict = ModelCaller(task, findings)
        self._takes_main_only: set[type] = set()
        # These would leave their fast path, and its treatment of padding, if they were watched.
        self._encoders = [m for m in task.model.modules() if isinstance(m, nn.TransformerEncoder)]
        self._is_sum = isinstance(task.loss, nn.Module) and (
            getattr(task.loss, "reduction", "") == "sum"
        )
        self.sums, self._is_inferred = self._is_sum, False
        self.loss_call: Reduction | None = None
        self._model = task.model
        self._model_reduces: bool | None = None

    def train(self, model: Callable[..., Any], batch: Any) -> dict[str, Any]:
        """Watching slows each torch call, so it skips a model that computes no loss itself."""
        watcher = ReductionWatcher()
        if not self._step or self._model_reduces or model is not self._model:
            output = self._run(self._step, model, batch, watcher)
        elif self._model_reduces is None:
            watching = watcher.noting_reductions_in(self._model)
            output = self._run(self._step, model, batch, watcher, watching)
            self._model_reduces = watcher.model_reduces
        else:
            output = self._run(self._step, model, batch, watcher, watcher.outside_of([self._model]))
        if "loss" not in output:
            raise InputError(f"The step gave no 'loss' in training, only {list(output)}.")
        return output

    def evaluate(self, model: Callable[..., Any], batch: Any) -> dict[str, Any]:
        output = self._run(self._eval_step, model, batch, watcher := TermWatcher())
        if self._is_inferred and "loss" in output and not self.sums:
            found = {
                n: watcher.reduction_of(v) for n, v in components(output).items() if n != "loss"
            }
            output[WEIGHTS] = {n: r.count for n, r in found.items() if r and r.count is not None}
            output[TERMS] = watcher.terms_of(output["loss"])
        return output

    def _run(
        self,
        step: Any,
        model: Any,
        batch: Any,
        watcher: ReductionWatcher,
        watching: AbstractContextManager[None] | None = None,
    ) -> dict[str, Any]:
        rows = sample_count(batch)  # before the step has a chance to take the batch apart
        if step:
            unwatched = [encoder for encoder in self._encoders if not encoder.training]
            with watching or watcher.outside_of(unwatched):
                output = _as_output(step(model, batch), "step")
        else:
            predictions, targets = self.predict(model, batch)
            if isinstance(targets, Tensor) and targets.dim() == 1:
                rows = targets.shape[0]
            if _is_usual(self._loss) and isinstance(predictions, Tensor):
                output = {"loss": watcher.cross_entropy(self._loss, predictions, targets)}
            else:
                with watcher:
                    output = _as_output(self._apply_loss(predictions, targets), "loss")
            output.setdefault("predictions", predictions)
            output.setdefault("targets", targets)
        self.loss_call = watcher.first_loss
        self._is_inferred = "weight" not in output
        found = watcher.reduction_of(output.get("loss")) if self._is_inferred else None
        is_mean = found is not None and found.count is not None
        self.sums = not is_mean and bool((found and found.function) or self._is_sum)
        output.setdefault("weight", found.count if found and is_mean else rows)
        output[ROWS] = rows
        return output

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


def _is_usual(loss: Any) -> TypeGuard[nn.CrossEntropyLoss]:
    return type(loss) is nn.CrossEntropyLoss and loss.reduction == "mean"


def main_output(predictions: Any) -> Any:
    if isinstance(predictions, Mapping):
        return next((predictions[k] for k in ("logits", "out") if k in predictions), predictions)
    return predictions[0] if isinstance(predictions, tuple) and predictions else predictions


def _as_output(result: Any, source: str) -> dict[str, Any]:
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
        if name not in NOT_COMPONENTS
        and (value.numel() == 1 if isinstance(value, Tensor) else isinstance(value, int | float))
    }
