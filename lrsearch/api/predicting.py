"""Predicting new files or rows with a run's weights."""

import logging
import os
from contextlib import nullcontext
from pathlib import Path
from typing import Any

import pandas as pd
import torch

from lrsearch.api.result import Result, as_result, opened
from lrsearch.config import imports
from lrsearch.config.study import Study
from lrsearch.config.variant_keys import varied
from lrsearch.core import outputs
from lrsearch.core.errors import InputError
from lrsearch.training.device import choose_device
from lrsearch.zoo import predict as predictions
from lrsearch.zoo.build import rebuild_model
from lrsearch.zoo.predict import as_csv
from lrsearch.zoo.unlabelled import Unlabelled

__all__ = ["as_csv", "predict"]

_log = logging.getLogger(__name__)


@imports.scope()
def predict(
    run: str | os.PathLike[str] | Result,
    inputs: Any,
    *,
    output: str | os.PathLike[str] | None = None,
    weights: str = "best",
    device: str = "auto",
    batch_size: int | None = None,
    trust: bool = False,
) -> pd.DataFrame:
    """A row of predictions for each input, with the training's preprocessing. Folds are averaged.

    Args:
        inputs: Image files, folders of them or tables; one, or a list. A table may be a DataFrame.
        output: A CSV file to write. A segmentation's masks go into a folder beside it.
        batch_size: By default the study's.
        trust: Run the code that the study names, where its model or a transform is an import path.
    """
    result = as_result(run)
    runs, first = result.folds or (result,), opened(result)
    if first.stored.study.get("task") is not None:
        raise InputError(
            f"{result.folder} was trained on a task of its user's own, whose preprocessing "
            "lrsearch does not know. Call lrsearch.load(folder, model=model).model on your inputs."
        )
    source = first.source_to_rerun().with_keywords({"device": device})
    study = source.validate()
    if batch_size is not None and batch_size < 1:
        raise InputError(f"batch_size should be 1 or more, not {batch_size}.")
    base = source.base if trust or first.trust or first.source else None

    trained = [_trained(each, study, weights, base) for each in runs]
    assert trained[0].study.data
    unlabelled = Unlabelled.read(inputs, study, trained[0].about)
    for note in unlabelled.notes:
        _log.warning(note)
    path = None if output is None else Path(output)
    if path and path.resolve() in unlabelled.files():
        raise InputError(f"{path} is an input, and would be overwritten; name another output.")
    with outputs.drafting(path) if path else nullcontext() as draft:
        table = predictions.predict(
            trained,
            unlabelled,
            device=torch.device(choose_device(study.device).value),
            batch_size=batch_size or trained[0].study.data.batch_size,
            base=base,
            masks=draft and draft.with_name(f"{draft.stem}_masks"),
        )
        if draft:
            draft.write_bytes(as_csv(table).encode())
    return table


def _trained(run: Result, study: Study, weights: str, base: Path | None) -> predictions.Trained:
    info, values = opened(run).stored.info, opened(run).stored.values_of(weights)
    study, about = varied(study, info.variant_of(values)), info.about_of(values)
    model = rebuild_model(study, about, base)
    try:
        model.load_state_dict(run.state_dict(weights))
    except RuntimeError as error:
        raise InputError(f"The model no longer fits the weights in {run.folder}. {error}") from None
    return predictions.Trained(model, study, about)
