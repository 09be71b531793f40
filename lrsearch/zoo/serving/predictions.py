"""From new files or rows to a table of predictions, as a model's description says."""

import itertools
import logging
import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pandas as pd
import torch
from torch import Tensor

from lrsearch.core import outputs
from lrsearch.core.errors import InputError
from lrsearch.core.spreadsheet import inert
from lrsearch.zoo.models.main_output import main_and_auxiliary
from lrsearch.zoo.tables import new_rows
from lrsearch.zoo.tables.sheet import ReadOptions

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Predictor:
    """Prepares inputs as validation did, and averages the predictions of a run's models.

    Args:
        description: What an export's model.json holds.
        models: One for each of the description's "models", ready to be called on `device`.
        importer: Makes an image transform of the user's own.
    """

    description: Mapping[str, Any]
    models: Sequence[Callable[[Tensor], Any]]
    importer: Callable[..., Any]
    device: str = "cpu"

    def __call__(self, inputs: Any, output: str | os.PathLike[str] | None = None) -> pd.DataFrame:
        """A row for each input. `inputs` is a path, a DataFrame, or a list of them.

        `output` is a CSV file to write. A segmentation's masks go into a folder beside it.
        """
        is_one = isinstance(inputs, str | os.PathLike) or hasattr(inputs, "columns")
        if not (given := [inputs] if is_one else list(inputs)):
            raise InputError("there is nothing to predict: give files, folders or a table")
        path = None if output is None else Path(output)
        files = {Path(each).resolve() for each in given if not hasattr(each, "columns")}
        if path and path.resolve() in files:
            raise InputError(f"{path} is an input, and would be overwritten; name another output.")
        with outputs.drafting(path) if path else nullcontext() as draft:
            if "table" in self.description["models"][0]:
                table = self._for_rows(given)
            else:
                table = self._for_images(given, draft and draft.with_name(f"{draft.stem}_masks"))
            if draft:
                draft.write_bytes(as_csv(table).encode())
        return table

    def _for_rows(self, given: Sequence[Any]) -> pd.DataFrame:
        tables = [model["table"] for model in self.description["models"]]
        names = [feature["name"] for feature in tables[0]["features"]]
        sheets = new_rows.read_tables(given, names, ReadOptions.of(self.description["reading"]))
        ids, notes = new_rows.ids_and_notes(sheets, tables[0])
        for note in notes:
            log.warning("%s", note)
        size = self.description["batch_size"]
        return self._table(ids, self._means([new_rows.batches(sheets, t, size) for t in tables]))

    def _for_images(self, given: Sequence[Any], mask_folder: Path | None) -> pd.DataFrame:
        from lrsearch.zoo.images.new_images import NewImages

        images = NewImages(given, self.description["reading"])
        for note in images.notes:
            log.warning("%s", note)
        masks = self.description["kind"] == "segmentation"
        size = 1 if masks else self.description["batch_size"]  # whole images differ in size
        records = [model["images"] for model in self.description["models"]]
        means = self._means([images.batches(each, size, masks, self.importer) for each in records])
        if masks:
            return pd.DataFrame(images.segmented(means, self.description, mask_folder))
        return self._table(images.ids, means)

    @torch.inference_mode()
    def _means(self, streams: Sequence[Iterable[Tensor]]) -> Iterator[Tensor]:
        """The mean over the models, batch by batch. Each model has its own stream of inputs."""
        for batches in zip(*streams, strict=True):
            found = []
            for model, record, batch in zip(
                self.models, self.description["models"], batches, strict=True
            ):
                output = main_and_auxiliary(model(batch.to(self.device)))[0]
                found.append(_converted(output.float().cpu(), record["output"]))
            yield torch.stack(found).mean(0)

    def _table(self, ids: Sequence[Any], means: Iterable[Tensor]) -> pd.DataFrame:
        values, names = torch.cat(list(means)).double(), self.description["names"]
        columns: dict[str, Any] = {"id": ids}
        if self.description["kind"] == "classification":
            if self.description["multilabel"]:
                present = (values > 0.5).tolist()
                columns["label"] = ["; ".join(itertools.compress(names, row)) for row in present]
            else:
                labels = self.description["labels"]
                columns["label"] = [labels[index] for index in values.argmax(1).tolist()]
            names = [f"p_{name}" for name in names]
        return pd.DataFrame(columns | dict(zip(names, values.T.numpy(), strict=True)))


def _converted(values: Tensor, output: Mapping[str, Any]) -> Tensor:
    """A model's outputs as probabilities, or in the targets' own units."""
    match output["function"]:
        case "softmax":
            return values.softmax(1)
        case "sigmoid":
            return values.sigmoid()
        case "clamp":
            return values.clamp(0, 1)
    return values.flatten(1) * values.new_tensor(output["std"]) + values.new_tensor(output["mean"])


def as_csv(predictions: pd.DataFrame) -> str:
    """Names of files, rows and classes come from outside, so a spreadsheet must not run them."""
    if "label" in predictions and predictions["label"].dtype == bool:  # as the table spelt them
        spelt = {name[2:].lower() == "true": name[2:] for name in predictions.columns[2:]}
        predictions = predictions.assign(label=predictions["label"].map(spelt))
    safe = predictions.map(lambda cell: inert(cell) if isinstance(cell, str) else cell)
    return safe.rename(columns=inert).to_csv(index=False, float_format="%.8g", lineterminator="\n")
