"""One round as it is played: groups of branches train to the same points, and then one wins.

Whatever needs training done is a generator, which yields requests and receives their results.
"""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Protocol

from lrsearch.controller.eval_schedule import EvalPoint
from lrsearch.controller.history import Patience
from lrsearch.controller.noise import paired_gap, with_pooled_losses
from lrsearch.controller.proposers import Context
from lrsearch.controller.screening import Screen
from lrsearch.controller.selection import Ranking, Standing
from lrsearch.controller.space import Candidate
from lrsearch.core.envelope import Ramp
from lrsearch.core.errors import DivergedError, RunError
from lrsearch.core.protocols import Drop, Fork, Requests
from lrsearch.core.records import (
    Branch,
    EvalResult,
    Kind,
    Outcome,
    Phase,
    Round,
    State,
    TrainRequest,
    Values,
    variant_of,
)

if TYPE_CHECKING:  # `show` reads the strategies, and should not wait for Optuna
    from lrsearch.controller.pruning import RoundPruner


@dataclass(frozen=True)
class Verdict:
    """What a script makes of its round. Without a `winner` and a `reason`, the ranking gives them.

    The winner goes on with `next_values`. `is_open` says that the rate is still to be settled.
    `rivals` are branches of other variants that go on too, each with its next values.
    """

    reason: str | None = None
    winner: int | None = None
    next_values: Values = field(default_factory=dict)
    is_open: bool = False
    rivals: dict[int, Values] = field(default_factory=dict)


class Script(Protocol):
    def play(self, round: "RoundState") -> Requests[Verdict]:
        """Run candidates, a group at a time."""


@dataclass(frozen=True)
class Plan:
    """A round before it starts, at step `start` of a run of `total` steps.

    `keeps` caps how many branches pass each rung. With `patience`, the round ends early when that
    runs out. Going back may cost `spare` steps. `ramp` is for candidates that have none.

    The starting weights are validated as `start_kinds`, unless `start_results` holds that already.
    With `in_full_at`, branches are compared on part of the validation data, and at those steps the
    leader is validated on all of it.
    """

    phase: Phase
    start: int
    total: int
    points: Sequence[EvalPoint]
    script: Script
    context: Context
    ranking: Ranking
    score: Kind
    beam: int = 1
    pruner: "RoundPruner | None" = None
    keeps: Sequence[int] = ()
    patience: Patience | None = None
    spare: float = math.inf
    ramp: Ramp | None = None
    start_kinds: tuple[Kind, ...] = ()
    start_results: Sequence[EvalResult] = ()
    in_full_at: frozenset[int] | None = None
    root_keys: tuple[str, ...] = ()
    compares_variants: bool = False

    def share_left(self, step: int) -> float:
        return 1 - step / self.total


class RoundState:
    """The open round. Its branches are numbered from `next_id`."""

    def __init__(self, plan: Plan, next_id: int) -> None:
        self.plan, self._next_id = plan, next_id
        self.outcomes: dict[int, Outcome] = {}
        self.results: list[EvalResult] = []
        self.finishers: dict[int, Standing] = {}
        self._points, self._patience = list(plan.points), plan.patience
        self._passed = [0] * len(plan.keeps)
        self._asked_to_stop: set[int] = set()
        self._validated_variants: list[Values] = []
        self._readings: list[EvalResult] = []
        self._screen = Screen(plan.ranking.objective)

    @property
    def end(self) -> int:
        return self._points[-1].request.until

    def play(self) -> Requests[Round]:
        """The whole round: run its script, and name the winner among the finishers."""
        plan = self.plan
        verdict = yield from plan.script.play(self)
        if not self.finishers:
            raise self._nothing_finished()
        standings = list(self.finishers.values())
        ordered, reason = plan.ranking.decide(standings, plan.share_left(self.end), plan.context)
        places = {id: place for place, id in enumerate((verdict.winner, *verdict.rivals))}
        ordered.sort(key=lambda standing: places.get(standing.branch.id, len(places)))
        beam = len(places) if plan.compares_variants else plan.beam
        ids = tuple(standing.branch.id for standing in ordered)
        for id in ids:
            self.outcomes[id] = replace(self.outcomes[id], state="won" if id == ids[0] else "lost")
        yield Drop(ids[beam:])
        losses = [standing.batch_losses for standing in ordered[:2]]
        margin, noise = paired_gap(*losses) if len(ordered) > 1 else (None, None)
        decided = replace(self.so_far(), survivors=ids[:beam], reason=verdict.reason or reason)
        decided = replace(
            decided,
            margin=margin,
            noise=noise,
            next_values=verdict.next_values,
            is_open=verdict.is_open,
            rival_values=tuple(verdict.rivals.values()),
        )
        decided = with_pooled_losses(decided, self.results, plan.score)
        if plan.phase == "train" and ids[0] in self._asked_to_stop:
            return replace(decided, stop="callback")
        return replace(decided, stop="patience") if self._is_out_of_patience(self.end) else decided

    def run(self, candidates: Sequence[Candidate]) -> Requests[list[Branch]]:
        """Take a group through the round. Those that get to its end join `finishers`."""
        branches = self.enter(candidates)
        yield Fork(tuple(branches))
        yield from self._validate_the_start(branches)
        live = [branch.id for branch in branches]
        standings: list[Standing] = []
        for number, point in enumerate(self._points):
            standings = yield from self._train(replace(point.request, branches=tuple(live)))
            if point.rung and standings:
                yield from self._prune(point.rung, point.request.until, standings)
            if not (live := [id for id in live if self.outcomes[id].state == "running"]):
                break
            if not self.finishers and self._ends_here(point.request, standings):
                del self._points[number + 1 :]
                break
        self.finishers |= {s.branch.id: s for s in standings if s.branch.id in live}
        return branches

    def enter(self, candidates: Sequence[Candidate]) -> list[Branch]:
        """Put candidates on record, without training them."""
        shaped = (replace(c, ramp=c.ramp or self.plan.ramp) for c in candidates)
        branches = [Branch(self._next_id + i, **vars(c)) for i, c in enumerate(shaped)]
        self._next_id += len(branches)
        self.outcomes |= {branch.id: Outcome(branch, "running", 0) for branch in branches}
        return branches

    def skip(self, branches: Iterable[Branch]) -> Requests[None]:
        for branch in branches:
            self.finishers.pop(branch.id, None)
            yield self._leave(branch.id, "skipped")

    def can_afford_another(self, later: int = 0) -> bool:
        """Whether the budget pays for one more branch to the round's end, beside `later` ones."""
        spent = sum(outcome.steps for outcome in self.outcomes.values())
        return spent + later * (self.end - self.plan.start) <= self.plan.spare

    def starting_point(self) -> Standing | None:
        """The starting weights as a rival to the finishers, if they have a score."""
        kind, objective = self.plan.score, self.plan.ranking.objective
        starts = (r for r in (*self.plan.start_results, *self.results) if not r.step)
        results = [r for r in starts if r.partial == (self.plan.in_full_at is not None)]
        scored = [(r, score) for r in results if (score := objective.value(r, kind)) is not None]
        if not scored:
            return None
        result, score = min(scored, key=lambda pair: objective.badness(pair[1]))
        branch = Branch(result.branch, None, {})
        return Standing(branch, score, result.columns(kind), result.batch_losses.get(kind, ()))

    def ranked(self) -> list[Standing]:
        left = self.plan.share_left(self.end)
        return self.plan.ranking.order(list(self.finishers.values()), left)

    def release_losers(self) -> Requests[None]:
        """Free the memory of finishers that can no longer survive."""
        if not self.plan.ranking.selector and not self.plan.ranking.tie:
            yield Drop(tuple(standing.branch.id for standing in self.ranked()[self.plan.beam :]))

    def so_far(self) -> Round:
        """The round's record."""
        plan, outcomes, results = self.plan, tuple(self.outcomes.values()), tuple(self._readings)
        record = Round(plan.context.round, plan.phase, plan.start, self.end, outcomes, results)
        return replace(record, compares_variants=plan.compares_variants)

    def _validate_the_start(self, branches: Sequence[Branch]) -> Requests[None]:
        """Once for each variant of the task, on the first branch that has it."""
        for branch in branches if self.plan.start_kinds else ():
            if (
                variant := variant_of(branch.values, self.plan.root_keys)
            ) not in self._validated_variants:
                self._validated_variants.append(variant)
                request = TrainRequest((branch.id,), 0, self.plan.start_kinds, closes=False)
                if self.plan.in_full_at is not None:
                    yield from self._ask(replace(request, kinds=(self.plan.score,), partial=True))
                    request = replace(request, kinds=("raw",))
                yield from self._ask(request)

    def _ask(self, request: TrainRequest) -> Requests[Sequence[EvalResult]]:
        results = yield request
        self.results += results
        # Of the losses by batch, only the start's are needed whole after the round.
        self._readings += (replace(r, batch_losses={}) if r.step else r for r in results)
        self._patience = self._patience and self._patience.after(results)
        return results

    def _train(self, request: TrainRequest) -> Requests[list[Standing]]:
        if self.plan.in_full_at is None or request.partial or not request.kinds:
            return (yield from self._judge(request))
        if request.until not in self.plan.in_full_at:
            # From the second round's end on, the raw weights show whether the rate is too noisy.
            needs_all = self.plan.start and request.until == self.plan.points[-1].request.until
            is_scored = self.plan.score in request.kinds and not needs_all
            kinds = (self.plan.score,) if is_scored else request.kinds
            return (yield from self._judge(replace(request, kinds=kinds, partial=True)))
        standings = yield from self._judge(replace(request, partial=True, closes=False))
        live = {standing.branch.id for standing in standings}
        screened = [r for r in self.results[-len(request.branches) :] if r.branch in live]
        for closing in self._screen.closing_requests(request, screened):
            for result in (yield from self._ask(closing)):
                if result.fault or (closing.kinds and not self._screen.objective.best_of(result)):
                    self.outcomes[result.branch] = replace(self.outcomes[result.branch], score=None)
                    yield self._leave(result.branch, result.fault or "diverged")
        return [s for s in standings if self.outcomes[s.branch.id].state == "running"]

    def _judge(self, request: TrainRequest) -> Requests[list[Standing]]:
        results = yield from self._ask(request)
        kind = self.plan.score if self.plan.score in request.kinds else "raw"
        standings = []
        for result in results:
            id, score = result.branch, self.plan.ranking.objective.value(result, kind)
            outcome = replace(self.outcomes[id], steps=result.step - self.plan.start)
            self.outcomes[id] = outcome
            if result.fault or (request.kinds and score is None and result.step):
                self.outcomes[id] = replace(outcome, score=None)
                yield self._leave(id, result.fault or "diverged")
            elif request.kinds and score is not None:
                self.outcomes[id] = replace(outcome, score=score)
                losses = result.batch_losses.get(kind, ())
                standings.append(Standing(outcome.branch, score, result.columns(kind), losses))
            if result.wants_stop:
                self._asked_to_stop.add(id)
        return standings

    def _prune(self, rung: int, step: int, standings: Sequence[Standing]) -> Requests[None]:
        plan = self.plan
        ordered = plan.ranking.order(standings, plan.share_left(step))
        hopeless = plan.pruner.hopeless(rung, ordered) if plan.pruner else set()
        for place, standing in enumerate(ordered):
            is_needed = place + len(self.finishers) < plan.beam
            is_full = bool(plan.keeps) and self._passed[rung - 1] >= plan.keeps[rung - 1]
            if not is_needed and (is_full or standing.branch.id in hopeless):
                yield self._leave(standing.branch.id, "pruned")
            elif plan.keeps:
                self._passed[rung - 1] += 1

    def _ends_here(self, request: TrainRequest, standings: Sequence[Standing]) -> bool:
        if self.plan.phase == "probe" or not standings or request.partial:
            return False
        leader = self.plan.ranking.order(standings, self.plan.share_left(request.until))[0]
        return leader.branch.id in self._asked_to_stop or self._is_out_of_patience(request.until)

    def _is_out_of_patience(self, step: int) -> bool:
        return bool(self._patience and self._patience.is_out(step) and self.plan.share_left(step))

    def _leave(self, id: int, state: State) -> Drop:
        self.outcomes[id] = replace(self.outcomes[id], state=state)
        return Drop((id,))

    def _nothing_finished(self) -> RunError:
        where, outcomes = f"round {self.plan.context.round}", self.outcomes.values()
        if any(outcome.state == "failed" for outcome in outcomes):
            return RunError(f"No branch of {where} finished: the workers kept failing.")
        lowest = min(outcome.branch.lr for outcome in outcomes)
        advice = "Look for values that are not finite in the loss or the monitor, or set clip_norm."
        if not self.can_afford_another():
            advice = "The budget leaves no room to try again: raise it, or start at a lower rate."
        return DivergedError(
            f"Every branch of {where} diverged, down to the rate {lowest:.3g}. {advice}"
        )
