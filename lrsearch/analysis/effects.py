"""What each searched dimension did to the score, measured between siblings.

Siblings start from the same weights and see the same batches, so they differ by their values alone.
A round may move several values in one branch. So its scores are fitted by least squares, as a level
for each parent plus a term for each value, and only what the fit can tell apart is reported.
"""

import math
import statistics
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from lrsearch.analysis import winners
from lrsearch.controller.judging import FEWEST_BATCHES
from lrsearch.core.records import Objective, Round, Values
from lrsearch.store.reader import StoredRun

_ROUNDING = 1e-12
"""An effect of this share of the scores is left by the fit's arithmetic, and is none."""


@dataclass(frozen=True)
class Effect:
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
class Importance:
    """A dimension's moves over the whole run: their median size and noise."""

    dimension: str
    size: float
    noise: float | None
    moves: int
    clear: int


@dataclass(frozen=True)
class Sample:
    """A branch's score, and its `losses` by batch. Only those of one `family` can be compared."""

    family: Hashable
    values: Values
    score: float
    losses: tuple[float, ...] = ()


@dataclass(frozen=True)
class Move:
    dimension: str
    reference: Any
    value: Any


def measure_effects(run: StoredRun) -> list[Effect]:
    """The effects in every finished fork. Probes are too short to say what matters later."""
    values: dict[int | None, Values] = {
        o.branch.id: o.branch.values for round in run.rounds for o in round.outcomes
    }
    objective, found = measured_by(run), []
    for round in winners.forks(run):
        winner = round.winner.branch
        found += _in_round(run, round, objective, [values.get(winner.parent, {}), winner.values])
    return found


def measured_by(run: StoredRun) -> Objective:
    """The validation loss, since rounds record its noise; for a task without one, the monitor."""
    results = (result for round in run.rounds for result in round.readings)
    has_loss = any("loss" in scores for result in results for scores in result.valid.values())
    return Objective() if has_loss else run.info.objective


def importances(found: Sequence[Effect]) -> list[Importance]:
    """The dimension whose moves did most comes first. Medians, since a bad move can blow up."""
    ranked = []
    for name in dict.fromkeys(effect.dimension for effect in found):
        own = [effect for effect in found if effect.dimension == name]
        noises = [effect.noise for effect in own if effect.noise is not None]
        size = statistics.median(abs(effect.effect) for effect in own)
        noise = statistics.median(noises) if noises else None
        ranked.append(Importance(name, size, noise, len(own), sum(e.is_clear for e in own)))
    return sorted(ranked, key=lambda importance: -importance.size)


def fit(
    samples: Sequence[Sample], references: Sequence[Values]
) -> Iterator[tuple[Move, float, float | None]]:
    """Each move that the samples can tell from the others, its effect and its standard error.

    Moves are measured from the first of the `references` whose value was tried.
    """
    sizes = Counter(sample.family for sample in samples)
    samples = [sample for sample in samples if sizes[sample.family] > 1]
    families = list(dict.fromkeys(sample.family for sample in samples))
    if not (terms := _terms(samples, references, room=len(samples) - len(families))):
        return
    levels = [[float(sample.family == family) for sample in samples] for family in families]
    design = np.array([*(column for _, column in terms), *levels]).T
    scores = np.array([sample.score for sample in samples])
    inverse = np.linalg.pinv(design, 1e-10)
    fitted, determined = inverse @ scores, (inverse * design.T).sum(axis=1)
    freedom = len(samples) - round(determined.sum())  # that sum is the design's rank
    scatter = math.hypot(*(scores - design @ fitted)) / math.sqrt(freedom) if freedom else None
    noises = _noise_by_batch(samples, inverse)
    is_line = bool(((design > 0) & (design < 1)).any())
    # The scatter also holds interactions. It counts where a straight line may fit badly, or where
    # the batches cannot tell the noise.
    spread = scatter if noises is None or is_line else None
    for place, (move, _) in enumerate(terms):
        if determined[place] > 1 - 1e-6:  # otherwise it is confounded with another term
            errors = [] if spread is None else [spread * math.hypot(*inverse[place])]
            errors += [noises[place]] if noises else []
            is_dust = abs(fitted[place]) < _ROUNDING * abs(scores).max()
            yield move, 0.0 if is_dust else float(fitted[place]), max(errors, default=None)


def _noise_by_batch(samples: Sequence[Sample], inverse: NDArray[Any]) -> list[float] | None:
    """The standard error of each term, from the same fit on each batch's losses alone."""
    lengths = {len(sample.losses) for sample in samples}
    if len(lengths) > 1 or (batches := lengths.pop()) < FEWEST_BATCHES:
        return None
    by_batch = inverse @ np.array([sample.losses for sample in samples])
    return (by_batch.std(axis=1, ddof=1) / math.sqrt(batches)).tolist()


def _terms(
    samples: Sequence[Sample], references: Sequence[Values], room: int
) -> list[tuple[Move, list[float]]]:
    """A term for each value that was tried. If there is no `room` for so many, as when a sampler
    draws new numbers for each branch, a straight line stands for a dimension's numbers."""
    names = dict.fromkeys(name for sample in samples for name in sample.values)
    columns: dict[str, list[Any]] = {
        name: [sample.values.get(name) for sample in samples] for name in names
    }
    tried = {name: winners.distinct(column) for name, column in columns.items()}
    has_room = sum(len(values) - 1 for values in tried.values()) <= room
    terms = []
    for name, column in columns.items():
        if not has_room and len(tried[name]) > 2 and all(map(winners.is_number, column)):
            low, high = min(column), max(column)
            line = np.log(column) if low > 0 else np.array(column, dtype=float)
            terms.append((Move(name, low, high), list((line - line.min()) / np.ptp(line))))
            continue
        known = (each[name] for each in references if name in each and each[name] in tried[name])
        reference = next(known, tried[name][0])
        terms += [
            (Move(name, reference, value), [float(own == value) for own in column])
            for value in tried[name]
            if value != reference
        ]
    return terms


def _in_round(
    run: StoredRun, round: Round, objective: Objective, references: Sequence[Values]
) -> list[Effect]:
    """Pruned branches have no final score, and leaving them out would hide the bad moves. So each
    dimension is measured where most moves and branches can be, and there as late as possible."""
    chosen: dict[str, list[Effect]] = {}
    widest: dict[str, tuple[int, int]] = {}
    winning = run.info.variant_of(round.winner.branch.values)
    for (step, _is_whole), scored in sorted(_comparisons(run, round, objective).items()):
        epoch = step / run.info.clock.steps_per_epoch
        found = defaultdict(list)
        # A rate that suits one architecture says nothing of another, so only the winner's counts.
        own = [each for each in scored if run.info.variant_of(each.values) == winning]
        for samples in (_variants(run, scored, objective), own):
            for move, size, error in fit(samples, references):
                effect = Effect(
                    move.dimension, round.index, epoch, move.reference, move.value, size, error
                )
                found[move.dimension].append(effect)
        for name, moves in found.items():
            if (width := (len(moves), len(scored))) >= widest.get(name, (0, 0)):
                chosen[name], widest[name] = moves, width
    return [effect for moves in chosen.values() for effect in moves]


def _comparisons(
    run: StoredRun, round: Round, objective: Objective
) -> dict[tuple[int, bool], list[Sample]]:
    """The scores at each step where some branch ended, and whether they are on all the data."""
    branches = {outcome.branch.id: outcome.branch for outcome in round.outcomes}
    ends = {round.start + outcome.steps for outcome in round.outcomes} - {round.start}
    kind, found = run.study["search"].get("score", "raw"), defaultdict(list)
    for result in round.readings:
        score = objective.value(result, kind) if kind in result.valid else None
        if result.step in ends and not result.fault and score is not None:
            branch, losses = branches[result.branch], result.batch_losses.get(kind, ())
            found[result.step, not result.partial].append(
                Sample(branch.parent, branch.values, score, losses)
            )
    return found


def _variants(run: StoredRun, samples: Sequence[Sample], objective: Objective) -> list[Sample]:
    """Each variant has a rate of its own, so it is represented by its best branch."""
    best: dict[str, Sample] = {}
    for sample in sorted(samples, key=lambda sample: objective.badness(sample.score)):
        variant = run.info.variant_of(sample.values)
        best.setdefault(repr(variant), replace(sample, family=None, values=variant))
    return list(best.values())
