"""From a batch to a loss: the user's step function, or the usual `loss(model(x), y)`."""

import inspect
from collections.abc import Callable, Mapping
from typing import Any

from torch import Tensor, nn

from lrsearch.core.errors import InputError
from lrsearch.task import Task
from lrsearch.training.nested import sample_count

_INPUTS = ("x", "input", "inputs", "image", "images", "features", "data")
_TARGETS = ("y", "target", "targets", "label", "labels")
NOT_COMPONENTS = frozenset({"predictions", "targets", "weight"})


class Forward:
    """Gives a mapping with "loss" and "weight", and perhaps "predictions", "targets" and more."""

    def __init__(self, task: Task) -> None:
        self._step, self._loss = task.step, task.loss
        self._parameters = inspect.signature(task.model.forward).parameters
        self._takes_main_only: set[type] = set()

    def __call__(self, model: Callable[..., Any], batch: Any) -> dict[str, Any]:
        if self._step:
            count = sample_count(batch)  # before the step has a chance to take the batch apart
            output = _as_output(self._step(model, batch), "step")
        else:
            inputs, targets = split(batch)
            count = sample_count(batch)
            predictions = self.predict(model, inputs)
            output = _as_output(self._apply_loss(predictions, targets), "loss")
            output.setdefault("predictions", predictions)
            output.setdefault("targets", targets)
        output.setdefault("weight", count)
        return output

    def predict(self, model: Callable[..., Any], inputs: Any) -> Any:
        """Call the model. If `forward` takes several arguments, a tuple or dict is unpacked."""
        if isinstance(inputs, Tensor):
            return model(inputs)
        parameters = self._parameters.values()
        required = [p.name for p in parameters if p.default is p.empty and "*" not in str(p)]
        if isinstance(inputs, Mapping) and inputs.keys() & self._parameters.keys():
            if inputs.keys() >= set(required):
                return model(**{k: v for k, v in inputs.items() if k in self._parameters})
        elif isinstance(inputs, list | tuple) and 1 < len(required) <= len(inputs):
            return model(*inputs)
        return model(inputs)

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

    @property
    def sums(self) -> bool:
        """Whether the loss is a batch's sum rather than its mean."""
        return isinstance(self._loss, nn.Module) and getattr(self._loss, "reduction", "") == "sum"


def split(batch: Any) -> tuple[Any, Any]:
    """A batch's inputs and targets."""
    if isinstance(batch, list | tuple) and len(batch) >= 2:
        return batch[0], batch[1]
    if isinstance(batch, Mapping) and (target := next((k for k in _TARGETS if k in batch), None)):
        rest = {key: value for key, value in batch.items() if key not in (target, "extras")}
        source = next((key for key in (rest if len(rest) == 1 else _INPUTS) if key in rest), None)
        return rest[source] if source else rest, batch[target]
    found = f"the keys {list(batch)}" if isinstance(batch, Mapping) else type(batch).__name__
    raise InputError(
        f"A batch should be (x, y), (x, y, extras) or a dict with one of {', '.join(_TARGETS)}; "
        f"this one is {found}. For anything else, give a function: step=fn(model, batch)."
    )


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
    return output


def components(output: Mapping[str, Any]) -> dict[str, Any]:
    """The single numbers in a step's output, which are averaged and logged."""
    return {
        name: value
        for name, value in output.items()
        if name not in NOT_COMPONENTS
        and (value.numel() == 1 if isinstance(value, Tensor) else isinstance(value, int | float))
    }
