"""Writing a run's model into a folder that works without lrsearch."""

import json
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import nn

from lrsearch.api.example_calls import calls_in_validation, calls_like
from lrsearch.api.launching import named_after
from lrsearch.api.opened import OpenedRun
from lrsearch.api.predicting import knows_its_inputs
from lrsearch.api.rebuilding import built_in_model, rebuild
from lrsearch.api.result import Result, as_result, opened
from lrsearch.config import imports
from lrsearch.core import outputs
from lrsearch.training.framework_task import FrameworkTask
from lrsearch.training.randomness import preserved_randomness
from lrsearch.zoo.images.new_images import pipeline_of
from lrsearch.zoo.images.preprocessing import importer_at
from lrsearch.zoo.images.steps import ImageBatch
from lrsearch.zoo.serving import sources
from lrsearch.zoo.serving.description import describe
from lrsearch.zoo.serving.program import Arguments, save_program

_FORMAT = 1
_HUGGING_FACE = {"transformers", "peft", "sentence_transformers"}


@imports.scope()
def export(
    run: str | os.PathLike[str] | Result,
    output: str | os.PathLike[str] | None = None,
    *,
    weights: str = "best",
    example: Any = None,
    trust: bool = False,
) -> Path:
    """Write a folder that serves a run's model without lrsearch, and return its path.

    It holds the model as a `torch.export` program for the CPU, and model.json. For a built-in table
    or images it also holds predict.py. A Hugging Face model is saved in its own format instead.

    Args:
        output: By default beside the run, as in runs/digits-export.
        example: Export the model alone, for inputs like this batch: a tensor, a tuple of arguments
            or a dict of keywords. In a list of examples, each size that differs is left free.
            By default, the inputs are those of validation.
        trust: Run the code that the study names, where its task, model or data is an import path.
    """
    result = as_result(run)
    runs = [opened(each).trusted(trust) for each in result.folds or [result]]
    folder = Path(output) if output else named_after(result.folder, "export")
    names = [f"model-{n}.pt2" for n in range(1, len(runs) + 1)] if result.folds else ["model.pt2"]
    with outputs.drafting_export(folder) as draft, preserved_randomness():
        files = [draft / name for name in names]
        description: dict[str, Any] | None
        if knows_its_inputs(runs[0]) and example is None:
            description = _with_predictor(runs, weights, files)
        else:
            description = _model_alone(runs, weights, example, files)
        if description:
            text = json.dumps({"format": _FORMAT} | description, indent=2, ensure_ascii=False)
            (draft / "model.json").write_text(f"{text}\n", "utf-8", "backslashreplace")
    return folder


def _with_predictor(
    runs: Sequence[OpenedRun], weights: str, files: Sequence[Path]
) -> dict[str, Any]:
    description, folder = describe([run.variant(weights) for run in runs]), files[0].parent
    for number, (run, file) in enumerate(zip(runs, files, strict=True)):
        record = description["models"][number]
        if images := record.get("images"):
            calls = _image_calls(run, images, description["kind"] == "segmentation")
            sources.copy_own_transforms(images["transforms"], run.code_folder or Path(), folder)
        else:  # numbers from 0 to 1 are also the first level of any category
            shape = run.variant(weights)[1]["input_shape"]
            calls = calls_like(torch.rand(3, *shape, device="cpu"))
        arguments = save_program(built_in_model(run, weights), calls, file)
        description["models"][number] = {"file": file.name} | arguments | record
    sources.write_script(folder, has_images=bool(images))
    return description


def _image_calls(run: OpenedRun, images: Mapping[str, Any], masks: bool) -> list[Arguments]:
    """Noise of several sizes, as the pipeline prepares it. A segmenter may get them as they are."""
    pipeline = pipeline_of(images, masks, importer_at(run.code_folder))
    (height, width), prepared = pipeline.size, []
    for size in ((height + 37, width + 18), (height + 8, width + 45), (height, width)):
        noise = torch.randint(256, (2, 1 if images["grey"] else 3, *size), device="cpu").byte()
        singles = [pipeline.apply([each]).images for each in ImageBatch(noise).singles()]
        prepared.append(pipeline.normalized(torch.cat(singles)))
    return calls_like(prepared)


def _model_alone(
    runs: Sequence[OpenedRun], weights: str, example: Any, files: Sequence[Path]
) -> dict[str, Any] | None:
    """For data that the user's own code prepares. A Hugging Face folder has no description."""
    records = []
    for run, file in zip(runs, files, strict=True):
        model, task = rebuild(run, weights)
        if _has_its_own_format(model) and example is None:
            target = file.with_suffix("") if len(files) > 1 else file.parent
            preprocessor = task.framework.preprocessor if isinstance(task, FrameworkTask) else None
            if preprocessor is not None:
                preprocessor.save_pretrained(str(target))
            model.save_pretrained(str(target))  # type: ignore[operator]
            continue
        calls = calls_in_validation(run, weights, task) if example is None else calls_like(example)
        records.append({"file": file.name} | save_program(model.cpu(), calls, file))
    classes = runs[0].stored.info.class_to_index or {}
    names = {"names": sorted(classes, key=classes.__getitem__)} if classes else {}
    return names | {"models": records} if records else None


def _has_its_own_format(model: nn.Module) -> bool:
    homes = {kind.__module__.partition(".")[0] for kind in type(model).__mro__}
    return bool(homes & _HUGGING_FACE) and hasattr(model, "save_pretrained")
