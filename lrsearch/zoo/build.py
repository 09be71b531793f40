"""From a study to a task, and from what a run recorded back to its model."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from lrsearch.config import data as sections
from lrsearch.config.model import ImportedModel, LibraryModel, Tabular
from lrsearch.config.objective import LossSettings, OptimizerSettings
from lrsearch.config.resolved import plain
from lrsearch.config.study import Study
from lrsearch.core.errors import InputError, StudyError
from lrsearch.task import PreparedTask
from lrsearch.training.randomness import global_state, set_global_state
from lrsearch.zoo.data import imported
from lrsearch.zoo.data.prepared import PreparedData, loader_for
from lrsearch.zoo.data.splits import Splitter
from lrsearch.zoo.images import bundled, file_sets
from lrsearch.zoo.losses import build_loss, compares_probabilities
from lrsearch.zoo.models import libraries
from lrsearch.zoo.models.assemble import assemble, is_pretrained
from lrsearch.zoo.models.heads import WithHead
from lrsearch.zoo.models.main_output import is_softmax, log_softmax_hook, main_and_auxiliary
from lrsearch.zoo.models.tabular import TabularNetwork
from lrsearch.zoo.optimizers import build_optimizer
from lrsearch.zoo.seeding import seeded
from lrsearch.zoo.tables.prepare import prepare_table


@contextmanager
def _on_the_cpu() -> Iterator[None]:
    """The caller may have made a GPU torch's default device."""
    with torch.device("cpu"):
        yield


@_on_the_cpu()
def build_task(
    study: Study,
    base: Path,
    fold: int | None = None,
    earlier: Mapping[str, Any] | None = None,
    kept: dict[str, Any] | None = None,
) -> PreparedTask:
    """The study's built-in task, on the CPU. Its initial weights come from the global generator.

    `earlier` is the `about` of a stored run that the task is for. Its `read_with` holds keys of
    `data` that replace the study's. The first call leaves its data in `kept`, for later ones whose
    study would read the same.
    """
    read_with = (earlier or {}).get("read_with")
    if read_with and study.data:
        keys = {key: value for key, value in study.data if value is not None} | dict(read_with)
        study = study.model_copy(update={"data": study.data.model_validate(keys)})
    assert study.model
    data = _read_once(study, {} if kept is None else kept, lambda: prepare_data(study, base, fold))
    targets, notes = data.targets, tuple(data.summary())
    about = data.record() | ({"read_with": read_with} if read_with else {})
    model, head = _model(study, about, base, download=True)
    if isinstance(model, TabularNetwork):
        model.fit(*data.training_rows())
    output = _trial_output(study, model, data)
    several_outputs = not isinstance(output, Tensor | None)
    loss = study.loss or LossSettings(name=targets.default_loss)
    loss_function = build_loss(loss, targets, several_outputs, base)
    about["gives_probabilities"] = compares_probabilities(loss_function, targets) or (
        output is not None and is_softmax(main_and_auxiliary(output)[0])
    )
    return PreparedTask(
        model,
        build_optimizer(study.optimizer or OptimizerSettings(), model, study.model, head, base),
        loss_function,
        data.loaders["train"],
        data.loaders["valid"],
        test_loader=data.loaders.get("test"),
        metrics=targets.default_metrics,
        postprocess=targets.in_units if targets.std else None,
        pretrained=is_pretrained(study.model),
        class_to_index=(
            None if targets.kind == "regression" else {k: n for n, k in enumerate(targets.names)}
        ),
        about=plain(about),
        notes=notes,
        ignore_index=data.about.get("ignore_index"),
        data_digest=data.digest,
        head=tuple(head),
    )


@_on_the_cpu()
def rebuild_model(study: Study, about: Mapping[str, Any], base: Path | None) -> nn.Module:
    """The architecture alone: no data, download or checkpoint.

    With no `base`, the study is not trusted: if it names code or a file, this raises InputError.
    """
    if not (study.model and "input_shape" in about):
        raise InputError("the run's model is the user's own, not a built-in one")
    with seeded(0):  # leaves the caller's generators as they were
        return _model(study, about, base, download=False)[0]


def _read_once(
    study: Study, kept: dict[str, Any], read: Callable[[], PreparedData]
) -> PreparedData:
    settings = study.data
    assert settings and study.model
    # The user's own function may take the batch size.
    ignored = {} if isinstance(settings, sections.ImportedData) else {"batch_size": None}
    kind = study.loss and study.loss.kind
    key = repr(
        [
            plain(settings) | ignored,
            kind,
            libraries.expected_by(study.model),
            study.model.name == "tabular",
        ]
    )
    if key not in kept:
        data = read()
        if not kept:
            kept[key] = data, settings.batch_size, global_state()
        return data
    data, batch_size, random_state = kept[key]
    set_global_state(random_state)  # so the model gets the weights that it would get alone
    if batch_size == settings.batch_size:
        return data
    loaders = {
        split: loader_for(split, each.source, each.rows, settings, each.workers)
        for split, each in data.loaders.items()
    }
    return replace(data, loaders=loaders)


def prepare_data(study: Study, base: Path, fold: int | None = None) -> PreparedData:
    """Read and split the study's data, in the form that its model takes."""
    assert study.data and study.model
    splitter = Splitter(study.data, study.seed, study.folds, fold)
    kind = study.loss.kind if study.loss else None
    expected = libraries.expected_by(study.model)
    match study.data:
        case sections.Bundled() as data:
            return bundled.prepare(data, base, splitter, expected)
        case sections.ImageFiles() as data:
            found = file_sets.index_images(data, base, splitter, kind)
            return file_sets.prepare(data, base, found, expected)
        case sections.Table() as data:
            return prepare_table(data, base, splitter, kind, isinstance(study.model, Tabular))
    assert isinstance(study.data, sections.ImportedData)
    return imported.prepare(study.data, base, splitter)


def _model(study: Study, about: Mapping[str, Any], base: Path | None, download: bool) -> WithHead:
    assert study.model
    model, head = assemble(study.model, about, base, download)
    wants_logs = study.loss and study.loss.name.endswith(("nll", "NLLLoss", "nll_loss"))
    if wants_logs and not isinstance(study.model, ImportedModel):
        model.register_forward_hook(log_softmax_hook)
    return model, head


def _trial_output(study: Study, model: nn.Module, data: PreparedData) -> Any:
    """The output for two samples, unless the model is ours. One that does not fit is refused."""
    if not isinstance(study.model, LibraryModel | ImportedModel):
        return None
    with seeded(0):
        inputs = next(iter(data.loaders["train"]))[0][:2]
    try:
        output = _trial_forward(model, inputs)
    except (RuntimeError, AssertionError) as error:
        if isinstance(study.model, ImportedModel):
            raise  # the user's code, whose traceback they need
        height, width = data.input_shape[1:]
        message = f"{study.model.name} cannot take images of {width}x{height} pixels: {error}"
        raise StudyError.at(("data", "size"), message) from error
    shape, needed = list(main_and_auxiliary(output)[0].shape[1:]), len(data.targets.names)
    if shape[:1] != [needed] and not (study.loss and study.loss.kind is None):
        message = f"gives {shape} values for a sample, and the data needs {needed}"
        raise StudyError.at(("model",), f"{message}; head: linear replaces its last layer")
    return output


@torch.no_grad()
def _trial_forward(model: nn.Module, inputs: Tensor) -> Any:
    """The output in training mode. Buffers are restored; lazy layers stay initialized."""
    model.eval()(inputs)
    buffers = [(buffer, buffer.clone()) for buffer in model.buffers()]
    output = model.train()(inputs)
    for buffer, before in buffers:
        buffer.copy_(before)
    return output
