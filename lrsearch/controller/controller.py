"""Plans each round from the records of the rounds before it."""

import random
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from lrsearch.config.space import check_width
from lrsearch.config.study import Study
from lrsearch.controller.budget import Budget
from lrsearch.controller.eval_schedule import EvalPoint, EvalSchedule, rung_steps
from lrsearch.controller.forks import ForkScript, Retry
from lrsearch.controller.history import Patience, SearchHistory
from lrsearch.controller.parts import Parts
from lrsearch.controller.planner import NARROWEST, RoundPlanner
from lrsearch.controller.probes import ProbeSearch, starts
from lrsearch.controller.proposers import Context
from lrsearch.controller.pruning import RoundPruner
from lrsearch.controller.round_state import Plan, RoundState, Script
from lrsearch.controller.selection import Ranking
from lrsearch.controller.space import Candidate, Parent, distinct
from lrsearch.core.envelope import Clock, Ramp
from lrsearch.core.lineage import Recipe
from lrsearch.core.records import Kind, Objective, Values
from lrsearch.core.seeds import derive_seed

_COOL_DOWN = 0.1
"""When patience runs out under an envelope, the decay lasts this share of the steps so far."""


class Controller:
    """Decides what is trained next. Its only state is the `history` of committed rounds.

    Args:
        roots: The values to start from, once for each variant of the task.
        defaults: The task's own optimizer settings, for users' proposers to read.
        recipe: A schedule to follow, in place of a search.
        probe_objective: What probes are judged by; the loss moves before any metric does.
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
    ) -> None:
        self._settings = settings = study.search
        self._seed, self._parts, self._clock = study.seed, parts, clock
        self._roots, self._defaults = roots, defaults or {}
        self._recipe, self._probe_objective = recipe, probe_objective
        kinds: tuple[Kind, ...] = ("raw", "ema") if study.ema else ("raw",)
        self._schedule = EvalSchedule(clock, kinds, settings.score, study.validate_every)
        runs, seconds = settings.budget_runs, settings.budget_seconds
        # Under skip_after, candidates run in turn, so no rung can halve them.
        rungs = settings.rungs if parts.pruner and not settings.skip_after else ()
        self._budget = Budget(clock.total, runs, seconds, rungs, parts.strategy.beam)
        self._planner = RoundPlanner(clock, self._budget, settings.horizon, study.validate_every)
        wait = (settings.patience or float("inf")) * clock.steps_per_epoch
        self.history = SearchHistory(Patience(parts.ranking.objective, wait, settings.min_delta))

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
        if not history.rounds and (probing := self._probes()):
            return probing
        if history.step >= self._clock.total:
            return None
        if history.trained and history.survivors[0].ramp:  # that round was the cool-down
            return None
        if history.trained and (stop := history.rounds[-1].stop):
            decays = self._clock.envelope.shape != "constant"
            return self._cool_down() if stop == "patience" and decays else None
        return self._fork()

    def _probes(self) -> Plan | None:
        bracket, space = self._settings.bracket, self._parts.space
        if not bracket or space.dimensions["lr"].choices:
            return None
        spare = self._budget.spare(self.history)
        if not (search := ProbeSearch.within(spare, bracket, self._clock, space, self._roots)):
            return None
        points, ranking = self._schedule.probe_points(search.length), Ranking(self._probe_objective)
        return self._plan(points, search, phase="probe", ranking=ranking, beam=1)

    def _starts(self) -> list[Values]:
        """What training begins from: the roots, at the rates that their probes suggest."""
        if not (self._settings.bracket and self.history.rounds):
            return list(self._roots)
        probed, bracket = self.history.rounds[0], self._settings.bracket
        found = starts(probed, self._roots, bracket, self._probe_objective)
        return [self._parts.space.child(Parent(None, values), values).values for values in found]

    def _parents(self) -> list[Parent]:
        if self.history.trained:
            return [Parent(branch.id, branch.values) for branch in self.history.survivors]
        return [Parent(None, values) for values in self._starts()]

    def _fork(self) -> Plan:
        settings, parts, start = self._settings, self._parts, self.history.step
        strategy, parents = parts.strategy, self._parents()
        lineup = strategy.lineup(self._planner, self.history, partial(self._propose, parents))
        candidates, length = lineup.candidates or [parts.space.child(parents[0], {})], lineup.length
        pruner = parts.pruner if len(candidates) >= strategy.fewest_to_prune else None
        rungs = [start + step for step in rung_steps(0, length, settings.rungs)] if pruner else []
        skip_after = settings.skip_after or 0
        if settings.skip_doubling and parents[0].values["lr"] < settings.skip_threshold:
            skip_after *= 2
        is_warm_up = self.history.rounds and not start and length < self._clock.total
        if_alone = "warmed up from the probes' rate" if is_warm_up else "went on without a fork"
        script = ForkScript(
            candidates,
            reason=if_alone if len(candidates) == 1 else None,
            skip_after=skip_after,
            skip_group=settings.skip_group,
            retry=Retry(parts.space, parents[0]) if strategy.forks else None,
        )
        name = f"{self._seed}-{len(self.history.rounds) + 1}"
        return self._plan(
            self._schedule.points(start, start + length, rungs),
            script,
            pruner=RoundPruner(pruner, parts.ranking.objective, name) if pruner else None,
            keeps=self._budget.keeps(len(candidates)) if self._budget.is_limited else (),
            patience=self.history.patience,
        )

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
        end = min(self._clock.total, start + max(1, round(start * _COOL_DOWN)))
        ramp = Ramp(start, end, self._clock.factor(start), 0.0)
        candidate = Candidate(winner.id, winner.values, ramp=ramp)
        reason = "patience ran out, so the run ends with a short decay"
        return self._plan(self._schedule.points(start, end), ForkScript([candidate], reason))

    def _follow(self, recipe: Recipe) -> Plan | None:
        if self.history.trained == len(recipe.segments):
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
        plan = Plan(
            phase="train",
            start=self.history.step,
            total=self._clock.total,
            points=points,
            script=script,
            context=self._context(),
            ranking=self._parts.ranking,
            score=self._settings.score,
            beam=self._parts.strategy.beam,
        )
        return replace(plan, **changes)

    def _context(self, width: int = NARROWEST) -> Context:
        rounds, progress = self.history.rounds, self.history.step / self._clock.total
        generator = random.Random(derive_seed(self._seed, "round", len(rounds)))
        return Context(len(rounds) + 1, progress, width, rounds, generator, dict(self._defaults))
