"""Predicting new files or rows with a run's weights."""

import os
from typing import Any

import pandas as pd

from lrsearch.api.opened import OpenedRun
from lrsearch.api.rebuilding import built_in_model
from lrsearch.api.result import Result, as_result, opened
from lrsearch.config import imports
from lrsearch.core.errors import InputError
from lrsearch.training.device import choose_device
from lrsearch.zoo.images.preprocessing import importer_at
from lrsearch.zoo.serving.description import can_describe, describe
from lrsearch.zoo.serving.predictions import Predictor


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
    runs = [opened(each).trusted(trust) for each in result.folds or [result]]
    if not knows_its_inputs(runs[0]):
        raise InputError(
            f"{result.folder} was not trained on a built-in table or images, so lrsearch does not "
            "know how to prepare its inputs. Call lrsearch.load(folder, model=model).model on them."
        )
    if batch_size is not None and batch_size < 1:
        raise InputError(f"batch_size should be 1 or more, not {batch_size}.")
    study = runs[0].source_to_rerun().with_keywords({"device": device}).validate()
    device = choose_device(study.device).value
    description = describe([each.variant(weights) for each in runs])
    description["batch_size"] = batch_size or description["batch_size"]
    models = [built_in_model(each, weights).to(device) for each in runs]
    return Predictor(description, models, importer_at(runs[0].code_folder), device)(inputs, output)


def knows_its_inputs(run: OpenedRun) -> bool:
    run.refuse_a_script()
    return run.stored.study.get("task") is None and can_describe(run.stored.info.about)
