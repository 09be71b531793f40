"""Plans each round from the records of the rounds before it."""

import math
import random
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from lrsearch.config.space import check_width
from lrsearch.config.study import Study
from lrsearch.controller.eval_schedule import EvalPoint, EvalSchedule, rung_steps
from lrsearch.controller.forks import ForkScript
from lrsearch.controller.history import Patience, SearchHistory
from lrsearch.controller.open_budget import OpenBudget, budget_for
from lrsearch.controller.overfitting import overfits
from lrsearch.controller.parts import Parts
from lrsearch.controller.planner import NARROWEST, ForkPoint, RoundPlanner
from lrsearch.controller.probes import Probes
from lrsearch.controller.proposers import Context
from lrsearch.controller.pruning import RoundPruner
from lrsearch.controller.retries import WithRetries
from lrsearch.controller.round_state import Plan, RoundState, Script
from lrsearch.controller.selection import Ranking
from lrsearch.controller.space import Candidate, Parent, distinct
from lrsearch.core.envelope import Clock, Ramp
from lrsearch.core.lineage import Recipe
from lrsearch.core.records import (
    AUTO_MOMENTUM,
    OPTIMIZER,
    Extension,
    Kind,
    Objective,
    Timing,
    Values,
    Variant,
)
from lrsearch.core.seeds import derive_seed

_COOL_DOWN = 0.1
"""When patience runs out under an envelope, the decay lasts this share of the steps so far."""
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
        probes_overshoot: Whether the model is pretrained, and so needs a longer, gentler race.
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
        probes_overshoot: bool = False,
    ) -> None:
        self._study, self._settings, self._parts, self._clock = study, study.search, parts, clock
        self.strategy = parts.strategy
        self._roots, self._defaults = roots, defaults or {}
        self._probes_overshoot = probes_overshoot
        self._recipe, self._timing, self._variants = recipe, timing, variants
        halving = parts.strategy.halves_variants and parts.space.has_variants and len(roots) > 1
        self._screens = may_screen and parts.strategy.screens and not recipe
        bracket = study.search.bracket
        accumulate = roots[0].get("accumulate", study.accumulate)
        coarsest = round(1 / min(map(self._pace, roots)))
        self._probes = bracket and Probes(
            parts.space, roots, bracket, probe_objective, accumulate, halving, coarsest
        )
        # Under skip_after, candidates run in turn, so no rung can halve them.
        rungs = study.search.rungs if parts.pruner and not study.search.skip_after else ()
        self._budget = budget_for(study, clock, timing, rungs, parts.strategy.beam, extension)
        if halving and isinstance(self._budget, OpenBudget):
            self._budget = self._budget.among_variants(len(roots), self._step_cost)
        wait = (study.search.patience or math.inf) * clock.steps_per_epoch
        self.history = SearchHistory(
            Patience(parts.ranking.objective, wait, study.search.min_delta), extension
        )

    def next_round(self) -> RoundState | None:
        """The next round, ready to be played, or None when the run is over."""
        plan = self._next_plan()
        return RoundState(plan, self.history.branches) if plan else None

    def preview(self) -> Sequence[Candidate]:
        """The first root's candidates, so that what they set can be checked before training."""
        if self._recipe:
            return [Candidate(None, segment.values) for segment in self._recipe.segments]
        parents = [Parent(None, values) for values in self._roots]
        first = distinct(self._parts.proposer(self._parts.space, parents[:1], self._context()))
        check_width(len(first) * max(len(parents), self._settings.beam), ("search",))
        return first

    def _next_plan(self) -> Plan | None:
        history = self.history
        if self._recipe:
            return self._follow(self._recipe)
        if not history.rounds and (probing := self._probing()):
            return probing
        if history.step >= self._total:
            return None
        if not history.trained:
            return self._fork()
        if history.starts_an_extension:
            return self._warm_up_again() or self._fork()
        ramp, stop = history.survivors[0].ramp, history.rounds[-1].stop
        if ramp and not ramp.last and ramp.end <= history.step:  # the rate has decayed to zero
            return None
        if stop == "patience" and self._clock.envelope.shape != "constant":
            return self._cool_down()
        return None if stop else self._fork()

    @property
    def _total(self) -> int:
        return self._budget.end(self.history)

    @property
    def _schedule(self) -> EvalSchedule:
        study = self._study
        kinds: tuple[Kind, ...] = ("raw", "ema") if study.ema else ("raw",)
        per_epoch, score = self._clock.steps_per_epoch, study.search.score
        return EvalSchedule(per_epoch, self._total, kinds, score, study.validate_every)

    def _probing(self) -> Plan | None:
        if not self._probes or self._parts.space.dimensions["lr"].choices:
            return None
        spare = self._budget.spare(self.history)
        if not (probes := self._probes.within(spare, self._total, self._clock.steps_per_epoch)):
            return None
        points = self._schedule.probe_points(probes.length)
        return self._plan(points, probes, phase="probe", ranking=Ranking(probes.objective), beam=1)

    def _parents(self) -> list[Parent]:
        """The last round's survivors, or the roots at the rates that their probes suggest."""
        history = self.history
        if history.trained:
            return [Parent(branch.id, branch.values) for branch in history.survivors]
        if not (self._probes and history.rounds):
            return [Parent(None, values) for values in self._roots]
        starts, space = self._probes.starts(history.rounds[0]), self._parts.space
        return [Parent(None, space.child(Parent(None, each), each).values) for each in starts]

    def _fork(self) -> Plan:
        history, parts, start = self.history, self._parts, self.history.step
        strategy, parents = parts.strategy, self._parents()
        suggested = (history.tip.next_values, *history.tip.rival_values) if history.trained else ()
        for place, (parent, changes) in enumerate(zip(parents, suggested, strict=False)):
            parents[place] = Parent(parent.id, parent.values | changes, parent.values["lr"])
        planner = RoundPlanner(self._study, self._clock, self._budget, history)
        at = ForkPoint(
            history,
            parents,
            parts.space,
            partial(self._propose, parents),
            self._momentum,
            self._step_cost,
            self._pace,
            self._probes_overshoot,
        )
        candidates, length, script, validates_halfway, compares_variants = strategy.lineup(
            planner, at
        )
        script = script or self._side_by_side(
            candidates or [parts.space.child(parents[0], {})], parents[0], length
        )
        if strategy.forks:
            before = history.lineage_scores[-1] if strategy.goes_back and history.trained else None
            script = WithRetries(script, parts.space, parents[0], before)
        pruner = parts.pruner if len(candidates) >= strategy.fewest_to_prune else None
        shares = (
            self._settings.rungs if pruner else [0.5] * (validates_halfway or compares_variants)
        )
        rungs = rung_steps(start, start + length, shares)
        name = f"{self._study.seed}-{len(history.rounds) + 1}"
        points = self._schedule.points(start, start + length, rungs)
        if compares_variants:  # a trend must be measured on the same data throughout
            points = [EvalPoint(replace(point.request, partial=False)) for point in points]
        return self._plan(
            points,
            script,
            pruner=RoundPruner(pruner, parts.ranking.objective, name) if pruner else None,
            keeps=self._budget.keeps(len(candidates)) if pruner and self._budget.is_limited else (),
            patience=self._patience(),
            spare=planner.spare_for_repeats,
            ramp=self._budget.ramp(history, length),
            compares_variants=compares_variants,
        )

    def _side_by_side(self, candidates: Sequence[Candidate], parent: Parent, length: int) -> Script:
        settings, history = self._settings, self.history
        skip_after = settings.skip_after or 0
        if settings.skip_doubling and parent.values["lr"] < settings.skip_threshold:
            skip_after *= 2
        is_warm_up = history.rounds and not history.step and length < self._total
        if_alone = "warmed up from the probes' rate" if is_warm_up else "went on without a fork"
        reason = if_alone if len(candidates) == 1 else None
        return ForkScript(candidates, reason, skip_after, settings.skip_group)

    def _patience(self) -> Patience:
        """A run without `epochs` also ends by itself, once it has learned and then overfits."""
        history, patience = self.history, self.history.patience
        if self._study.epochs or self._settings.patience or len(history.lineage_scores) < 2:
            return patience
        starts = (patience.objective.value(result, "raw") for result in history.start_results)
        has_learned = all(
            s is None or patience.best < patience.objective.badness(s) for s in starts
        )
        if not (has_learned and overfits(*history.lineage_scores[-2:])):
            return patience
        return replace(patience, wait=max(2 * self._clock.steps_per_epoch, self._total / 6))

    def _momentum(self, values: Values) -> float:
        if self._parts.space.chooses_optimizer:
            return AUTO_MOMENTUM if values[OPTIMIZER] == "sgd" else 0.0
        return 0.0 if "betas" in self._defaults else (self._defaults | values).get("momentum", 0.0)

    def _step_cost(self, values: Values) -> float:
        key = Timing.key(self._parts.space.variant_of(values))
        return self._timing.step_seconds.get(key, 1.0) if self._timing else 1.0

    def _pace(self, values: Values) -> float:
        variant, usual = self._parts.space.variant_of(values), self._clock.steps_per_epoch
        return next((v.steps_per_epoch / usual for v in self._variants if v.values == variant), 1.0)

    def _propose(self, parents: Sequence[Parent], width: int) -> list[Candidate]:
        settings, space, number = self._settings, self._parts.space, self.history.trained
        if number < len(settings.planned_lrs):
            rates = settings.planned_lrs[number]
            return distinct([space.child(p, {"lr": rate}) for p in parents for rate in rates])
        are_probed_variants = not number and len(parents) > 1 and self.history.rounds
        if are_probed_variants and width == NARROWEST:
            return [space.child(parent, {}) for parent in parents]
        return distinct(self._parts.proposer(space, parents, self._context(width)))

    def _cool_down(self) -> Plan:
        start, winner = self.history.step, self.history.survivors[0]
        end = min(self._total, start + max(1, round(start * _COOL_DOWN)))
        ramp = Ramp(start, end, self._clock.factor(start, winner.ramp), 0.0)
        candidate = Candidate(winner.id, winner.values, ramp=ramp)
        reason = "the monitor has stopped improving, so the run ends with a short decay"
        return self._plan(self._schedule.points(start, end), ForkScript([candidate], reason))

    def _warm_up_again(self) -> Plan | None:
        """Raise the rate from where the finished run left it to the longer run's envelope."""
        clock, start, winner = self._clock, self.history.step, self.history.survivors[0]
        end = start + max(1, round((self._total - start) * _WARM_UP_AGAIN))
        if clock.is_undecayed(start, winner.ramp, clock.factor(end)):
            return None
        ramp = Ramp(start - 1, end - 1, clock.factor(start, winner.ramp), clock.factor(end))
        candidate = Candidate(winner.id, winner.values | self.history.tip.next_values, ramp=ramp)
        reason = "the run was made longer, so the rate warms up again"
        return self._plan(self._schedule.points(start, end), ForkScript([candidate], reason))

    def _follow(self, recipe: Recipe) -> Plan | None:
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
        return self._plan(points, ForkScript([candidate], "followed the schedule"))

    def _plan(self, points: Sequence[EvalPoint], script: Script, **changes: Any) -> Plan:
        history, ranking, strategy = self.history, self._parts.ranking, self._parts.strategy
        before = history.lineage_scores[-1] if history.trained else {}
        validates_the_start = strategy.start_competes and not history.rounds
        kinds: tuple[Kind, ...] = ("raw", self._settings.score)
        plan = Plan(
            phase="train",
            start=self.history.step,
            total=self._total,
            points=points,
            script=script,
            context=self._context(),
            ranking=replace(ranking, before=before.get(ranking.objective.monitor)),
            score=self._settings.score,
            beam=strategy.beam,
            start_kinds=tuple(dict.fromkeys(kinds)) if validates_the_start else (),
            start_results=history.start_results,
            root_keys=self._parts.space.root_keys,
        )
        plan = replace(plan, **changes)
        return replace(plan, in_full_at=self._in_full_at(plan)) if self._screens else plan

    def _in_full_at(self, plan: Plan) -> frozenset[int]:
        """Where a plain loop would validate too: at the ends of epochs, and of the run."""
        steps = [point.request.until for point in plan.points if plan.phase == "train"]
        every = self._clock.steps_per_epoch * self._study.validate_every
        is_cool_down = self.history.rounds and self.history.tip.stop
        end = plan.points[-1].request.until if is_cool_down else plan.total
        return frozenset(step for step in steps if step % every == 0 or step >= end)

    def _context(self, width: int = NARROWEST) -> Context:
        rounds, progress = self.history.rounds, self.history.step / self._total
        generator = random.Random(derive_seed(self._study.seed, "round", len(rounds)))
        return Context(len(rounds) + 1, progress, width, rounds, generator, dict(self._defaults))
