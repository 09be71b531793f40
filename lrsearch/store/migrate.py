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
    info["notes"] = info["about"].pop("notes", [])
    set_by_task = info["keys_set_by_task"] = info.pop("brought", [])
    data = info["fingerprint"]["data"]
    is_counted = record["study"].get("steps_per_epoch") or set_by_task
    if (data.get("steps per epoch") or 0) > 2000 and not is_counted:
        # So long a loader's batches were not counted, and its `len` may have been wrong.
        first = (info.get("variants") or [info["clock"]])[0]
        data |= {"steps per epoch": None, "length of the training loader": first["steps_per_epoch"]}
    for key in ("first training batch", "first validation batch"):
        data[key] = data.get(key) or None  # the tensors in a dataclass were not found
    if {"monitor", "accumulate"} <= set(set_by_task):
        # A Trainer's batches came in a wrapper, and lrsearch added a callback for its clipping.
        data["first training batch"] = info["fingerprint"]["callbacks"] = None
    if "patience" in set_by_task:  # it stood for a callback, which runs by itself
        record["study"]["search"] |= {"patience": None, "min_delta": 0.0}
    search = record["study"]["search"]
    envelope = [search["envelope"][key] for key in ("name", "warmup", "decay", "final")]
    if search["strategy"] == "lookahead" and envelope == ["wsd", 0.1, 0.5, 0]:  # the default
        search["envelope"] |= {"name": "auto", "warmup": 0.0, "decay": 0.2}
    if rules == 1 and (names := [name for name in start if name.startswith(ROOT_PREFIX)]):
        # The earliest runs gave every variant the loaders of the first.
        first = {"values": {name: start[name] for name in sorted(names)}, "borrows_loaders": True}
        info["variants"] = [first | {"steps_per_epoch": info["clock"]["steps_per_epoch"]}]
        info["root_keys"] = names
    if data := record["study"].get("data"):
        about = info["about"]
        for variant in info.get("variants", ()):
            own = variant.setdefault("about", {})
            own.pop("notes", None)
            own["read_with"] = _data_keys(data, about | own)
            _table(own)
        about["read_with"] = _data_keys(data, about)
        _table(about)
        if not about.pop("table_reader", None) and "table" in about:
            info["fingerprint"]["data"]["checksum"] = None  # it was of the one-hot inputs


def _table(about: Record) -> None:
    if table := about.get("table"):
        table["one_hot"] = True
        for feature in table["features"]:
            feature["center"], feature["scale"] = feature.pop("mean"), feature.pop("std")


def _data_keys(data: Record, about: Record) -> Record:
    """The keys of `data` under which today's readers give the run's built-in data as it was."""
    keys, targets = {}, about["targets"]
    if "images" in about:  # transforms were chosen for validation by their names
        keys["valid_transforms"] = about["images"]["transforms"]
    if (values := about.get("mask_values")) and data["ignore_index"] is None:
        is_a_class = 255 in values and (len(values) == 2 or max(values) >= 2**16)
        keys["ignore_index"] = None if is_a_class else 255
    types = {each["name"]: each["type"] for each in about.get("table", {}).get("features", ())}
    if types:  # a column that numbers the rows was learnt from
        keys["features"] = list(types)
    if "target" in data and "table_reader" not in about:
        # That reader took "61.3 kg" for a category, "2-" for a number and "NA" for a class.
        keys["kind"] = targets["kind"]
        keys["numeric"] = [name for name in types if types[name] == "number"]
        if types:
            keys["categorical"] = [name for name in types if types[name] == "category"]
        if targets["kind"] == "classification" and not targets["multilabel"]:
            keys["classes"] = targets["names"]
        else:
            keys["numeric"] += targets["names"]
    return keys


@_from_format_1
def commit(record: Record) -> None:
    """A line of rounds.jsonl. Probes did not record the rate at which each variant starts."""
    round = record["round"]
    if round["phase"] != "probe":
        return
    scored = [each for each in round["outcomes"] if each["score"] is not None]
    best = next(each["score"] for each in scored if each["state"] == "won")
    starts: dict[str, Record] = {}
    for outcome in sorted(scored, key=lambda each: abs(each["score"] - best)):
        values = outcome["branch"]["values"]
        starts.setdefault(repr(values | {"lr": 0}), values | {"lr": values["lr"] / 3})
    round["next_values"], *round["rival_values"] = starts.values()


@_from_format_1
def open_round(record: Record) -> None:
    """open-round.json. It can be looked at, but today's search starts that round again."""
    record["is_resumable"] = False


@_from_format_1
def checkpoint(record: Record) -> None:
    """A file in checkpoints/. Only a snapshot has a `step`; the others are exports."""
    record["loss"] = record.get("loss") or {}
    state = record.setdefault("state", {"buffers": {}, "attributes": {}, "transient": []})
    kinds = {name: kind for name, (kind, _) in state["attributes"].items()}
    if kinds.get("(loss)") == "TrainerSteps":  # lrsearch's stand-in for a Trainer
        record["loss"] = {}
        for name in (name for name in kinds if name.startswith("(loss)")):
            del state["attributes"][name]
        if kinds.get("(callback 0)") == "ClipWholeModel":
            record.pop("callbacks")
    if "step" not in record:
        return
    for key in ("groups", "in_eval", "callbacks_on_host"):
        record.setdefault(key, [])
    record.setdefault("rates", {})
    record["meter"] = {"undefined": [], "batches": []} | record["meter"]
    for path, value in record.pop("buffers", {}).items():  # those that are not persistent
        owner, _, name = path.rpartition(".")
        state["buffers"].setdefault(owner, {})[name] = value
        state["transient"].append((owner, name))
