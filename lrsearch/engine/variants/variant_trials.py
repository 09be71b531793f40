"""Trying every variant of a task before training."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, field, replace
from typing import Any

from lrsearch.config.resolved import plain
from lrsearch.core.errors import InputError, RunError, StudyError
from lrsearch.core.records import Choice, Values, Variant
from lrsearch.core.words import listed
from lrsearch.engine.jobs import OpenJob
from lrsearch.engine.variants.comparability import (
    NotComparableError,
    check_may_borrow,
    check_same_measure,
    is_split_anew,
    shared_loaders,
    trains_on_the_same,
)
from lrsearch.training.checks import settings_fingerprint
from lrsearch.training.device import RuntimeOptions
from lrsearch.training.job import Job, TriedVariant


@dataclass(frozen=True)
class Survey:
    """The job with all its variants, and the runtime options that suit them all.

    `counted_steps` are the batches in the longest epoch, as the data is today. The run stores the
    `variants` and their `fingerprint`, and shows the user the `notes`.
    """

    job: Job
    choices: dict[str, Choice]
    counted_steps: int
    variants: tuple[Variant, ...] = ()
    notes: tuple[str, ...] = ()
    fingerprint: dict[str, Any] = field(default_factory=dict)


def survey_variants(
    first: OpenJob,
    roots: Sequence[Values],
    open_variant: Callable[[Values], AbstractContextManager[OpenJob]],
) -> Survey:
    """Open each of the `roots` as a run of its own would. The `first` is open already."""
    if len(roots) == 1:
        return Survey(first.job, first.choices, first.counted_steps)
    first.check_a_step()
    choices, frozen, counted = dict(first.choices), first.job.frozen, first.counted_steps
    tried, records = [_tried(roots[0], first, first)], [_record(roots[0], first, first)]
    notes, shapes = (
        [f"{len(roots)} variants of {', '.join(roots[0])} start, and one is chosen."],
        {},
    )
    borrowers, data_keys = list[Values](), set[str]()
    for root in roots[1:]:
        changes = {name: value for name, value in root.items() if value != roots[0][name]}
        with _naming(changes), open_variant(root) as other:
            check_same_measure(first, other)
            other.check_a_step()
            has_borrowed = first.maker.earlier and first.maker.earlier.borrows_loaders(root)
            if borrows := has_borrowed or is_split_anew(first, other):
                tried.append(_tried(root, other, first))
                if not has_borrowed:
                    borrowers.append(changes)
                notes.append(
                    f"Warning: the task splits its data differently for {listed(changes)}, so that "
                    "variant gets the first one's loaders. Give the split a generator of its own."
                )
            else:
                tried.append(_tried(root, other, other, shared_loaders(first, other)))
                counted = max(counted, other.counted_steps)
                if len(changes) == 1 and not trains_on_the_same(first, other):
                    data_keys.update(changes)
            records.append(_record(root, other, first, borrows))
            choices |= _lowered(choices, other.choices, changes)
            frozen &= other.job.frozen
            shapes[listed(root)] = settings_fingerprint(other.job.task)["model"]
    for changes in borrowers:
        with _naming(changes):
            check_may_borrow(changes.keys() & data_keys)
    clock = replace(first.job.clock, steps_per_epoch=max(each.steps_per_epoch for each in tried))
    runtime = RuntimeOptions.of(choices)
    job = replace(first.job, clock=clock, runtime=runtime, frozen=frozen, variants=tuple(tried))
    return Survey(job, choices, counted, tuple(records), tuple(notes), {"variants": shapes})


@contextmanager
def _naming(changes: Values) -> Iterator[None]:
    """Say which variant an error is about: by the values in which it differs from the first."""
    key, which = ("search", "space", next(iter(changes))), listed(changes)
    try:
        yield
    except StudyError as error:
        faults = (replace(f, message=f"{f.message} (with {which})") for f in error.faults)
        raise StudyError(*faults) from error
    except NotComparableError as error:
        raise StudyError.at(key, f"cannot be searched: with {which}, {error}") from None
    except (InputError, RunError) as error:
        raise StudyError.at(key, f"with {which}: {error}") from error
    except Exception as error:  # the user's own code, whose traceback they need
        error.add_note(f"This happened in the variant with {which}.")
        raise


def _tried(
    root: Values, own: OpenJob, lender: OpenJob, shares: tuple[bool, bool] = (True, True)
) -> TriedVariant:
    """A variant that trains on the batches of `lender`, which may be its `own`."""
    steps, source, job = lender.job.clock.steps_per_epoch, lender.batch_source, own.job
    passes = source.train_length, source.passes_are_even
    return TriedVariant(root, steps, passes, *shares, job.needs, job.model_calls, job.model_bytes)


def _record(root: Values, own: OpenJob, first: OpenJob, borrows: bool = False) -> Variant:
    usual, about = plain(first.job.task.about), plain(own.job.task.about)
    differing = {key: value for key, value in about.items() if value != usual.get(key)}
    return Variant(root, own.job.clock.steps_per_epoch, differing, borrows)


def _lowered(
    ours: Mapping[str, Choice], theirs: Mapping[str, Choice], changes: Values
) -> dict[str, Choice]:
    """All variants run with the same options, so one that suits only some is given up."""
    plainest = {"channels_last": False, "fused": False, "stack": False, "precision": "fp32"}
    if theirs["precision"].value == "fp32":
        plainest["tf32"] = theirs["tf32"].value
    return {
        name: Choice(value, f"with {listed(changes)}, {theirs[name].reason}")
        for name, value in plainest.items()
        if theirs[name].value == value != ours[name].value
    }
