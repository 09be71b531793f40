"""Turning what an earlier release stored into today's format. No other code knows an older one.

Every record and checkpoint names its own format, and is converted in memory as it is read. So
reading changes no file, and a folder may hold both formats. Going on with an old run replaces
run.json in one atomic step, after which an earlier release refuses the folder. Committed rounds
and checkpoints stay as they were written, so their checksums hold and a kill cannot lose them.
"""

from collections.abc import Callable
from functools import wraps
from typing import Any

from lrsearch.core.records import OPTIMIZER, ROOT_PREFIX
from lrsearch.store.layout import FORMAT

Record = dict[str, Any]


def _from_format_1(step: Callable[[Record], None]) -> Callable[[Any], Any]:
    """Make a converter of a step that edits a record of format 1. Others pass unchanged."""

    @wraps(step)
    def convert(record: Any) -> Any:
        if isinstance(record, dict) and record.get("format", 1) == 1:
            try:
                step(record)
            except (LookupError, TypeError, AttributeError) as error:
                raise ValueError(f"it is no record of format 1: {error!r}") from None
            record["format"] = FORMAT
        return record

    return convert


@_from_format_1
def manifest(record: Record) -> None:
    """run.json."""
    info = record["info"]
    start, rules = info["start"], info.pop("rules", 1)
    # It was inferred from the weights, and shows in what the search made of it.
    info["pretrained"] = bool(
        info.get("probes_overshoot") or "lr.lower" in start or start.get(OPTIMIZER) == "adamw"
    )
    data = info["fingerprint"]["data"]
    for key in ("first training batch", "first validation batch"):
        data[key] = data.get(key) or None  # the tensors in a dataclass were not found
    if rules == 1 and (names := [name for name in start if name.startswith(ROOT_PREFIX)]):
        # The earliest runs gave every variant the loaders of the first.
        first = {"values": {name: start[name] for name in sorted(names)}, "borrows_loaders": True}
        info["variants"] = [first | {"steps_per_epoch": info["clock"]["steps_per_epoch"]}]
        info["root_keys"] = names


@_from_format_1
def commit(record: Record) -> None:
    """A line of rounds.jsonl."""


@_from_format_1
def open_round(record: Record) -> None:
    """open-round.json. It can be looked at, but today's search starts that round again."""
    record["is_resumable"] = False


@_from_format_1
def checkpoint(record: Record) -> None:
    """A file in checkpoints/. Only a snapshot has a `step`; the others are exports."""
    if "step" in record:
        record.setdefault("groups", [])
