"""The keys that describe a built-in task, in place of `task:`."""

from typing import Annotated

from pydantic import BeforeValidator, Field

from lrsearch.config.data import Data, ImageMasks, ImportedData, Table
from lrsearch.config.model import CheckpointSettings, ImportedModel, Mlp, Model, Tabular
from lrsearch.config.objective import LossSettings, OptimizerSettings
from lrsearch.config.settings import Count, Settings
from lrsearch.core.errors import Fault


def _or_text(section: type[Settings]) -> BeforeValidator:
    """Makes the JSON Schema accept a bare name for the section."""
    return BeforeValidator(lambda value: value, json_schema_input_type=section | str)


class BuiltinSettings(Settings):
    data: Data | None = None
    model: Model | None = None
    optimizer: Annotated[OptimizerSettings, _or_text(OptimizerSettings)] | None = None
    """By default AdamW."""
    loss: Annotated[LossSettings, _or_text(LossSettings)] | None = None
    """By default the usual one for the data's targets."""
    checkpoint: Annotated[CheckpointSettings, _or_text(CheckpointSettings)] | None = None
    """Weights to start from, also for a task."""
    folds: Annotated[Count, Field(ge=2, le=100)] | None = None
    """Cross-validate: one search for each fold. A task's function is called with `fold`, from 0."""

    def builtin_faults(self, has_task: bool) -> list[Fault]:
        if has_task:
            keys = [key for key in ("data", "model", "optimizer", "loss") if getattr(self, key)]
            if self.optimizer and self.optimizer.name == "auto":
                keys.remove("optimizer")
            return [Fault((key,), "cannot be given beside task, which replaces it") for key in keys]
        if not (self.data and self.model):
            keys = [key for key in ("data", "model") if not getattr(self, key)]
            return [Fault((key,), "is required, unless the study names a task") for key in keys]

        faults = []
        if self.folds and isinstance(self.data.valid, float):
            faults.append(Fault(("data", "valid"), "has no effect beside folds; remove one"))
        if why := _mismatch(self.model, self.data):
            faults.append(Fault(("model", "name"), f"{self.model.name} does not fit: {why}"))
        return faults


def _mismatch(model: Model, data: Data) -> str | None:
    if isinstance(model, Tabular):
        return None if isinstance(data, Table) else "it is for data of the name table"
    if isinstance(data, ImportedData) or isinstance(model, ImportedModel):
        return None
    if isinstance(data, Table):
        return None if isinstance(model, Mlp) else "a table needs tabular, mlp or your own model"
    if isinstance(data, ImageMasks):
        return None if model.segments else "masks need a model such as unet or fcn_resnet50"
    return "it is for segmentation, but the data has no masks" if model.segments else None
