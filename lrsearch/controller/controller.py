"""Plans each round from the records of the rounds before it."""

import itertools
import math
import random
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from lrsearch.config.dimensions import MAX_BRANCHES, check_width
from lrsearch.config.study import Study
from lrsearch.controller.budget import COOL_DOWN, budget_for
from lrsearch.controller.eval_schedule import EvalPoint, EvalSchedule
from lrsearch.controller.history import Patience, SearchHistory
from lrsearch.controller.judging import Board, Standing
from lrsearch.controller.parts import Parts
from lrsearch.controller.planner import Planner
from lrsearch.controller.probes import Probes
from lrsearch.controller.proposers import Context
from lrsearch.controller.pruning import RoundPruner
from lrsearch.controller.recovery import training_gain
from lrsearch.controller.round_state import Plan, RoundState
from lrsearch.controller.space import Candidate, Parent, distinct
from lrsearch.controller.stage import Stage
from lrsearch.core.envelope import Clock, Ramp
from lrsearch.core.errors import StudyError
from lrsearch.core.lineage import Recipe
from lrsearch.core.records import (
    AUTO_MOMENTUM,
    OPTIMIZER,
    Extension,
    Kind,
    Objective,
    Round,
    Timing,
    Values,
    Variant,
)
from lrsearch.core.seeds import derive_seed

_WARM_UP_AGAIN = 0.05
"""An extension of a run whose rate has decayed warms up over this share of its steps."""


class Controller:
    """Decides what is trained next. Its only state is the `history` of committed rounds.

    Args:
        roots: The values to start from, once for each variant of the task.
        defaults: The task's own optimizer settings, for users' proposers to read.
        recipe: A schedule to follow, in place of a search.
        probe_objective: What probes are judged by; the loss moves before any metric does.
        timing: For a run whose length is a duration.
        extension: For a run that goes on from a finished one.
        variants: With the batches in an epoch of each, where those may differ.
        may_screen: Whether branches may be compared on part of the validation data.
        forks_in_mid_run: Whether the executor can give a branch more than one child.
    """

    def __init__(
        self,
        study: Study,
        parts: Parts,
        clock: Clock,
        roots: Sequence[Values],
        *,
        defaults: Values | None = None,
        recipe: Recipe | None = None,
        probe_objective: Objective = Objective(),  # noqa: B008 (it is frozen)
        timing: Timing | None = None,
        extension: Extension | None = None,
        variants: Sequence[Variant] = (),
        may_screen: bool = False,
        forks_in_mid_run: bool = True,
    ) -> None:
        self._study, self._settings, self._parts, self._clock = study, study.search, parts, clock
        self.strategy = parts.strategy
        self._roots, self._defaults = roots, defaults or {}
        self._recipe, self._timing, self._variants = recipe, timing, variants
        self._probe_objective, self._forks_in_mid_run = probe_objective, forks_in_mid_run
        self._screens = may_screen and parts.strategy.looks_ahead and not recipe
        forks_in_each_round = study.search.horizon or not parts.strategy.looks_ahead
        if parts.strategy.forks and forks_in_each_round and not forks_in_mid_run:
            key = "horizon" if study.search.horizon else "strategy"
            message = "forks in mid-run, which this training cannot do: leave it out"
            raise StudyError.at(("search", key), message)
        count = len(roots) if parts.space.has_variants else 1
        self._budget = budget_for(study, clock, timing, extension, count, self._step_cost)
        wait = (study.search.patience or math.inf) * clock.steps_per_epoch
        patience = Patience(parts.objective, wait, study.search.min_delta)
        self.history = SearchHistory(patience, study.search.score, extension)

    def next_round(self) -> RoundState | None:
        """The next round, ready to be played, or None when the run is over."""
        history = self.history
        if self._recipe:
            return self._follow(self._recipe)
        if not history.rounds and (probes := self._probes()):
            return self._round(probes, self._schedule.probe_points(probes.length))
        if history.step >= self._total:
            return None
        if history.starts_an_extension:
            return self._warm_up_again() or self._search()
        if not history.trained:
            return self._search()
        ramp, stop = history.survivors[0].ramp, history.rounds[-1].stop
        if ramp and not ramp.last and ramp.end <= history.step:  # the rate has decayed to zero
            return None
        if stop == "patience" and self._clock.envelope.shape != "constant":
            return self._cool_down()
        return None if stop else self._search()

    def preview(self) -> Sequence[Candidate]:
        """The first root's candidates, so that what they set can be checked before training."""
        if self._recipe:
            return [Candidate(None, segment.values) for segment in self._recipe.segments]
        first = self._candidates([Parent(None, self._roots[0])], self._settings.branches or 3)
        check_width(len(first) * max(len(self._roots), self._settings.beam), ("search",))
        return first

    @property
    def _total(self) -> int:
        return self._budget.end(self.history)

    @property
    def _schedule(self) -> EvalSchedule:
        study = self._study
        kinds: tuple[Kind, ...] = ("raw", "ema") if study.ema else ("raw",)
        per_epoch, score = self._clock.steps_per_epoch, study.search.score
        return EvalSchedule(per_epoch, self._total, kinds, score, study.validate_every)

    def _probes(self) -> Probes | None:
        """The probes that the budget pays for, shortened if need be."""
        settings, space, total = self._settings.bracket, self._parts.space, self._total
        if not settings or space.dimensions["lr"].choices:
            return None
        roots = [root for root in self._roots if self._probed_as(root) == space.variant_of(root)]
        accumulate = roots[0].get("accumulate", self._study.accumulate)
        # Eight updates of the largest batch show a slope, unless the run is too short for that.
        per_epoch = self._clock.steps_per_epoch
        coarsest = per_epoch / min((v.steps_per_epoch for v in self._variants), default=per_epoch)
        shortest = max(accumulate, min(8 * accumulate * round(coarsest), total // 20))
        parts = 40 if space.has_variants else 40 * len(roots)
        length = max(min(total // parts, math.isqrt(total)), shortest)
        if settings.length:
            length = max(1, round(settings.length * per_epoch))
        # Variants leave most of the budget for the rounds that compare them.
        share = (1 if len(self._roots) == 1 else 0.35 if space.has_variants else 0.5) / len(roots)
        allowance = min(self._budget.spare(self.history) * share, length * settings.max_probes)
        fewest = 3 if settings.length else min(5, settings.max_probes)
        if (length := min(length, total, int(allowance / fewest))) < accumulate:
            return None
        count = min(int(allowance // length), settings.max_probes)
        return Probes(length=length, space=space, roots=roots, settings=settings, count=count)

    def _probed_as(self, root: Values) -> Values:
        """The variant whose probes serve for a root. Muon's updates are scaled to AdamW's."""
        space = self._parts.space
        variant = space.variant_of(root)
        if not space.chooses_optimizer or variant[OPTIMIZER] == "sgd":
            return variant
        names = space.dimensions[OPTIMIZER].choices or ()
        return variant | {OPTIMIZER: next(name for name in names if name != "sgd")}

    def _parents(self) -> list[Parent]:
        """The last round's survivors, or else the roots, with the values that it gave them."""
        history, space = self.history, self._parts.space
        decided = [history.tip.next_values, *history.tip.rival_values] if history.rounds else []
        if history.trained:
            pairs = itertools.zip_longest(history.survivors, decided[: len(history.survivors)])
            return [Parent(b.id, b.values | (changes or {}), b.lr) for b, changes in pairs]
        probed = [
            space.child(Parent(None, root), {"lr": start["lr"]}).values
            for start in decided
            for root in self._roots
            if self._probed_as(root) == self._probed_as(start)
        ]
        known = [space.variant_of(values) for values in probed]
        others = [root for root in self._roots if space.variant_of(root) not in known]
        return [Parent(None, values) for values in (*probed, *others)]

    def _search(self) -> RoundState:
        """The stage that the strategy plans, with all that the study adds to any stage."""
        history, parts, settings = self.history, self._parts, self._settings
        start, parents, context = history.step, self._parents(), self._context()
        planner = Planner(
            study=self._study,
            clock=self._clock,
            space=parts.space,
            history=history,
            parents=parents,
            total=self._total,
            spare=self._budget.spare(history),
            beam=self.strategy.beam,
            rungs=settings.rungs if parts.pruner else (),
            propose=partial(self._propose, parents),
            draw=self._draw,
            momentum=self._momentum,
            step_cost=self._step_cost,
            forks_in_mid_run=self._forks_in_mid_run,
        )
        stage = replace(self.strategy.next_stage(planner), tie=settings.tie)
        if parts.selector:
            stage = replace(stage, select=partial(self._select, context))
        rungs = [start + steps for steps in stage.rungs if stage.compares]
        points = self._schedule.points(start, start + stage.length, rungs, stage.compares)
        if stage.measures_trends:
            points = [replace(p, request=replace(p.request, partial=False)) for p in points]
        is_low = settings.skip_doubling and parents[0].values["lr"] < settings.skip_threshold
        may_repeat = self.strategy.forks and (self._forks_in_mid_run or not start)
        pruner, name = None, f"{self._study.seed}-{context.round}"
        if parts.pruner and rungs and stage.prunes:
            pruner = RoundPruner(parts.pruner, parts.objective, name)
        goes_back = self.strategy.looks_ahead and start and history.trail
        return self._round(
            stage,
            points,
            pruner=pruner,
            skip_after=(settings.skip_after or 0) * (2 if is_low else 1),
            skip_group=settings.skip_group,
            spare=self._budget.spare_for_repeats(history) if may_repeat else None,
            before=history.trail[-1] if goes_back else None,
            ramp=self._budget.ramp(history, stage.length),
            patience=self._patience(),
        )

    def _candidates(self, parents: Sequence[Parent], width: int) -> list[Candidate]:
        return distinct(self._parts.proposer(self._parts.space, parents, self._context(width)))

    def _propose(self, parents: Sequence[Parent], width: int) -> list[Candidate]:
        planned, space = self._settings.planned_lrs[self.history.trained :], self._parts.space
        if planned:
            return distinct([space.child(p, {"lr": rate}) for p in parents for rate in planned[0]])
        return self._candidates(parents, self._settings.branches or width)

    def _draw(self, parent: Parent, count: int, board: Board) -> list[Candidate]:
        """The sampler's next candidates. It learns from the open round as from earlier ones."""
        drawn = sum(bool(branch.draw) for branch in board.tried)
        count = min(count, (self._settings.branches or MAX_BRANCHES) - drawn)
        context = self._context(count, drawn)
        so_far = Round(context.round, "train", 0, 0, tuple(board.outcomes.values()), ())
        context = replace(context, rounds=[*context.rounds, so_far])
        return self._parts.sampler(self._parts.space, [parent], context)

    def _select(self, context: Context, standings: Sequence[Standing]) -> Standing:
        assert self._parts.selector
        chosen = self._parts.selector(list(standings), context)
        if not any(chosen is standing for standing in standings):
            message = f"must return one of the standings it is given, not {chosen!r:.60}"
            raise StudyError.at(("search", "selector"), message)
        return chosen

    def _patience(self) -> Patience:
        """A run without `epochs` also ends by itself, once it has learned and then overfits."""
        history, patience = self.history, self.history.patience
        if self._study.epochs or self._settings.patience or len(history.trail) < 2:
            return patience
        before, last = min(history.trail, key=lambda each: each.loss), history.trail[-1]
        starts = (patience.objective.badness(start.score) for start in history.starts)
        has_learned = all(patience.best < start for start in starts)
        if not (has_learned and training_gain(before, last) > 0 and last.loss > before.loss):
            return patience
        return replace(patience, wait=max(2 * self._clock.steps_per_epoch, self._total / 6))

    def _momentum(self, values: Values) -> float:
        if self._parts.space.chooses_optimizer:
            return AUTO_MOMENTUM if values[OPTIMIZER] == "sgd" else 0.0
        return 0.0 if "betas" in self._defaults else (self._defaults | values).get("momentum", 0.0)

    def _step_cost(self, values: Values) -> float:
        key = Timing.key(self._parts.space.variant_of(values))
        return self._timing.step_seconds.get(key, 1.0) if self._timing else 1.0

    def _cool_down(self) -> RoundState:
        start, winner = self.history.step, self.history.survivors[0]
        end = min(self._total, start + max(1, round(start * COOL_DOWN)))
        ramp = Ramp(start, end, self._clock.factor(start, winner.ramp), 0.0)
        reason = "the monitor has stopped improving, so the run ends with a short decay"
        candidate = Candidate(winner.id, winner.values, ramp=ramp)
        return self._alone(candidate, self._schedule.points(start, end), reason)

    def _warm_up_again(self) -> RoundState | None:
        """Raise the rate from where the finished run left it to the longer run's envelope."""
        clock, start, winner = self._clock, self.history.step, self.history.survivors[0]
        end = start + max(1, round((self._total - start) * _WARM_UP_AGAIN))
        if clock.is_undecayed(start, winner.ramp, clock.factor(end)):
            return None
        ramp = Ramp(start - 1, end - 1, clock.factor(start, winner.ramp), clock.factor(end))
        candidate = Candidate(winner.id, winner.values | self.history.tip.next_values, ramp=ramp)
        reason = "the run was made longer, so the rate warms up again"
        return self._alone(candidate, self._schedule.points(start, end), reason)

    def _follow(self, recipe: Recipe) -> RoundState | None:
        is_stopped = self.history.rounds and self.history.tip.stop
        if is_stopped or self.history.trained == len(recipe.segments):
            return None
        segment = recipe.segments[self.history.trained]
        points = self._schedule.points(segment.start, segment.end)
        if segment is recipe.segments[-1] and recipe.kind == "mean":
            points = [EvalPoint(replace(point.request, window=recipe.window)) for point in points]
            points[-1] = EvalPoint(
                replace(points[-1].request, kinds=(*self._schedule.kinds, "mean"))
            )
        parent = self.history.survivors[0] if self.history.trained else None
        gamma = segment.values["lr"] / parent.lr if parent else 1.0
        candidate = Candidate(parent.id if parent else None, segment.values, gamma, segment.ramp)
        return self._alone(candidate, points, "followed the schedule")

    def _alone(self, candidate: Candidate, points: Sequence[EvalPoint], reason: str) -> RoundState:
        length = points[-1].request.until - self.history.step
        return self._round(Stage(length=length, candidates=[candidate], reason=reason), points)

    def _round(self, stage: Stage, points: Sequence[EvalPoint], **settings: Any) -> RoundState:
        history, score = self.history, self._settings.score
        validates_the_start = self.strategy.forks and not history.rounds
        kinds: tuple[Kind, ...] = ("raw", score)
        plan = Plan(
            index=len(history.rounds) + 1,
            stage=stage,
            points=points,
            space=self._parts.space,
            score=score,
            start_kinds=tuple(dict.fromkeys(kinds)) if validates_the_start else (),
            in_full_at=self._in_full_at(stage, points) if self._screens else None,
            **settings,
        )
        objective = self._probe_objective if stage.phase == "probe" else self._parts.objective
        end = history.step + stage.length
        board = Board(objective, history.step, end, self._total, list(history.starts))
        return RoundState(plan, board, history.branches)

    def _in_full_at(self, stage: Stage, points: Sequence[EvalPoint]) -> frozenset[int]:
        """Where a plain loop would validate too: at the ends of epochs, and of the run."""
        steps = [point.request.until for point in points if stage.phase == "train"]
        every = self._clock.steps_per_epoch * self._study.validate_every
        is_cool_down = self.history.rounds and self.history.tip.stop
        end = points[-1].request.until if is_cool_down else self._total
        return frozenset(step for step in steps if step % every == 0 or step >= end)

    def _context(self, width: int = 3, *wave: int) -> Context:
        rounds, progress = self.history.rounds, self.history.step / self._total
        generator = random.Random(derive_seed(self._study.seed, "round", len(rounds), *wave))
        return Context(len(rounds) + 1, progress, width, rounds, generator, dict(self._defaults))
