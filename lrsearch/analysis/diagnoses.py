"""What went wrong in a search, in plain words, and which setting to change.

A warning that healthy runs also get teaches people to skip warnings. So each rule asks for a
pattern that lasts and that matters, and one odd round is never enough.
"""

import itertools
import statistics
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from lrsearch.analysis import winners
from lrsearch.analysis.winners import CurvePoint
from lrsearch.config.resolved import needs_python
from lrsearch.core.records import Round, Values
from lrsearch.core.words import is_number, printable
from lrsearch.store.reader import StoredRun

LEARNED_NOTHING = ("never improved", "stalled")
"""The diagnoses that are shown before anything else."""
EXTEND = "lrsearch extend DIR"
"""A summary is the same wherever its folder is, so only the terminal puts in the real one."""

_COLLAPSE = 30
"""A rate this many times under its peak has collapsed, unless the run is in its last quarter."""
_ZIGZAGS = 10
"""On a curve of pure noise, this many median zigzags are about three standard deviations."""

Curve = Sequence[CurvePoint]


@dataclass(frozen=True)
class Diagnosis:
    """`name` is for programs to match on. `setting` is the study key that `advice` is about."""

    name: str
    finding: str
    advice: str
    setting: str


def diagnose(run: StoredRun) -> list[Diagnosis]:
    if run.info.script or not winners.is_validated(run):
        return []
    curve = winners.learning_curve(run)
    # After any of these, other advice would be beside the point.
    if found := [*_never_improved(run), *_flat_monitor(run, curve), *_stalled(run, curve)]:
        return found[:1]
    collapse, overfitting = list(_collapse(run)), list(_overfitting(run, curve))
    # Either of these makes the lowest rate win, and wider gammas would cure neither.
    edges = _edges(run, is_fall_explained=bool(collapse or overfitting))
    noise = [] if collapse else _noise(run)  # branches that no longer learn cannot differ
    search = [*collapse, *_bounds(run), *_unsettled(run), *edges, *noise]
    return [*(search if winners.contests(run) else []), *overfitting, *_improving(run, curve)]


def _never_improved(run: StoredRun) -> Iterator[Diagnosis]:
    best = run.marks.get("best")
    if best and not best.step and run.progress.status == "finished":
        yield Diagnosis(
            "never improved",
            f"Training never beat the starting weights ({printable(run.info.objective.monitor)} "
            f"{best.value:.4g}), so those are the result.",
            "Check that the training and validation data belong together and that the loss reaches "
            "the weights. If the model needs long to get going, raise epochs or search.budget.",
            "epochs",
        )


def _flat_monitor(run: StoredRun, curve: Curve) -> Iterator[Diagnosis]:
    objective = run.info.objective
    results = (result for round in run.rounds for result in round.readings if result.step)
    values = {objective.value(result, kind) for result in results for kind in result.valid}
    if len(curve) > 1 and len(values - {None}) == 1 and objective.monitor != "valid_loss":
        yield Diagnosis(
            "flat monitor",
            f"{printable(objective.monitor)} was {curve[0].value:.4g} at every validation, so it "
            "could not tell any weights apart. The validation loss decided in its place.",
            "Check the metric, or set monitor to another.",
            "monitor",
        )


def _stalled(run: StoredRun, curve: Curve) -> Iterator[Diagnosis]:
    """A model at chance may beat its start by a hair, or by as much as its first steps gain."""
    losses, start = _column(curve, "valid_loss"), winners.untrained(run, "valid_loss")
    is_over = run.progress.status == "finished"
    if not (losses and is_over) or start is None or run.rounds[0].is_outdated:
        return
    best, first, fits = min(losses), run.rounds[0], _column(curve[1:], "train_loss")
    is_level = len(fits) > 1 and max(fits) - min(fits) < 0.01 * abs(min(fits))
    probed = first.winner.score if first.phase == "probe" and is_level else None
    # The best of many scores is flattered by the noise, so twice the noise is not enough here.
    if abs(start - best) < max(0.005 * abs(start), min(3 * _noise_of_gain(run), 0.1 * abs(start))):
        finding = (
            f"The model learned next to nothing: the validation loss went from {start:.4g} to "
            f"{best:.4g}."
        )
    elif probed is not None and abs(probed - best) < 0.005 * abs(best):
        finding = (
            f"The whole run got no further than a probe of {first.end} steps. Unless the task is "
            "that easy, the model is stuck and has learned nothing."
        )
    else:
        return
    advice = (
        "Check that the inputs and targets belong together, and the model's initialization. If the "
        "model needs long to get going, raise epochs, or set the optimizer to auto."
    )
    yield Diagnosis("stalled", finding, advice, "epochs")


def _noise_of_gain(run: StoredRun) -> float:
    """The standard error of a winner's gain over the starting weights, or 0 if it is unknown."""
    starts = {r.partial: r.batch_losses for r in run.rounds[0].readings if not r.step}
    for round in reversed(winners.contests(run)):
        for result in (r for r in round.readings if r.step and r.branch == round.survivors[0]):
            for kind, after in result.batch_losses.items():
                before, count = starts.get(result.partial, {}).get(kind, ()), len(after)
                if 2 < count <= len(before):  # a round's record pools its batches in this way
                    gains = (statistics.fmean(before[n::count]) - after[n] for n in range(count))
                    return statistics.stdev(gains) / count**0.5
    return 0.0


def _collapse(run: StoredRun) -> Iterator[Diagnosis]:
    path = [(round.start, outcome.branch.lr) for round, outcome in winners.lineage(run)]
    peak = max((lr for _, lr in path), default=0.0)
    low = list(itertools.takewhile(lambda pair: pair[1] * _COLLAPSE <= peak, reversed(path)))
    if not low or (since := low[-1][0]) > 0.75 * run.clock.total:
        return
    finding = (
        f"The rate collapsed from {peak:.3g} to {path[-1][1]:.3g}, and has been under "
        f"1/{_COLLAPSE} of its peak since epoch {run.clock.epoch_of(since + 1)}. A lower rate "
        "looks better after a short round, even if a higher one would end better."
    )
    advice, setting = "Lengthen search.horizon, or raise search.min_lr.", "search.horizon"
    if run.info.strategy == "greedy":
        advice, setting = "Set search.strategy to lookahead.", "search.strategy"
    yield Diagnosis("collapse", finding, advice, setting)


def _bounds(run: StoredRun) -> Iterator[Diagnosis]:
    forks = winners.forks(run)
    rounds = forks if len(forks) > 1 else [round for round, _ in winners.lineage(run)]
    for name, limits in run.info.bounds.items():
        last = [round.winner.branch.values.get(name) for round in rounds[-2:]]
        for side, verb, limit in zip(("low", "high"), ("Lower", "Raise"), limits, strict=True):
            # Zero is where a setting such as weight decay is off: there is nothing beyond it.
            if limit and last == [limit, limit]:
                setting = f"search.space.{name}.{side}"
                if name == "lr" and _dimension(run, name).get(side) is None:
                    setting = "search.min_lr" if side == "low" else "search.max_lr"
                finding = (
                    f"The search ended at the {side}est {printable(name)} allowed, {limit:.3g}, "
                    "so a better one may lie beyond it."
                )
                yield Diagnosis("bound", finding, f"{verb} {printable(setting)}.", setting)


def _unsettled(run: StoredRun) -> Iterator[Diagnosis]:
    for round in winners.forks(run)[-1:]:
        winner, branches = round.winner.branch, (outcome.branch for outcome in round.outcomes)
        rates = [b.lr for b in branches if b.values | {"lr": winner.lr} == winner.values]
        if round.is_open and len(rates) > 1 and winner.lr in (min(rates), max(rates)):
            yield Diagnosis(
                "unsettled",
                f"The budget ran out before the rate was settled: {winner.lr:.3g} won, and no "
                f"{'lower' if winner.lr == min(rates) else 'higher'} rate was tried.",
                f"Raise search.budget, or start nearer to {winner.lr:.3g}.",
                "search.budget",
            )


def _edges(run: StoredRun, is_fall_explained: bool) -> Iterator[Diagnosis]:
    forks, values = winners.forks(run), winners.values_by_branch(run)
    needed = min(8, max(3, len(forks) // 3))
    for name in run.info.bounds:
        if name != "lr" and not _dimension(run, name).get("gammas"):
            continue
        wanted = ("high",) if name == "lr" and is_fall_explained else ("high", "low")
        groups = itertools.groupby(forks, lambda round: _side(round, name, values))  # noqa: B023
        streaks = [(side, list(rounds)) for side, rounds in groups if side in wanted]
        side, streak = max(streaks, key=lambda pair: len(pair[1]), default=("", []))
        # Coin tosses make streaks too: most of these wins must be more than noise.
        if len(streak) < needed or sum(winners.is_clear(r) is False for r in streak) > needed // 2:
            continue
        setting = f"search.space.{name}.gammas" if _dimension(run, name) else "search.gammas"
        reached = streak[-1].winner.branch.values[name]
        yield Diagnosis(
            "edge",
            f"The {side}est {printable(name)} that was tried won in each of rounds "
            f"{streak[0].index} to {streak[-1].index}, so the search could not move fast enough.",
            f"Widen {printable(setting)}, or start nearer to {reached:.3g}.",
            setting,
        )


def _side(round: Round, name: str, values: dict[int | None, Values]) -> str:
    """Which way the winner moved, "high" or "low", if no branch of its parent moved further."""
    winner = round.winner.branch
    own, before = winner.values.get(name), values.get(winner.parent, {}).get(name)
    tried = [o.branch.values.get(name) for o in round.outcomes if o.branch.parent == winner.parent]
    numbers: list[float] = [value for value in (before, *tried) if is_number(value)]
    if own == before or len(set(numbers)) < 2:
        return ""
    return "high" if own == max(numbers) else "low" if own == min(numbers) else ""


def _noise(run: StoredRun) -> Iterator[Diagnosis]:
    """A tie does no harm if the parent's rate is kept, so only moves count."""
    forks = winners.forks(run)
    moves = [r for r in forks if winners.is_clear(r) is False and r.winner.branch.gamma != 1]
    if len(moves) >= max(4, len(forks) / 3):
        yield Diagnosis(
            "noise",
            f"In {len(moves)} of {len(forks)} rounds the rate changed for a lead that was smaller "
            "than the noise of the validation data, so chance has steered it.",
            "Widen search.gammas, lengthen search.horizon, or validate on more data.",
            "search.gammas",
        )


def _overfitting(run: StoredRun, curve: Curve) -> Iterator[Diagnosis]:
    if not (smooth := _smoothed(curve, reach=min(3, 1 + len(curve) // 20))):
        return
    best, best_of_late = _best(run, smooth), _best(run, smooth[len(smooth) * 3 // 4 :])
    of_error, of_progress = _shares(run, curve, best, abs(best_of_late.value - best.value))
    at_best, losses = best.scores.get("train_loss"), _column(curve, "train_loss")
    fits_better = at_best is not None and statistics.median(losses[-3:]) < at_best
    if of_error >= 0.1 and of_progress >= 0.04 and fits_better:
        yield Diagnosis(
            "overfitting",
            f"The model overfits: after epoch {run.clock.epoch_of(best.step)} the training loss "
            f"went on falling, while {printable(run.info.objective.monitor)} went from "
            f"{best.value:.4g} to {smooth[-1].value:.4g}. The best weights were kept.",
            "Raise optimizer.weight_decay, add augmentation, or set search.patience.",
            "optimizer.weight_decay",
        )


def _improving(run: StoredRun, curve: Curve) -> Iterator[Diagnosis]:
    clock, objective = run.clock, run.info.objective
    early = [point for point in curve if point.step <= 0.75 * clock.total]
    last_epoch_end = clock.total - (clock.steps_per_epoch if run.info.is_open_ended else 0)
    if not early or curve[-1].step < last_epoch_end or _best(run, curve).step <= 0.9 * clock.total:
        return
    before, last = _best(run, early), curve[-1]
    gain = objective.badness(before.value) - objective.badness(last.value)
    of_error, of_progress = _shares(run, curve, before, gain)
    if (of_error >= 0.1 and of_progress >= 0.02) or (of_error >= 0.01 and of_progress >= 0.06):
        setting, epochs = "search.budget" if run.info.is_open_ended else "epochs", 2 * clock.epochs
        how = f"{EXTEND} --epochs {epochs}"
        if needs_python(run.study):
            how = f"lrsearch.extend(result, epochs={epochs})"
        advice = f"Raise {setting} in a new run, or go on with this one: {how}"
        if run.study["search"].get("schedule"):  # there is no search to go on with
            advice = f"Raise epochs, say to {epochs}."
        finding = (
            f"The model was still improving at the end: {printable(objective.monitor)} went from "
            f"{before.value:.4g} to {last.value:.4g} in the last part of the run."
        )
        yield Diagnosis("improving", finding, advice, setting)


def _column(curve: Curve, name: str) -> list[float]:
    return [point.scores[name] for point in curve if name in point.scores]


def _best(run: StoredRun, points: Curve) -> CurvePoint:
    return min(points, key=lambda point: run.info.objective.badness(point.value))


def _smoothed(curve: Curve, reach: int = 1) -> list[CurvePoint]:
    """A running median, so that no lucky or unlucky epoch makes a case."""
    windows = (curve[at - reach : at + reach + 1] for at in range(reach, len(curve) - reach))
    return [sorted(window, key=lambda point: point.value)[reach] for window in windows]


def _shares(run: StoredRun, curve: Curve, at: CurvePoint, gap: float) -> tuple[float, float]:
    """`gap` as a share of the error left `at` a point, and of the progress made up to it.

    The first alone makes much of changes near zero, and the second alone of a run that never moved.
    A gap that the curve's own zigzag could explain counts for nothing.
    """
    pairs = zip(curve[1:], _smoothed(curve), strict=False)
    zigzag = [abs(point.value - smooth.value) for point, smooth in pairs]
    if len(zigzag) > 3 and gap < _ZIGZAGS * statistics.median(zigzag):
        return 0.0, 0.0
    objective = run.info.objective
    is_share = objective.direction == "max" and 0 <= at.value <= 1
    error = 1 - at.value if is_share else abs(at.value)
    first = winners.untrained(run, objective.monitor)
    progress = abs((curve[0].value if first is None else first) - at.value)
    return gap / max(error, 1e-12), gap / max(progress, 1e-12)


def _dimension(run: StoredRun, name: str) -> Values:
    """What the study's space says of a dimension."""
    space = run.study["search"].get("space")
    found = space.get(name) if isinstance(space, dict) else None
    return found if isinstance(found, dict) else {}
