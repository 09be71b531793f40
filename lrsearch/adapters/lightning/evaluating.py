"""One of Lightning's evaluation loops, in the middle of a paused fit."""

import math
from collections.abc import Mapping
from contextlib import ExitStack
from typing import Any
from unittest.mock import patch

from torch import Tensor

from lrsearch.adapters.lightning.logs import as_scores, epoch_values, listen, name_of, score_name
from lrsearch.adapters.lightning.objects import METHODS, LightningObjects
from lrsearch.core.errors import InputError
from lrsearch.execution.frameworks import Evaluation
from lrsearch.training.nested import sample_count


def evaluate(objects: LightningObjects, evaluation: Evaluation) -> None:
    """As `Trainer.validate` or `test` would, so the fit's own validation notices nothing."""
    trainer, split = objects.trainer, evaluation.split
    is_test = split == "test" and objects.defines(objects.module, "test_step")
    old = trainer.test_loop if is_test else trainer.validate_loop
    loop = type(old)(trainer, old._trainer_fn, old._stage, False, inference_mode=False)
    connector, log = trainer._logger_connector, _EvaluationLog(evaluation, loop._results)
    with ExitStack() as undo:
        for holder in (trainer, trainer.state, connector):
            undo.enter_context(patch.dict(vars(holder)))
        connector._callback_metrics = dict(connector._callback_metrics)
        connector._first_loop_iter = None
        trainer.callbacks = [log.callback(objects.package), *trainer.callbacks]
        trainer.validate_loop = trainer.test_loop = loop
        trainer.state.fn = old._trainer_fn
        trainer.state.stage = old._stage.SANITY_CHECKING if evaluation.is_untrained else old._stage
        trainer.num_sanity_val_steps = math.inf
        if split != "valid":
            trainer.limit_val_batches = getattr(trainer, f"limit_{split}_batches")
        source = objects.test_source() if split == "test" else objects.source(split)
        loop._data_source.instance, loop._data_source.name = source, METHODS[split]
        loop.run()
    if not (evaluation.scores or evaluation.batch_losses):
        raise InputError(
            "validation_step neither logs a value nor returns a loss, so there is nothing to "
            "compare branches by. Add self.log('val_loss', loss)."
        )


class _EvaluationLog:
    """Fills in an `Evaluation` from what the module logs and returns."""

    def __init__(self, evaluation: Evaluation, results: Any) -> None:
        self._evaluation, self._results = evaluation, results
        self._split = "test" if evaluation.split == "test" else "valid"
        self._of_batch: dict[str, Any] = {}
        self._on_step: dict[str, list[tuple[Any, int]]] = {}
        listen(results, self._heard)

    def callback(self, package: Any) -> Any:
        hooks = {
            "batch_start": lambda trainer, module, batch, *_: self._evaluation.before_batch(batch),
            "batch_end": self._batch_ended,
            "end": self._ended,
        }
        stages = ("validation", "test")
        return package.callbacks.LambdaCallback(
            **{f"on_{stage}_{event}": hook for stage in stages for event, hook in hooks.items()}
        )

    def _heard(self, _: str, metric: Any, value: Any, batch_size: int) -> None:
        name = name_of(metric)
        if metric.is_tensor:
            self._of_batch[score_name(name, "test")] = value
            if not metric.meta.on_epoch:
                self._on_step.setdefault(name, []).append((value, batch_size))
        elif (rises := value.higher_is_better) is not None:
            self._evaluation.directions[score_name(name, self._split)] = "max" if rises else "min"

    def _batch_ended(
        self, trainer: Any, module: Any, returned: Any, batch: Any, index: int, loader: int = 0
    ) -> None:
        logged, self._of_batch = self._of_batch, {}
        output = dict[str, Any](weight=sample_count(batch))
        if isinstance(returned, Mapping):
            if self._evaluation.needs_outputs:
                output |= {k: v for k, v in returned.items() if k in ("predictions", "targets")}
            losses = (v for name, v in returned.items() if score_name(str(name), "test") == "loss")
            returned = next(losses, None)
        elif _is_number(returned) and any(returned == value for value in logged.values()):
            returned = None  # it is logged under a name that does not call it a loss
        loss = logged.get("loss", logged.get("loss_dataloader_idx_0", returned))
        if _is_number(loss) and not loader:
            output["loss"] = loss.detach().reshape(())
        self._evaluation.add(output)

    def _ended(self, *_: Any) -> None:
        """A value that is logged only for each step gets its mean."""
        means = {
            name: sum(float(value) * size for value, size in pairs) / sum(size for _, size in pairs)
            for name, pairs in self._on_step.items()
        }
        self._evaluation.scores = as_scores(means | epoch_values(self._results), self._split)


def _is_number(value: Any) -> bool:
    return isinstance(value, Tensor) and value.numel() == 1 and value.is_floating_point()
