"""The values that a run's best weights trained with.

They need not be the last winner's: the best weights may come from an earlier round, from a branch
that lost, from a probe, or from before any training.
"""

import itertools
from collections.abc import Mapping, Sequence
from typing import Any

from lrsearch.analysis import winners
from lrsearch.analysis.tuned import tuned_params
from lrsearch.core.records import CheckpointRef, Values
from lrsearch.core.schedule import Schedule
from lrsearch.core.words import brief, printable
from lrsearch.store.reader import StoredRun

Stretch = dict[str, Any]
"""A `value`, and the `start_epoch` and `end_epoch` between which it was in force."""

SHAPED = "before warm-up and decay"
_MOST_STRETCHES = 6


def best_mark(run: StoredRun) -> CheckpointRef | None:
    """Where the best weights are. The trials of a script leave no weights."""
    return None if run.info.script else run.marks.get("best")


def best_recipe(run: StoredRun) -> Schedule | None:
    """What leads to the best weights, or None if there are none or they are the starting ones."""
    best = best_mark(run)
    return run.schedule(best) if best and best.step else None


def best_params(run: StoredRun) -> Values:
    """The best weights' rate, and those of their other values that the search has chosen."""
    if run.info.script:
        return tuned_params(run)
    unchosen = never_varied(run).keys() - {"lr"}
    return {name: value for name, value in _best_values(run).items() if name not in unchosen}


def never_varied(run: StoredRun) -> Values:
    """The best weights' values that no branch had otherwise. A replay varies none, by design."""
    if run.study["search"].get("schedule"):
        return {}
    return {n: v for n, v in _best_values(run).items() if len(winners.tried(run, n)) < 2}


def _best_values(run: StoredRun) -> Values:
    """The starting weights trained with nothing, so they have only their variant's values."""
    if not (best := best_mark(run)):
        return {}
    values = run.values_of("best")
    return dict(values) if best.step else run.info.variant_of(values)


def best_path(run: StoredRun) -> dict[str, list[Stretch]]:
    """The course of each value that moved on the way to the best weights."""
    recipe = best_recipe(run)
    paths = paths_of(recipe) if recipe else {}
    return {name: path for name, path in paths.items() if len(path) > 1}


def paths_of(recipe: Schedule) -> dict[str, list[Stretch]]:
    """The course of each value. It is None until a proposer first sets it."""
    per_epoch = recipe.clock.steps_per_epoch
    paths: dict[str, list[Stretch]] = {name: [] for s in recipe.segments for name in s.values}
    for segment, (name, path) in itertools.product(recipe.segments, paths.items()):
        value, start, end = segment.values.get(name), segment.start, segment.end
        if path and path[-1]["value"] == value:
            path[-1]["end_epoch"] = end / per_epoch
        else:
            path.append(
                {"start_epoch": start / per_epoch, "end_epoch": end / per_epoch, "value": value}
            )
    return paths


def path_text(name: str, path: Sequence[Mapping[str, Any]]) -> str:
    """Such as "lr 0.02, then 0.01 from epoch 4". The middle of a long path is left out."""
    first, *later = path
    steps = [f"{brief(each['value'], 3)} from epoch {each['start_epoch']:.4g}" for each in later]
    if len(path) > _MOST_STRETCHES:
        steps[2:-2] = [f"{len(steps) - 4} more changes"]
    return f"{printable(name)} {brief(first['value'], 3)}, then {', '.join(steps)}"


def is_rate_shaped(run: StoredRun) -> bool:
    """Whether a warm-up or a decay multiplied the rate, so that "lr" is not that of every step."""
    if (recipe := best_recipe(run)) is None:
        return False
    return not recipe.clock.envelope.is_flat or any(segment.ramp for segment in recipe.segments)


def origin(run: StoredRun) -> str | None:
    """Where the best weights come from, if the last round's winner would mislead about that."""
    best, path = best_mark(run), winners.lineage(run)
    if best is None:
        return None
    if not best.step:
        return "the start, since no training has beaten it"
    round = run.rounds[best.round - 1]
    outcome = round.outcome(best.branch)
    if round.phase == "probe":
        return f"a probe of {run.schedule(best).segments[0].end} steps, which no round has beaten"
    if not round.survivors:
        return f"branch {best.branch} of round {round.index}, which is not decided yet"
    if outcome.branch.values == path[-1][1].branch.values:
        return None
    if any(each is outcome for _, each in path):
        return f"round {round.index}; later rounds went on with other values, and did no better"
    fate = {"won": "won", "lost": "lost", "pruned": "was pruned in"}.get(outcome.state, "left")
    return (
        f"branch {best.branch}, which {fate} round {round.index}; the search went on with other "
        "values, and did no better"
    )
