"""`Trainer.evaluate`, with its scores under the history's names and each batch's loss."""

from collections import Counter
from numbers import Real
from typing import Any
from unittest.mock import patch

from torch import Tensor
from transformers.trainer_pt_utils import find_batch_size

from lrsearch.adapters.refusals import refuse
from lrsearch.core.errors import InputError
from lrsearch.execution.frameworks import Evaluation

_NOT_SCORES = ("runtime", "per_second", "preparation_time", "num_tokens", "_delta")


def evaluate(trainer: Any, evaluation: Evaluation, most_batches: int | None) -> None:
    if evaluation.split == "test":
        raise InputError(
            "A Trainer has no test data. Score result.model with a Trainer's own evaluate."
        )
    real_step, real_loop, seen = trainer.prediction_step, trainer.evaluation_loop, Counter[str]()
    is_whole = trainer.compute_metrics is not None

    def evaluation_loop(*arguments: Any, **keywords: Any) -> Any:
        seen.clear()  # each evaluation set has its own count
        return real_loop(*arguments, **keywords)

    def prediction_step(
        model: Any, inputs: Any, loss_only: bool, *more: Any, **keywords: Any
    ) -> Any:
        index, seen["batches"] = seen["batches"], seen["batches"] + 1
        if index >= (most_batches or index + 1) or not (is_whole or evaluation.wanted(index)):
            return None, None, None
        evaluation.before_batch(inputs)
        output: dict[str, Any] = {"weight": find_batch_size(inputs) or 1}
        needs_outputs = evaluation.needs_outputs and not is_whole
        loss, logits, labels = real_step(
            model, inputs, loss_only and not needs_outputs, *more, **keywords
        )
        if loss is not None:  # that of a batch without labels is NaN, and is left out
            output = {"loss": loss.mean(), "weight": output["weight"] * ~loss.mean().isnan()}
        # lrsearch's named metrics would not know which labels a model shifts.
        if needs_outputs and isinstance(labels, Tensor) and labels.dim() == 1:
            output |= {"predictions": logits, "targets": labels}
        evaluation.add(output)
        return (loss, None, None) if loss_only else (loss, logits, labels)

    replaced = dict[str, Any](prediction_step=prediction_step, evaluation_loop=evaluation_loop)
    if evaluation.split == "train":
        replaced |= {"eval_dataset": trainer.train_dataset, "_eval_dataloaders": {}}
    with patch.dict(vars(trainer), replaced):
        metrics = trainer.evaluate()
    evaluation.scores = {
        name.removeprefix("eval_"): float(value)
        for name, value in metrics.items()
        if name.startswith("eval_") and isinstance(value, Real) and not name.endswith(_NOT_SCORES)
    }
    # This is the Trainer's own default for `greater_is_better`.
    evaluation.directions = {n: "min" if n.endswith("loss") else "max" for n in evaluation.scores}
    if not (evaluation.scores or any("loss" in output for output in evaluation.outputs)):
        raise InputError(
            "The Trainer finds no labels in its evaluation data, so nothing can be scored. It "
            f"looks for {trainer.label_names}; TrainingArguments(label_names=[...]) names others."
        )


def evaluation_loaders(trainer: Any) -> list[Any]:
    """A loader for each evaluation set."""
    names = list(trainer.eval_dataset) if isinstance(trainer.eval_dataset, dict) else [None]
    try:
        return [trainer.get_eval_dataloader(name) for name in names]
    except ValueError:
        if trainer.eval_dataset is None:
            reason = (
                "there is none, and a search compares its branches on data that they did not "
                "train on. Hold some out, as with dataset.train_test_split(0.1)."
            )
            refuse("Trainer", {"eval_dataset": reason})
        raise
