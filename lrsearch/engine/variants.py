"""Trying every variant of a task before training, and making sure that they can be compared."""

import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, closing, contextmanager
from dataclasses import dataclass, field, replace
from typing import Any

from torch import Tensor

from lrsearch.config.resolved import plain
from lrsearch.config.study import Study
from lrsearch.config.variants import varied
from lrsearch.core.errors import InputError, RunError, StudyError
from lrsearch.core.records import Choice, Values, Variant, is_root
from lrsearch.core.words import listed
from lrsearch.engine.jobs import OpenJob
from lrsearch.engine.ranks import rank_and_size
from lrsearch.training.batches import BatchSource
from lrsearch.training.inspection import fingerprint
from lrsearch.training.job import TriedVariant
from lrsearch.training.loaders import length_of, rows_of
from lrsearch.training.nested import is_equal, sample_count, size_in_bytes, tensors_in
from lrsearch.training.runtime import RuntimeOptions
from lrsearch.training.trials import dry_run, simplified

_COMPARED_BATCHES = 16
_TARGET_KEYS = ("targets", "target", "labels", "label", "y")


@dataclass(frozen=True)
class Survey:
    """The job with all its variants, their records, what to tell the user of them, and what a
    resume must find unchanged."""

    opened: OpenJob
    variants: tuple[Variant, ...] = ()
    notes: tuple[str, ...] = ()
    fingerprint: dict[str, Any] = field(default_factory=dict)


def distinct_variants(study: Study, roots: Sequence[Values]) -> list[Values]:
    """Without those that make the same study, as an MLP does for any `model.channels`."""
    first: dict[str, Values] = {}
    for root in roots:
        own = varied(study, root)
        sections = [plain(own.data), plain(own.model), plain(own.optimizer), plain(own.loss)]
        others = {n: v for n, v in root.items() if study.task or is_root(n) or "clip" in n}
        first.setdefault(repr([sections, others]), root)
    kept = list(first.values())
    for name in roots[0]:
        if len({repr(root[name]) for root in kept}) == 1 < len({repr(r[name]) for r in roots}):
            raise StudyError.at(("search", "space", name), "makes no difference to any variant")
    return kept


def survey(
    first: OpenJob,
    roots: Sequence[Values],
    open_variant: Callable[[Values], AbstractContextManager[OpenJob]],
) -> Survey:
    """Open each of the `roots` as a run of its own would. The `first` is open already."""
    job, choices, notes, shapes = first.job, dict(first.choices), [], {}
    tried, records = [_tried(first, roots[0], True, True)], [_record(first, first, roots[0])]
    for root in roots[1:]:
        changes = {name: value for name, value in root.items() if value != roots[0][name]}
        with _naming(changes), open_variant(root) as other:
            _check_same_measure(first, other)
            _try_a_step(other)
            earlier = first.maker.earlier
            if borrows := (earlier and earlier.borrows_loaders(root)) or _is_split_anew(
                first, other
            ):
                tried.append(replace(tried[0], values=root, **_own_part(other)))
                notes.append(
                    f"Warning: the task splits its data differently for {listed(changes)}, so that "
                    "variant gets the first one's loaders. Give the split a generator of its own."
                )
            else:
                tried.append(_tried(other, root, *_shared_loaders(first, other)))
            records.append(replace(_record(first, other, root), borrows_loaders=borrows))
            choices |= _lowered(choices, other.choices, changes)
            job = replace(job, frozen=job.frozen & other.job.frozen)
            shapes[listed(root)] = fingerprint(other.job.task, {}, {})["model"]
    clock = replace(job.clock, steps_per_epoch=max(each.steps_per_epoch for each in tried))
    job = replace(job, clock=clock, runtime=RuntimeOptions.of(choices), variants=tuple(tried))
    notes.insert(0, f"{len(roots)} variants of {', '.join(roots[0])} start, and one is chosen.")
    opened = replace(first, job=job, choices=choices)
    return Survey(opened, tuple(records), tuple(notes), {"variants": shapes})


class _NotComparableError(InputError):
    """A variant works, but its scores would say nothing beside the first one's."""


@contextmanager
def _naming(changes: Values) -> Iterator[None]:
    """Say which variant an error is about: by the values in which it differs from the first."""
    key, which = ("search", "space", next(iter(changes))), listed(changes)
    try:
        yield
    except StudyError as error:
        faults = (replace(f, message=f"{f.message} (with {which})") for f in error.faults)
        raise StudyError(*faults) from error
    except _NotComparableError as error:
        raise StudyError.at(key, f"cannot be searched: with {which}, {error}") from None
    except (InputError, RunError) as error:
        raise StudyError.at(key, f"with {which}: {error}") from error
    except Exception as error:  # the user's own code, whose traceback they need
        error.add_note(f"This happened in the variant with {which}.")
        raise


def _try_a_step(opened: OpenJob) -> None:
    """A step may need its callbacks, which a dry run does not call."""
    if not opened.job.task.callbacks:
        dry_run(simplified(opened.job), opened.batch_source.opening(1)[0], steps=1)


def _tried(
    opened: OpenJob, root: Values, shares_training: bool, shares_validation: bool
) -> TriedVariant:
    source = opened.batch_source
    return TriedVariant(
        values=root,
        steps_per_epoch=opened.job.clock.steps_per_epoch,
        passes=(source.train_length, source.passes_are_even),
        shares_training=shares_training,
        shares_validation=shares_validation,
        **_own_part(opened),
    )


def _own_part(opened: OpenJob) -> dict[str, Any]:
    job = opened.job
    return {"findings": job.findings, "model_bytes": size_in_bytes(job.task.model.state_dict())}


def _record(first: OpenJob, own: OpenJob, root: Values) -> Variant:
    usual, about = plain(first.job.task.about), plain(own.job.task.about)
    differing = {key: value for key, value in about.items() if value != usual.get(key)}
    return Variant(root, own.job.clock.steps_per_epoch, differing)


def _lowered(
    ours: Mapping[str, Choice], theirs: Mapping[str, Choice], changes: Values
) -> dict[str, Choice]:
    """All variants run with the same options, so one that suits only some is given up."""
    plainest = {"channels_last": False, "fused": False, "stack": False, "precision": "fp32"}
    return {
        name: Choice(value, f"with {listed(changes)}, {theirs[name].reason}")
        for name, value in plainest.items()
        if theirs[name].value == value != ours[name].value
    }


def _check_same_measure(first: OpenJob, other: OpenJob) -> None:
    ours, theirs, study = first.job.task, other.job.task, first.job.study
    if first.columns.keys() != other.columns.keys():
        odd = ", ".join(sorted(first.columns.keys() ^ other.columns.keys()))
        raise _NotComparableError(f"the task has other scores ({odd})")
    if odd := ", ".join(k for k in ours.settings if ours.settings[k] != theirs.settings.get(k)):
        raise _NotComparableError(f"the task brings other settings ({odd}), which all must share")
    if ours.about.get("targets") != theirs.about.get("targets"):
        raise _NotComparableError("the task predicts something else")
    if study.monitor.endswith("loss") and _loss_settings(ours.loss) != _loss_settings(theirs.loss):
        raise _NotComparableError(
            f"the loss is another, and so is what {study.monitor} means. Monitor a metric, or "
            "search the loss's attribute, as in loss.label_smoothing, which validation leaves out"
        )
    rows = [rows_of(task.train_loader) for task in (ours, theirs)]
    if None not in rows and rows[0] != rows[1]:
        raise _NotComparableError(
            f"an epoch has {rows[1]:,} samples and not {rows[0]:,}, but variants are compared at "
            "equal samples seen"
        )
    lengths = [length_of(task.train_loader) for task in (ours, theirs)]
    sizes = [sample_count(each.first_batches["training"]) for each in (first, other)]
    if study.steps_per_epoch and (lengths[0], sizes[0]) != (lengths[1], sizes[1]):
        raise _NotComparableError(
            "batches have another size, so an epoch of steps_per_epoch batches would too. Remove "
            "steps_per_epoch, or search accumulate"
        )


def _loss_settings(loss: Any) -> Any:
    """Of torch's own losses. Any other may hold what depends on the model, such as its width."""
    if not type(loss).__module__.startswith("torch.nn."):
        return None
    numbers = {k: v for k, v in vars(loss).items() if isinstance(v, int | float | str)}
    return type(loss), numbers | {"training": None}, plain(dict(loss.named_buffers()))


def _is_split_anew(first: OpenJob, other: OpenJob) -> bool:
    """Whether the variant has other validation samples by chance. Any other cause is refused.

    A split that draws on the global generator moves with the size of a model made before it.
    """
    ours, theirs = first.job.task, other.job.task
    rows = [rows_of(task.valid_loader) for task in (ours, theirs)]
    is_as_large = None in rows or rows[0] == rows[1]
    if is_as_large and _agree(_targets(first.batch_source), _targets(other.batch_source)):
        return False
    is_as_long = first.job.clock.steps_per_epoch == other.job.clock.steps_per_epoch
    if not (is_as_large and _has_a_random_split(first)):
        raise _NotComparableError("other samples or targets are validated")
    if not is_as_long:
        raise _NotComparableError(
            "the task draws another split of its data. Give the split a generator of its own"
        )
    return True


def _has_a_random_split(first: OpenJob) -> bool:
    job = first.job
    task = first.maker.original(job.arguments, seed=job.study.seed + 1)
    with closing(BatchSource(task, job.study.seed, job.runtime.device, None)) as source:
        return not _agree(_targets(first.batch_source), _targets(source))


def _targets(source: BatchSource) -> list[Tensor]:
    """Those of the first validation samples, one by one. Empty if they cannot be made out."""
    found: list[Tensor] = []
    for _, batch in itertools.islice(source.validation(), _COMPARED_BATCHES):
        if isinstance(batch, Mapping):
            targets = next((batch[key] for key in _TARGET_KEYS if key in batch), None)
        else:
            targets = batch[1] if isinstance(batch, list | tuple) and len(batch) > 1 else None
        if not (isinstance(targets, Tensor) and targets.dim()):
            return []
        found += targets.cpu().unbind()
    return found


def _agree(ours: Sequence[Tensor], theirs: Sequence[Tensor]) -> bool:
    """Sequences are padded to their batch's longest, so only their common start must be equal."""
    for one, other in zip(ours, theirs, strict=False):
        length = min(len(one), len(other)) if one.dim() == other.dim() == 1 else None
        if not (is_equal(one, other) if length is None else is_equal(one[:length], other[:length])):
            return False
    return True


def _shared_loaders(first: OpenJob, other: OpenJob) -> tuple[bool, bool]:
    """Whether the variant can use the first one's training batches, and its validation batches.

    Training loaders may differ in a rare augmentation, so only the very same one is shared.
    """
    batches = [each.first_batches["validation"] for each in (first, other)]
    ours, theirs = (_first_rows(batch, min(map(sample_count, batches))) for batch in batches)
    is_same = first.job.task.valid_loader is other.job.task.valid_loader
    shares_validation = is_same or (bool(ours) and is_equal(ours, theirs))
    if not shares_validation and rank_and_size()[1] > 1:
        raise _NotComparableError(
            "the validation inputs are prepared otherwise, which does not work under torchrun"
        )
    return first.job.task.train_loader is other.job.task.train_loader, shares_validation


def _first_rows(batch: Any, count: int) -> list[Tensor]:
    return [tensor[:count] for tensor in tensors_in(batch) if tensor.dim()]
