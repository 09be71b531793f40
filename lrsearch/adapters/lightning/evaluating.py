"""One of Lightning's evaluation loops, in the middle of a paused fit."""

import math
from typing import Any

from lrsearch.adapters.lightning.library import METHODS, copy_of
from lrsearch.adapters.lightning.logs import EvaluationLog
from lrsearch.adapters.lightning.objects import LightningObjects
from lrsearch.core.errors import InputError
from lrsearch.training.state import refill


def evaluate(objects: LightningObjects, log: EvaluationLog) -> None:
    """As `Trainer.validate` or `test` would, so the fit's own validation notices nothing."""
    trainer, evaluation = objects.trainer, log.evaluation
    is_test = evaluation.split == "test" and objects.defines(objects.module, "test_step")
    old = trainer.test_loop if is_test else trainer.validate_loop
    stage = old._stage.SANITY_CHECKING if evaluation.is_untrained else old._stage
    loop = type(old)(trainer, old._trainer_fn, old._stage, False, inference_mode=False)
    connector = trainer._logger_connector
    kept = [(each, dict(vars(each))) for each in (trainer, trainer.state, connector)]
    try:
        connector._callback_metrics = dict(connector._callback_metrics)
        connector._first_loop_iter = None
        trainer.validate_loop = trainer.test_loop = loop
        trainer.state.fn, trainer.state.stage = old._trainer_fn, stage
        trainer.num_sanity_val_steps = math.inf
        if evaluation.split != "valid":
            trainer.limit_val_batches = getattr(trainer, f"limit_{evaluation.split}_batches")
        loop._data_source.instance = _loader_source(objects, evaluation.split)
        loop._data_source.name = METHODS[evaluation.split]
        log.follow(loop._results)
        loop.run()
    finally:
        for holder, attributes in kept:
            refill(vars(holder), attributes)
    if not (evaluation.scores or any("loss" in output for output in evaluation.outputs)):
        raise InputError(
            "validation_step neither logs a value nor returns a loss, so there is nothing to "
            "compare branches by. Add self.log('val_loss', loss)."
        )


def _loader_source(objects: LightningObjects, split: str) -> Any:
    """`setup("test")` may replace what training needs, so that is done on a copy."""
    if split != "test" or objects.given["test"] is not None:
        return objects.source(split)
    owner = objects.source("test", copy_of(objects.prepared))
    try:
        type(owner).setup(owner, stage=objects.trainer.state.fn.TESTING)
        return owner.test_dataloader()
    except Exception as error:  # `Trainer.fit` would not have needed this data
        raise InputError(f"Loading the test data raised {error!r}.") from error
