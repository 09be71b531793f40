"""What went wrong in a search, in plain words, and which setting to change.

A warning that healthy runs also get teaches people to skip warnings. So each rule asks for a
pattern that lasts and that matters, and one odd round is never enough.
"""

import itertools
import math
import statistics
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from lrsearch.analysis import winners
from lrsearch.analysis.winners import CurvePoint
from lrsearch.config.resolved import needs_python
from lrsearch.core.records import Round, Values
from lrsearch.core.words import printable
from lrsearch.store.reader import StoredRun

LEARNED_NOTHING = ("never improved", "stalled")
"""The diagnoses that are shown before anything else."""
EXTEND = "lrsearch extend DIR"
"""A summary is the same wherever its folder is, so only the terminal puts in the real one."""

_FEWEST_FORKS = 3
_MANY_FORKS = 6
_LONG_STREAK = 8
_COLLAPSE = 30
"""A rate this many times under its peak has collapsed, unless the run is in its last quarter."""
_ZIGZAGS = 10
"""On a curve of pure noise, this many median zigzags are about three standard deviations."""
_NEGLIGIBLE = 1e-3
"""A relative gap in loss that means nothing, however steady it is from batch to batch."""


@dataclass(frozen=True)
class Diagnosis:
    """`name` is for programs to match on. `setting` is the study key that `advice` is about."""

    name: str
    finding: str
    advice: str
    setting: str


def diagnose(run: StoredRun) -> list[Diagnosis]:
    if not winners.is_validated(run):
        return []
    curve = list(winners.learning_curve(run))
    overfitting, improving = list(_overfitting(run, curve)), list(_still_improving(run, curve))
    if run.info.strategy == "fixed":  # it made no choice that could have been wrong
        return [*overfitting, *improving]
    # After any of these, other advice would be beside the point.
    if found := [*_never_improved(run), *_flat_monitor(run, curve), *_stalled(run, curve)]:
        return found[:1]
    collapse = list(_collapse(run))
    # Either of these makes the lowest rate win, and wider gammas would cure neither.
    edges = _edges(run, is_fall_explained=bool(collapse or overfitting))
    noise = [] if collapse else _noise(run)  # siblings that no longer learn cannot differ
    return [*collapse, *_bounds(run), *_unsettled(run), *edges, *noise, *overfitting, *improving]


def _never_improved(run: StoredRun) -> Iterator[Diagnosis]:
    best = run.marks.get("best")
    if best and not best.step and run.progress.status == "finished":
        finding = (
            f"Training never beat the starting weights ({printable(run.info.objective.monitor)} "
            f"{best.value:.4g}), so those are the result."
        )
        advice = (
            "Check that the training and validation data belong together and that the loss reaches "
            "the weights. If the model needs long to get going, raise epochs or search.budget."
        )
        yield Diagnosis("never improved", finding, advice, "epochs")


def _flat_monitor(run: StoredRun, curve: Sequence[CurvePoint]) -> Iterator[Diagnosis]:
    objective = run.info.objective
    results = (result for round in run.rounds for result in round.readings if result.step)
    values = {objective.value(result, kind) for result in results for kind in result.valid}
    if len(curve) > 1 and len(values - {None}) == 1 and objective.monitor != "valid_loss":
        finding = (
            f"{printable(objective.monitor)} was {curve[0].value:.4g} at every validation, so it "
            "could not tell any weights apart. The validation loss decided in its place."
        )
        yield Diagnosis(
            "flat monitor", finding, "Check the metric, or set monitor to another.", "monitor"
        )


def _stalled(run: StoredRun, curve: Sequence[CurvePoint]) -> Iterator[Diagnosis]:
    """A model at chance may beat its start by a hair, or by as much as its first steps gain."""
    losses = [point.scores["valid_loss"] for point in curve if "valid_loss" in point.scores]
    if not losses or run.progress.status != "finished":
        return
    best, first, start = min(losses), run.rounds[0], winners.untrained(run, "valid_loss")
    if start is None or first.is_outdated:
        return
    hair = 5 * _NEGLIGIBLE * abs(best)
    fits = [point.scores["train_loss"] for point in curve[1:] if "train_loss" in point.scores]
    is_level = len(fits) > 1 and max(fits) - min(fits) < 10 * _NEGLIGIBLE * abs(min(fits))
    probed = first.winner.score if first.phase == "probe" else None
    if abs(start - best) < hair:
        finding = (
            f"The search learned next to nothing: the validation loss went from {start:.4g} to "
            f"{best:.4g}."
        )
    elif probed is not None and is_level and abs(probed - best) < hair:
        finding = (
            f"The whole run got no further than a probe of {first.end} steps. "
            "Unless the task is that easy, the model is stuck on a plateau and has learned nothing."
        )
    else:
        return
    advice = "Raise epochs, try the optimizer auto, or check the model's initialization."
    yield Diagnosis("stalled", finding, advice, "epochs")


def _collapse(run: StoredRun) -> Iterator[Diagnosis]:
    clock, path = run.clock, winners.lineage(run)
    rates = [outcome.branch.lr for _, outcome in path]
    peak = max(rates, default=0.0)
    low = list(itertools.takewhile(lambda pair: pair[1].branch.lr * _COLLAPSE <= peak, path[::-1]))
    if not low or (since := low[-1][0].start) > 0.75 * clock.total:
        return
    finding = (
        f"The rate collapsed from {peak:.3g} to {rates[-1]:.3g}, and has been under "
        f"1/{_COLLAPSE} of its peak since epoch {clock.epoch_of(since + 1)}. In a short round a "
        "lower rate wins by removing noise, though a higher one would pay later."
    )
    if run.info.strategy == "greedy":
        advice, setting = "Set search.strategy to lookahead.", "search.strategy"
    else:
        advice, setting = "Lengthen search.horizon, or raise search.min_lr.", "search.horizon"
    yield Diagnosis("collapse", finding, advice, setting)


def _bounds(run: StoredRun) -> Iterator[Diagnosis]:
    forks = winners.forks(run)
    rounds = forks if len(forks) > 1 else [round for round, _ in winners.lineage(run)]
    last = [round.winner.branch.values for round in rounds[-2:]]
    for name, limits in run.info.bounds.items():
        for side, verb, limit in zip(("low", "high"), ("Lower", "Raise"), limits, strict=True):
            # Zero is where a setting such as weight decay is off: there is nothing beyond it.
            if not limit or len(last) < 2 or any(values.get(name) != limit for values in last):
                continue
            setting = f"search.space.{name}.{side}"
            if name == "lr" and _dimension(run, name).get(side) is None:
                setting = "search.min_lr" if side == "low" else "search.max_lr"
            finding = (
                f"The last winners sit at the {side}est {printable(name)} allowed, {limit:.3g}, "
                "so a better one may lie beyond it."
            )
            yield Diagnosis("bound", finding, f"{verb} {printable(setting)}.", setting)


def _unsettled(run: StoredRun) -> Iterator[Diagnosis]:
    for round in winners.forks(run)[-1:]:
        branch = round.winner.branch
        alike = (
            o.branch
            for o in round.outcomes
            if o.branch.values | {"lr": 0} == branch.values | {"lr": 0}
        )
        rates = [each.lr for each in alike]
        if round.is_open and len(rates) > 1 and branch.lr in (min(rates), max(rates)):
            finding = (
                f"The budget ran out before the rate was settled: {branch.lr:.3g}, which won, was "
                f"the {'lowest' if branch.lr == min(rates) else 'highest'} that was tried."
            )
            advice = f"Raise search.budget, or start nearer to {branch.lr:.3g}."
            yield Diagnosis("unsettled", finding, advice, "search.budget")


def _edges(run: StoredRun, is_fall_explained: bool) -> Iterator[Diagnosis]:
    if run.info.strategy == "pbt":
        return
    forks = winners.forks(run)
    needed = min(_LONG_STREAK, max(_FEWEST_FORKS, len(forks) // 3))
    probes = winners.bracket(run)
    # Short probes favour a high rate, so the first few forks often correct them downwards.
    is_fall_expected = is_fall_explained or (probes and len(forks) < _MANY_FORKS)
    values: dict[int | None, Values] = {
        o.branch.id: o.branch.values for round in run.rounds for o in round.outcomes
    }
    for first in (round.winner.branch for round in forks[:1]):
        values[None] = run.info.start | {"lr": first.lr / first.gamma}
    for name in run.info.bounds:
        if name != "lr" and not _dimension(run, name).get("gammas"):
            continue
        sides = [(_side(r, name, values[r.winner.branch.parent]), r) for r in forks]
        groups = itertools.groupby(sides, lambda pair: pair[0])
        wanted = ("high",) if name == "lr" and is_fall_expected else ("high", "low")
        streaks = [(side, [r for _, r in pairs]) for side, pairs in groups if side in wanted]
        side, streak = max(streaks, key=lambda pair: len(pair[1]), default=("", []))
        # Coin tosses make streaks too: most of these wins must be more than noise.
        if len(streak) < needed or sum(winners.is_clear(r) is False for r in streak) > needed // 2:
            continue
        setting = f"search.space.{name}.gammas" if _dimension(run, name) else "search.gammas"
        finding = (
            f"The {side}est {printable(name)} on offer won {len(streak)} forks in a row (rounds "
            f"{streak[0].index} to {streak[-1].index}), so the search could not move fast enough."
        )
        reached = streak[-1].winner.branch.values[name]
        start = "" if probes and name == "lr" else f", or start nearer to {reached:.3g}"
        advice = f"Widen {printable(setting)}{start}."
        yield Diagnosis("edge", finding, advice, setting)


def _side(round: Round, name: str, before: Values) -> str:
    """Which way the winner moved, "high" or "low", if no sibling moved further."""
    winner = round.winner.branch
    values = [o.branch.values.get(name) for o in round.outcomes if o.branch.parent == winner.parent]
    numbers = [v for v in (before.get(name), *values) if isinstance(v, int | float)]
    if len(numbers) <= len(values) or math.isclose(own := winner.values[name], before[name]):
        return ""
    return "high" if own == max(numbers) else "low" if own == min(numbers) else ""


def _noise(run: StoredRun) -> Iterator[Diagnosis]:
    measured = [round for round in winners.forks(run) if winners.is_clear(round) is not None]
    ties = [round for round in measured if not winners.is_clear(round) or _is_negligible(round)]
    # Among siblings that are truly equal, one fork in four looks clear by chance.
    needed = len(measured) if len(measured) < _MANY_FORKS else len(measured) * 2 / 3
    if len(ties) < max(needed, _FEWEST_FORKS):
        return
    # Probes that found a good rate leave the first few forks on the flat top around it.
    probes = winners.bracket(run)
    is_settled = probes and winners.is_clear(probes, errors=2) and len(measured) < _MANY_FORKS
    if is_settled and not all(map(_is_negligible, ties)):
        return
    finding = (
        f"In {len(ties)} of {len(measured)} forks the two best siblings differed by less than the "
        "validation noise, so chance picked those winners."
    )
    advice = "Widen search.gammas, lengthen search.horizon, or validate on more data."
    yield Diagnosis("noise", finding, advice, "search.gammas")


def _is_negligible(round: Round) -> bool:
    own = [result for result in round.readings if result.branch == round.survivors[0]]
    loss = own[-1].columns("raw").get("valid_loss", 0.0) if own else 0.0
    return abs(round.margin or 0.0) < _NEGLIGIBLE * abs(loss)


def _overfitting(run: StoredRun, curve: Sequence[CurvePoint]) -> Iterator[Diagnosis]:
    objective = run.info.objective
    if not (smooth := _smoothed(curve, reach=min(3, 1 + len(curve) // 20))):
        return
    best, last = _best(run, smooth), smooth[-1]
    best_of_late = _best(run, smooth[len(smooth) * 3 // 4 :])
    of_error, of_progress = _shares(run, curve, best, abs(best_of_late.value - best.value))
    losses = [p.scores["train_loss"] for p in curve if "train_loss" in p.scores]
    at_best = best.scores.get("train_loss")
    fits_better = at_best is not None and statistics.median(losses[-3:]) < at_best
    if of_error >= 0.1 and of_progress >= 0.04 and fits_better:
        finding = (
            f"The model overfits: after epoch {run.info.clock.epoch_of(best.step)} the training "
            f"loss went on falling, while {printable(objective.monitor)} went from "
            f"{best.value:.4g} to {last.value:.4g}. The best weights were kept."
        )
        advice = (
            "Raise optimizer.weight_decay or add augmentation; "
            "or set search.patience to stop sooner."
        )
        yield Diagnosis("overfitting", finding, advice, "optimizer.weight_decay")


def _still_improving(run: StoredRun, curve: Sequence[CurvePoint]) -> Iterator[Diagnosis]:
    clock, objective = run.clock, run.info.objective
    early = [point for point in curve if point.step <= 0.75 * clock.total]
    last_epoch_end = clock.total - clock.steps_per_epoch * run.info.is_open_ended
    if not early or curve[-1].step < last_epoch_end:
        return
    before, last = _best(run, early), curve[-1]
    gain = objective.badness(before.value) - objective.badness(last.value)
    of_error, of_progress = _shares(run, curve, before, gain)
    is_steep = of_error >= 0.1 and of_progress >= 0.02
    is_slow_and_steady = of_error >= 0.01 and of_progress >= 0.06
    if _best(run, curve).step > 0.9 * clock.total and (is_steep or is_slow_and_steady):
        finding = (
            f"The model was still improving at the end: {printable(objective.monitor)} went from "
            f"{before.value:.4g} to {last.value:.4g} in the last part of the run."
        )
        setting = "search.budget" if run.info.is_open_ended else "epochs"
        yield Diagnosis("improving", finding, _how_to_train_longer(run, setting), setting)


def _how_to_train_longer(run: StoredRun, setting: str) -> str:
    epochs = run.clock.epochs
    if run.study["search"].get("schedule"):  # there is no search to go on with
        return f"Raise epochs, say from {epochs} to {2 * epochs}."
    how = f"{EXTEND} --epochs {2 * epochs}"
    if needs_python(run.study):
        how = f"lrsearch.extend(result, epochs={2 * epochs})"
    return f"Raise {setting} in a new run, or go on with this one: {how}"


def _best(run: StoredRun, points: Sequence[CurvePoint]) -> CurvePoint:
    return min(points, key=lambda point: run.info.objective.badness(point.value))


def _smoothed(curve: Sequence[CurvePoint], reach: int = 1) -> list[CurvePoint]:
    """A running median, so that no lucky or unlucky epoch makes a case."""
    windows = (curve[at - reach : at + reach + 1] for at in range(reach, len(curve) - reach))
    return [sorted(window, key=lambda point: point.value)[reach] for window in windows]


def _shares(
    run: StoredRun, curve: Sequence[CurvePoint], at: CurvePoint, gap: float
) -> tuple[float, float]:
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
    space = run.study["search"].get("space")
    found = space.get(name) if isinstance(space, dict) else None
    return found if isinstance(found, dict) else {}
