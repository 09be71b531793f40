"""The executor whose branches are launches of a script, one at a time.

A trial is scored on the mean of its recent weights, which stands in for the decay that is still to
come. That mean is put in place and held, while the script goes on through its next batches. If no
decay is to come, the script ends with the noise that its rate makes, so the weights just train on.
"""

import logging
import math
import re
import time
from collections.abc import Generator, Sequence
from contextlib import ExitStack
from dataclasses import replace
from statistics import fmean

from lrsearch.core.errors import InputError
from lrsearch.core.protocols import Export, Position, Snapshot
from lrsearch.core.records import Branch, EvalResult, Kind, Scores, TrainRequest, Values
from lrsearch.core.script_facts import ScriptFacts
from lrsearch.core.words import listed
from lrsearch.execution.scripts.output import finite
from lrsearch.execution.scripts.trial import Launcher, Trial

log = logging.getLogger(__name__)

_SLICE_SECONDS = 0.2
_STOPS = 50
"""A trial stops so often on its way, to tell its losses and add to its mean weights."""
_HELD_SHARE, _MOST_HELD = 0.2, 64
_WARM_UP_SHARE = 0.3
"""A warm-up takes no more than this share of a trial's first request."""
_OUT_OF_MEMORY = re.compile(r"out ?of ?memory|MemoryError|can't allocate memory", re.IGNORECASE)


class _TrialEndedError(Exception):
    """The script has ended before it got to the step that it was told."""


class ScriptExecutor:
    """Its branches have no weights or snapshots to hand out: each starts from the script's start.

    `assumed_direction` is the metric's, if the user has not said which way it improves.
    """

    def __init__(
        self, launcher: Launcher, facts: ScriptFacts, assumed_direction: str | None = None
    ) -> None:
        self._launcher, self._study, self._facts = launcher, launcher.study, facts
        self._assumed_direction = assumed_direction
        self._values: dict[int, Values] = {}
        self._results: dict[int, EvalResult] = {}
        self._work: Generator[None, None, None] | None = None
        self._running = ExitStack()
        self._live: tuple[int, Trial] | None = None
        self._last_step, self._furthest = math.inf, 0
        self._crashes: set[int] = set()
        self.last_crash: InputError | None = None

    def place(self, branches: Sequence[Branch], snapshot: Snapshot | None) -> None:
        self.drop([branch.id for branch in branches])
        self._results = {}
        self._values |= {branch.id: branch.values for branch in branches}

    def train(self, request: TrainRequest, limit: int) -> dict[int, Position]:
        """This returns after a slice of time, since a process takes seconds to start."""
        self._work = self._work or self._work_on(request)
        deadline = time.monotonic() + _SLICE_SECONDS
        for _ in self._work:
            if time.monotonic() > deadline and self._live:
                id, trial = self._live
                step = 0 if self._facts.takes_whole_runs else min(trial.step, request.until)
                return {id: Position(step, _mean(trial.losses[-10:]), done=False)}
        self._work = None
        results = (self._results[id] for id in request.branches)
        return {r.branch: Position(r.step, r.train.get("loss"), done=True) for r in results}

    def score(self, request: TrainRequest) -> list[EvalResult]:
        return [self._results[id] for id in request.branches]

    def snapshot(self, branch: int) -> Snapshot:
        return {"step": 0}

    finalize = snapshot

    def export(self, branch: int, kind: Kind) -> Export:
        return {"model": {}, "optimizer": None}

    def evaluate(self, values: Values, weights: Export, split: str) -> Scores:
        raise InputError("A script keeps its weights to itself, so lrsearch cannot score them.")

    def drop(self, branches: Sequence[int]) -> None:
        if self._live and self._live[0] in branches:
            self.close()

    def close(self) -> None:
        self._live = None
        self._running.close()

    def _work_on(self, request: TrainRequest) -> Generator[None, None, None]:
        facts = self._facts
        for id in request.branches:
            earlier = self._results.get(id)
            if not request.until:
                scores = _scores(_mean(facts.start_losses), facts.start_metric)
                scores = scores if facts.start_losses else {}
                self._results[id] = _result(id, request, 0, scores, facts.start_losses)
            elif facts.takes_whole_runs:
                self._results[id] = yield from self._whole_run(id, request)
            elif not earlier or earlier.step < self._last_step:
                until = int(min(request.until, self._last_step))
                self._results[id] = yield from self._short_run(id, request, until)

    def _trial_of(self, id: int, until: int) -> Trial:
        if self._live and self._live[0] == id:
            return self._live[1]
        self.close()
        facts, values = self._facts, self._values[id]
        scale = values["lr"] / facts.given_rate if facts.given_rate else 1
        peaks = [[peak * scale for peak in groups] for groups in facts.peaks]
        is_cut_short = until < min(facts.steps, self._last_step)
        trial = self._launcher.trial(
            values if facts.given_rate else {n: v for n, v in values.items() if n != "lr"},
            factor=facts.hook_factor(values["lr"]),
            seeds=facts.seeds,
            peaks=peaks if facts.warms_up and is_cut_short else [],
            warm_up=_WARM_UP_SHARE * until,
        )
        self._live = id, self._running.enter_context(trial)
        return self._live[1]

    def _whole_run(self, id: int, request: TrainRequest) -> Generator[None, None, EvalResult]:
        facts, values = self._facts, self._values[id]
        if values == {"lr": facts.given_rate} and facts.steps_taken:  # the survey ran just this
            return _result(id, request, 1, _scores(None, facts.start_metric))
        trial = self._trial_of(id, 1)
        while not trial.wait(_SLICE_SECONDS) or trial.is_stopped:
            if trial.is_stopped:
                trial.order(trial.step + 10)
            yield
        if trial.exit_code:
            return self._lost(id, trial, request, 1)
        if not (scores := trial.output.new_scores(has_ended=True)):
            self.last_crash = trial.missing_metric()
            self._refuse_a_repeat(-1)
        return _result(id, request, 1, _scores(None, scores[-1] if scores else None))

    def _short_run(
        self, id: int, request: TrainRequest, until: int
    ) -> Generator[None, None, EvalResult]:
        trial = self._trial_of(id, until)
        try:
            return (yield from self._train_and_score(id, trial, request, until))
        except _TrialEndedError:
            if trial.exit_code != 0 or not 0 < trial.step < until:
                return self._lost(id, trial, request, trial.step)
        if trial.step >= self._furthest and self._has_learned(trial):
            log.info("The script ends after %d steps, so no trial is longer.", trial.step)
            self._last_step = trial.step
        self.close()  # its score needs the steps that it has just run through
        return (yield from self._short_run(id, request, trial.step))

    def _train_and_score(
        self, id: int, trial: Trial, request: TrainRequest, until: int
    ) -> Generator[None, None, EvalResult]:
        facts, began, every = self._facts, trial.step, self._facts.metric_every
        held = max(1, min(round(until * _HELD_SHARE), _MOST_HELD))
        is_held = facts.decays and until < min(facts.steps, self._last_step)
        actions = ["thaw"] if began and facts.decays else []
        if not began:
            yield from self._wait(trial)
            self._check_the_start(id, trial)
        while trial.step < until - held:
            actions += ["add_to_mean"] if is_held and trial.step >= (until - held) / 2 else []
            step = min(trial.step + max(1, until // _STOPS), until - held)
            yield from self._go(trial, step, actions)
            if not any(finite(loss) is not None for loss in trial.losses[-3:]):
                return self._lost(id, trial, request, trial.step)
            actions = []
        metrics = trial.output.new_scores()
        if trial.step < until:
            holding = [*actions, "add_to_mean", "freeze"] if is_held else actions
            yield from self._go(trial, until, holding)
        losses, metric = trial.losses[until - held : until], None
        if every and request.until % every == 0:
            metric = yield from self._next_metric(trial, every, metrics)
            self._check_the_direction(trial, metric)
        known = [loss for loss in losses if loss is not None and math.isfinite(loss)]
        scores = _scores(_mean(known) if 2 * len(known) >= held else None, metric)
        step = until if trial.step < until + held else trial.step
        return replace(
            _result(id, request, step, scores, known if len(known) == held else ()),
            train=_scores(_mean(trial.losses[began : until - held]), None),
            rates=(self._values[id]["lr"],),
        )

    def _next_metric(
        self, trial: Trial, every: int, earlier: list[float]
    ) -> Generator[None, None, float]:
        """The last score until just after this step: a progress bar repeats the one before."""
        scores, limit, stride = list[float](), trial.step + 2 * every + 2, 2
        while not scores and trial.is_stopped and trial.step < limit:
            try:
                yield from self._go(trial, trial.step + stride)
            except _TrialEndedError:
                if trial.exit_code:
                    raise
            scores, stride = trial.output.new_scores(not trial.is_stopped), max(2, every // 20)
        if not (scores or (earlier and not trial.is_stopped)):
            raise trial.missing_metric()
        return (scores or earlier)[-1]

    def _go(
        self, trial: Trial, step: int, actions: Sequence[str] = ()
    ) -> Generator[None, None, None]:
        trial.order(step, *actions)
        yield from self._wait(trial)
        self._furthest = max(self._furthest, trial.step)

    def _wait(self, trial: Trial) -> Generator[None, None, None]:
        while not trial.wait(_SLICE_SECONDS):
            if trial.seconds_waited > self._study.step_timeout:
                raise trial.silence(self._study.step_timeout)
            yield
        if not trial.is_stopped:
            raise _TrialEndedError
        yield

    def _lost(self, id: int, trial: Trial, request: TrainRequest, step: int) -> EvalResult:
        """A crash may be the rate's fault, as when the script checks its loss."""
        is_out_of_memory = trial.exit_code in (-9, 137) or _OUT_OF_MEMORY.search(
            trial.output.tail()
        )
        if trial.exit_code is not None:
            self.last_crash = trial.crash()
            how = "ran out of memory" if is_out_of_memory else f"exited with {trial.exit_code}"
            log.info("The trial at %s %s.", listed(self._values[id]), how)
            is_healthy = self._has_learned(trial) or not (trial.step or self._study.placeholders)
            if is_healthy and not is_out_of_memory:
                self._refuse_a_repeat(trial.step)
        self.close()
        return replace(_result(id, request, step, {}), valid={}, fault="diverged")

    def _refuse_a_repeat(self, step: int) -> None:
        """Two trials that fail at the same step show a fault of the script."""
        if step in self._crashes and self.last_crash:
            raise self.last_crash
        self._crashes.add(step)

    def _has_learned(self, trial: Trial) -> bool:
        recent, start = _mean(trial.losses[-8:]), _mean(self._facts.start_losses)
        return recent is not None and start is not None and recent < start

    def _check_the_start(self, id: int, trial: Trial) -> None:
        first, expected = finite(trial.losses[0]), self._facts.start_losses[:1]
        tolerance = 1e-5 if self._facts.is_on_cpu else 3e-3
        if first is None or all(math.isclose(first, e, rel_tol=tolerance) for e in expected):
            return
        losses = f"its first loss was {expected[0]:.6g}, and is now {first:.6g}"
        if self._values[id].keys() - {"lr"}:
            raise InputError(
                f"The searched values change the script's loss or batches ({losses}), so the "
                "training losses of trials do not compare. Give --metric."
            )
        raise InputError(
            f"Trials do not start alike, so they cannot be compared: {losses}. Either the "
            "script's code, data or checkpoint has changed (then add --fresh), or it draws on "
            "the system's randomness, which lrsearch cannot seed (then give it a seed)."
        )

    def _check_the_direction(self, trial: Trial, metric: float | None) -> None:
        start, assumed = self._facts.start_metric, self._assumed_direction
        if assumed and start is not None and metric is not None and self._has_learned(trial):
            if metric != start and (metric > start) != (assumed == "max"):
                raise InputError(
                    f"The metric went from {start:.4g} to {metric:.4g} while the training loss "
                    "fell. Say which way is better: --direction max, or --direction min."
                )
            self._assumed_direction = None


def _mean(losses: Sequence[float | None]) -> float | None:
    known = [loss for loss in losses if loss is not None and math.isfinite(loss)]
    return fmean(known) if known else None


def _scores(loss: float | None, metric: float | None) -> Scores:
    named = {"loss": finite(loss), "metric": finite(metric)}
    return {name: value for name, value in named.items() if value is not None}


def _result(
    id: int, request: TrainRequest, step: int, scores: Scores, losses: Sequence[float] = ()
) -> EvalResult:
    valid = dict.fromkeys(request.kinds, scores)
    by_batch = dict.fromkeys(request.kinds, tuple(losses))
    return EvalResult(id, step, {}, valid, closes=request.closes, batch_losses=by_batch)
