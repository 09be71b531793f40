"""Predictions for new files or rows, preprocessed as the run recorded and averaged over folds."""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pandas as pd
import torch
from torch import Tensor, nn
from torch.nn import functional

from lrsearch.config.study import Study
from lrsearch.core.errors import InputError
from lrsearch.core.spreadsheet import inert
from lrsearch.zoo.data.targets import Targets
from lrsearch.zoo.images.decode import size_of
from lrsearch.zoo.images.masks import write_mask
from lrsearch.zoo.models.main_output import main_and_auxiliary
from lrsearch.zoo.unlabelled import Unlabelled


@dataclass(frozen=True)
class Trained:
    """A model with its weights, and the study and the `about` of its variant of the task."""

    model: nn.Module
    study: Study
    about: Mapping[str, Any]

    @property
    def targets(self) -> Targets:
        return Targets(**self.about["targets"])


def predict(
    folds: Sequence[Trained],
    inputs: Unlabelled,
    *,
    device: torch.device,
    batch_size: int,
    base: Path | None = None,
    masks: Path | None = None,
) -> pd.DataFrame:
    """A row per input. A segmentation writes its masks into the folder `masks`, if there is one."""
    targets = folds[0].targets
    if any(fold.targets.names != targets.names for fold in folds):
        raise InputError("the folds were trained on different classes and cannot be averaged")
    segmenting = targets.kind == "segmentation"
    size = 1 if segmenting else batch_size  # whole images differ in size
    streams = [_outputs(each, inputs.batches(each.about, size, base), device) for each in folds]
    means = (torch.stack(outputs).mean(0) for outputs in zip(*streams, strict=True))
    if segmenting:
        return pd.DataFrame(_segments(means, inputs, folds[0], masks))

    values = torch.cat(list(means)).double()
    columns: dict[str, Any] = {"id": inputs.ids}
    if targets.kind == "regression":
        return pd.DataFrame(columns | dict(zip(targets.names, values.T.numpy(), strict=True)))
    if targets.multilabel:
        present = (values > 0.5).tolist()
        columns["label"] = ["; ".join(itertools.compress(targets.names, row)) for row in present]
    else:
        labels = folds[0].about.get("labels") or targets.names
        columns["label"] = [labels[index] for index in values.argmax(1).tolist()]
    names = (f"p_{name}" for name in targets.names)
    return pd.DataFrame(columns | dict(zip(names, values.T.numpy(), strict=True)))


@torch.inference_mode()
def _outputs(fold: Trained, batches: Iterator[Tensor], device: torch.device) -> Iterator[Tensor]:
    """Probabilities, or values in the targets' own units."""
    model, targets = fold.model.to(device).eval(), fold.targets
    loss = fold.study.loss.name if fold.study.loss else targets.default_loss
    exclusive = not targets.multilabel or loss == "cross_entropy"
    for batch in batches:
        output = main_and_auxiliary(model(batch.to(device)))[0].float().cpu()
        if targets.kind == "regression":
            yield targets.in_units(output.flatten(1))
        elif fold.about.get("gives_probabilities"):
            yield output.clamp(0, 1)
        else:
            yield output.softmax(1) if exclusive else output.sigmoid()


def _segments(
    means: Iterator[Tensor], inputs: Unlabelled, fold: Trained, folder: Path | None
) -> Iterator[dict[str, Any]]:
    names, taken = fold.targets.names, set[str]()
    for name, image, mean in zip(inputs.ids, inputs.images, means, strict=True):
        full = functional.interpolate(mean, size_of(image), mode="bilinear")
        indices = full[0].argmax(0)
        row: dict[str, Any] = {"id": name}
        if folder:
            stem, number = image.stem, 1
            while stem.casefold() in taken:
                stem = f"{image.stem}-{(number := number + 1)}"
            taken.add(stem.casefold())
            write_mask(indices, fold.about["mask_values"], folder / f"{stem}.png")
            row["mask"] = f"{folder.name}/{stem}.png"
        shares = indices.flatten().bincount(minlength=len(names)) / indices.numel()
        yield row | {f"share_{k}": v for k, v in zip(names, shares.tolist(), strict=True)}


def as_csv(predictions: pd.DataFrame) -> str:
    """Names of files, rows and classes come from outside, so a spreadsheet must not run them."""
    if "label" in predictions and predictions["label"].dtype == bool:  # as the table spelt them
        spelt = {name[2:].lower() == "true": name[2:] for name in predictions.columns[2:]}
        predictions = predictions.assign(label=predictions["label"].map(spelt))
    safe = predictions.map(lambda cell: inert(cell) if isinstance(cell, str) else cell)
    return safe.rename(columns=inert).to_csv(index=False, float_format="%.8g", lineterminator="\n")
