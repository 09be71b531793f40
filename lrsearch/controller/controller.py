"""The one controller: plan a round from the records of those before it, then play it."""

import random
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from lrsearch.config.space import check_width
from lrsearch.config.study import Study
from lrsearch.controller import lineups
from lrsearch.controller.budget import Budget
from lrsearch.controller.eval_schedule import EvalPoint, EvalSchedule, rung_steps
from lrsearch.controller.history import Patience, SearchHistory
from lrsearch.controller.pacing import NARROWEST, Pacing
from lrsearch.controller.parts import Parts
from lrsearch.controller.probes import ProbeSearch, starts
from lrsearch.controller.proposers import Context
from lrsearch.controller.pruning import RoundPruner
from lrsearch.controller.round_state import Plan, RoundState
from lrsearch.controller.selection import Ranking
from lrsearch.controller.space import Candidate, Parent, distinct
from lrsearch.core.envelope import Clock, Ramp
from lrsearch.core.errors import RunError
from lrsearch.core.lineage import Recipe
from lrsearch.core.protocols import Track
from lrsearch.core.records import Kind, Objective, Round, Values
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
        self._course = EvalSchedule(clock, kinds, settings.score, study.validate_every)
        runs, seconds = settings.budget_runs, settings.budget_seconds
        # Groups that run one after another cannot be halved together.
        rungs = settings.rungs if parts.pruner and not settings.skip_after else ()
        self._budget = Budget(clock.total, runs, seconds, rungs, parts.beam)
        self._pacing = Pacing(settings, clock, self._budget, study.validate_every)
        wait = (settings.patience or float("inf")) * clock.steps_per_epoch
        self.history = SearchHistory(Patience(parts.ranking.objective, wait, settings.min_delta))

    def plan(self) -> Plan | None:
        """The next round, or None when the run is over."""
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

    def race(self, plan: Plan, track: Track) -> RoundState:
        return RoundState(plan, track, self.history.branches)

    def play(self, race: RoundState) -> Round:
        note = race.plan.conduct(race)
        if race.finishers:
            return race.decide(note)
        where = f"round {race.plan.context.round}"
        if any(outcome.state == "failed" for outcome in race.outcomes.values()):
            raise RunError(f"No branch of {where} finished: the workers kept failing.")
        lowest = min(outcome.branch.lr for outcome in race.outcomes.values())
        raise RunError(
            f"Every branch of {where} diverged, down to the rate {lowest:.3g}. Look for values "
            "that are not finite in the data, the loss or the monitor, or set clip_norm."
        )

    def preview(self) -> Sequence[Candidate]:
        """The first root's candidates, so that what they set can be checked before training."""
        if self._recipe:
            return [Candidate(None, segment.values) for segment in self._recipe.segments]
        parents = [Parent(None, values) for values in self._roots]
        first = distinct(self._parts.proposer(self._parts.space, parents[:1], self._context()))
        check_width(len(first) * max(len(parents), self._settings.beam), ("search",))
        return first

    def _probes(self) -> Plan | None:
        bracket, space = self._settings.bracket, self._parts.space
        if not bracket or space.dimensions["lr"].choices:
            return None
        spare = self._budget.spare(self.history)
        if not (walk := ProbeSearch.within(spare, bracket, self._clock, space, self._roots)):
            return None
        stops, ranking = self._course.probe_stops(walk.length), Ranking(self._probe_objective)
        return self._plan(stops, walk, phase="probe", ranking=ranking, beam=1)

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
        settings, space, start = self._settings, self._parts.space, self.history.step
        parents = self._parents()
        proposed, length = self._pacing.next_round(self.history, partial(self._propose, parents))
        candidates = proposed or [space.child(parents[0], {})]
        prunes = self._parts.pruner if len(candidates) >= self._parts.prunes_from else None
        rungs = [start + step for step in rung_steps(0, length, settings.rungs)] if prunes else []
        allowed = settings.skip_after or 0
        if settings.skip_doubling and parents[0].values["lr"] < settings.skip_threshold:
            allowed *= 2

        def conduct(race: RoundState) -> str | None:
            if allowed:
                lineups.in_order(race, candidates, allowed, settings.skip_group)
            else:
                race.run(candidates)
            if settings.strategy != "fixed" and (note := lineups.rescue(race, space, parents[0])):
                return note
            if len(candidates) > 1:
                return None
            is_warm_up = self.history.rounds and not start and length < self._clock.total
            return "warmed up from the probes' rate" if is_warm_up else "went on without a fork"

        name = f"{self._seed}-{len(self.history.rounds) + 1}"
        return self._plan(
            self._course.stops(start, start + length, rungs),
            conduct,
            jury=RoundPruner(prunes, self._parts.ranking.objective, name) if prunes else None,
            keeps=self._budget.keeps(len(candidates)) if self._budget.is_limited else (),
            patience=self.history.patience,
        )

    def _propose(self, parents: Sequence[Parent], width: int) -> list[Candidate]:
        settings, space, number = self._settings, self._parts.space, self.history.trained
        if settings.strategy == "fixed":
            return [space.child(parents[0], {})]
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
        return self._alone(candidate, self._course.stops(start, end), reason)

    def _follow(self, recipe: Recipe) -> Plan | None:
        if self.history.trained == len(recipe.segments):
            return None
        segment = recipe.segments[self.history.trained]
        stops = self._course.stops(segment.start, segment.end)
        if segment is recipe.segments[-1] and recipe.kind == "mean":
            stops = [EvalPoint(replace(stop.request, window=recipe.window)) for stop in stops]
            stops[-1] = EvalPoint(replace(stops[-1].request, kinds=(*self._course.kinds, "mean")))
        parent = self.history.survivors[0] if self.history.trained else None
        gamma = segment.values["lr"] / parent.lr if parent else 1.0
        candidate = Candidate(parent.id if parent else None, segment.values, gamma, segment.ramp)
        return self._alone(candidate, stops, "followed the schedule")

    def _alone(self, candidate: Candidate, stops: Sequence[EvalPoint], reason: str) -> Plan:
        def conduct(race: RoundState) -> str:
            race.run([candidate])
            return reason

        return self._plan(stops, conduct)

    def _plan(
        self,
        stops: Sequence[EvalPoint],
        conduct: Callable[[RoundState], str | None],
        **changes: Any,
    ) -> Plan:
        parts, total = self._parts, self._clock.total
        plan = Plan(
            phase="train",
            start=self.history.step,
            stops=stops,
            conduct=conduct,
            context=self._context(),
            ranking=parts.ranking,
            score=self._settings.score,
            left=lambda step: 1 - step / total,
            beam=parts.beam,
        )
        return replace(plan, **changes)

    def _context(self, width: int = NARROWEST) -> Context:
        rounds, progress = self.history.rounds, self.history.step / self._clock.total
        generator = random.Random(derive_seed(self._seed, "round", len(rounds)))
        return Context(len(rounds) + 1, progress, width, rounds, generator, dict(self._defaults))
