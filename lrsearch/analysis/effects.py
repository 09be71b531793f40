"""What each searched value did to the score, measured between branches of one parent.

Those start from the same weights and see the same batches, so they differ by their values alone.
A round may move several values in one branch. So its scores are fitted by least squares, as a level
for each parent plus a term for each value, and only what the fit can tell apart is reported.
"""

import math
import statistics
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from lrsearch.analysis import winners
from lrsearch.core.records import Objective, Round, Values
from lrsearch.core.words import distinct, is_number
from lrsearch.store.reader import StoredRun

_FEWEST = 3
"""A standard error needs so many validation batches, or so many degrees of freedom."""
_ROUNDING = 1e-12
"""An effect of this share of the scores is left by the fit's arithmetic, and is none."""


class Effect(NamedTuple):
    """With `value` in place of `reference`, the score at `epoch` was higher by `effect`.

    `noise` is the standard error of that, or None if nothing measures it.
    """

    dimension: str
    round: int
    epoch: float
    reference: Any
    value: Any
    effect: float
    noise: float | None

    @property
    def is_clear(self) -> bool:
        return self.noise is not None and abs(self.effect) > 2 * self.noise


@dataclass(frozen=True)
class ScoredBranch:
    """A branch's score, and its `losses` by batch. Only those of one `family` can be compared."""

    family: Hashable
    values: Values
    score: float
    losses: tuple[float, ...] = ()


def measure_effects(run: StoredRun) -> list[Effect]:
    """The effects in every fork. Without one, those of the last and longest probes or trials."""
    objective, values = measured_by(run), winners.values_by_branch(run)
    return [
        effect
        for round in winners.forks(run) or winners.contests(run)[-1:]
        for effect in _in_round(run, round, objective, values.get(round.winner.branch.parent, {}))
    ]


def measured_by(run: StoredRun) -> Objective:
    """The validation loss, since rounds record its noise. Without one, the monitor."""
    results = (result for round in run.rounds for result in round.readings)
    has_loss = any("loss" in scores for result in results for scores in result.valid.values())
    return Objective() if has_loss and not run.info.script else run.info.objective


def when(run: StoredRun, effect: Effect) -> str:
    """Where an effect was measured. Early in a run, a high rate looks better than it will end."""
    step = effect.epoch * run.clock.steps_per_epoch
    return f"at step {step:.0f}" if run.info.script else f"at epoch {effect.epoch:.3g}"


def by_dimension(effects: Sequence[Effect]) -> dict[str, list[list[Effect]]]:
    """Each dimension's effects, round by round. The one with the largest median effect is first."""
    found: dict[str, dict[int, list[Effect]]] = defaultdict(lambda: defaultdict(list))
    for effect in effects:
        found[effect.dimension][effect.round].append(effect)

    def size(name: str) -> float:
        return statistics.median(abs(each.effect) for each in effects if each.dimension == name)

    return {name: list(found[name].values()) for name in sorted(found, key=size, reverse=True)}


def fit(branches: Sequence[ScoredBranch], references: Sequence[Values]) -> Iterator[Effect]:
    """The effects that these scores can tell apart, with no round or epoch yet.

    Each is measured from the first of the `references` whose value was tried.
    """
    sizes = Counter(branch.family for branch in branches)
    branches = [branch for branch in branches if sizes[branch.family] > 1]
    families = distinct(branch.family for branch in branches)
    names = dict.fromkeys(name for branch in branches for name in branch.values)
    columns = {name: [branch.values.get(name) for branch in branches] for name in names}
    levels = _grouped(columns, room=len(branches) - len(families))
    moves = []
    for name, own in levels.items():
        known = (each[name] for each in references if name in each and each[name] in columns[name])
        reference = own[columns[name].index(next(known, columns[name][0]))]
        moves += [(name, reference, value) for value in distinct(own) if value != reference]
    if not moves:
        return
    terms = [[level == value for level in levels[name]] for name, _, value in moves]
    terms += [[branch.family == family for branch in branches] for family in families]
    design, scores = np.array(terms, float).T, np.array([branch.score for branch in branches])
    inverse = np.linalg.pinv(design, 1e-10)
    fitted, determined = inverse @ scores, (inverse * design.T).sum(axis=1)
    freedom = len(branches) - round(determined.sum())  # that sum is the design's rank

    errors = []
    lengths = {len(branch.losses) for branch in branches}
    if len(lengths) == 1 and (batches := lengths.pop()) >= _FEWEST:
        by_batch = inverse @ np.array([branch.losses for branch in branches])
        errors.append(by_batch.std(axis=1, ddof=1) / math.sqrt(batches))
    # The scatter around the fit also holds interactions, so it counts only where the batches do not
    # tell the noise, or where grouping has hidden how the branches differ.
    if not errors or levels != columns:
        scatter = np.linalg.norm(scores - design @ fitted) / math.sqrt(max(freedom, 1))
        errors = [*errors, scatter * np.linalg.norm(inverse, axis=1)] if freedom >= _FEWEST else []
    for place, (name, reference, value) in enumerate(moves):
        if determined[place] > 1 - 1e-6:  # otherwise it always came together with another move
            size = (
                float(fitted[place]) if abs(fitted[place]) > _ROUNDING * max(abs(scores)) else 0.0
            )
            noise = max((float(each[place]) for each in errors), default=None)
            yield Effect(name, 0, 0.0, reference, value, size, noise)


def _grouped(columns: dict[str, list[Any]], room: int) -> dict[str, list[Any]]:
    """The same columns, unless there is no `room` for a term for each value, as under a sampler.

    Numbers are then sorted into thirds or halves, and the middle one of each stands for the others.
    """
    tried = {name: distinct(column) for name, column in columns.items()}
    if sum(len(values) - 1 for values in tried.values()) <= room:
        return columns
    count = 3 if sum(min(len(values) - 1, 2) for values in tried.values()) + _FEWEST <= room else 2
    grouped = dict(columns)
    for name, values in tried.items():
        if len(values) > count and all(map(is_number, values)):
            parts = [part.tolist() for part in np.array_split(sorted(values), count)]
            middles = {value: statistics.median_low(part) for part in parts for value in part}
            grouped[name] = [middles[value] for value in columns[name]]
    return grouped


def _in_round(run: StoredRun, round: Round, objective: Objective, parent: Values) -> list[Effect]:
    """Pruned branches have no final score, and leaving them out would hide the bad moves. So each
    dimension is measured where most moves and branches can be, and there as late as possible."""
    info, winner = run.info, round.winner.branch.values
    chosen: dict[str, tuple[tuple[int, int], list[Effect]]] = {}
    for (step, _is_whole), scored in sorted(_scores_at_ends(run, round, objective).items()):
        # Each variant has a rate of its own, so its best branch stands for it. A rate that suits
        # one architecture says nothing of another, so the other values count only in the winner's.
        variants: dict[str, ScoredBranch] = {}
        for each in sorted(scored, key=lambda each: objective.badness(each.score)):
            variant = info.variant_of(each.values)
            variants.setdefault(repr(variant), replace(each, family=None, values=variant))
        own = [each for each in scored if info.variant_of(each.values) == info.variant_of(winner)]
        epoch, found = step / info.clock.steps_per_epoch, defaultdict(list)
        for effect in (*fit([*variants.values()], [parent, winner]), *fit(own, [parent, winner])):
            found[effect.dimension].append(effect._replace(round=round.index, epoch=epoch))
        for name, moves in found.items():
            if name not in chosen or (len(moves), len(scored)) >= chosen[name][0]:
                chosen[name] = (len(moves), len(scored)), moves
    return [effect for _, moves in chosen.values() for effect in moves]


def _scores_at_ends(
    run: StoredRun, round: Round, objective: Objective
) -> dict[tuple[int, bool], list[ScoredBranch]]:
    """The scores at each step where some branch ended, and whether they are on all the data."""
    branches = {outcome.branch.id: outcome.branch for outcome in round.outcomes}
    ends = {round.start + outcome.steps for outcome in round.outcomes} - {round.start}
    kind, found = run.study["search"].get("score", "raw"), defaultdict(list)
    for result in round.readings:
        score = objective.value(result, kind) if kind in result.valid else None
        if result.step in ends and not result.fault and score is not None:
            branch = branches[result.branch]
            losses = result.batch_losses.get(kind, ()) if objective == Objective() else ()
            scored = ScoredBranch(branch.parent, branch.values, score, losses)
            found[result.step, not result.partial].append(scored)
    return found
