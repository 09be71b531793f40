"""One round as it is played: groups of branches train to the same points, and then one wins.

Whatever needs training done is a generator, which yields requests and receives their results.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Protocol

from lrsearch.controller.eval_schedule import EvalPoint
from lrsearch.controller.history import Patience
from lrsearch.controller.proposers import Context
from lrsearch.controller.pruning import RoundPruner
from lrsearch.controller.selection import Ranking, Standing, paired_gap
from lrsearch.controller.space import Candidate
from lrsearch.core.errors import RunError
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
)


class Script(Protocol):
    def play(self, round: "RoundState") -> Requests[str | None]:
        """Run candidates, a group at a time. Return a sentence on the outcome, if there is one."""


@dataclass(frozen=True)
class Plan:
    """A round before it starts, at step `start` of a run of `total` steps.

    `keeps` caps how many branches pass each rung. With `patience`, the round ends early when that
    runs out.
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
    pruner: RoundPruner | None = None
    keeps: Sequence[int] = ()
    patience: Patience | None = None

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

    @property
    def end(self) -> int:
        return self._points[-1].request.until

    def play(self) -> Requests[Round]:
        """The whole round: run its script, and name the winner among the finishers."""
        plan = self.plan
        note = yield from plan.script.play(self)
        if not self.finishers:
            raise self._nothing_finished()
        standings = list(self.finishers.values())
        ordered, reason = plan.ranking.decide(standings, plan.share_left(self.end), plan.context)
        ids = tuple(standing.branch.id for standing in ordered)
        for id in ids:
            self.outcomes[id] = replace(self.outcomes[id], state="won" if id == ids[0] else "lost")
        yield Drop(ids[plan.beam :])
        margin, noise = paired_gap(*ordered[:2]) if len(ordered) > 1 else (None, None)
        decided = replace(self.so_far(), survivors=ids[: plan.beam], reason=note or reason)
        decided = replace(decided, margin=margin, noise=noise)
        if plan.phase == "train" and ids[0] in self._asked_to_stop:
            return replace(decided, stop="callback")
        return replace(decided, stop="patience") if self._is_out_of_patience(self.end) else decided

    def run(self, candidates: Sequence[Candidate]) -> Requests[list[Branch]]:
        """Take a group through the round. Those that get to its end join `finishers`."""
        branches = self.enter(candidates)
        yield Fork(tuple(branches))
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
        branches = [Branch(self._next_id + i, **vars(c)) for i, c in enumerate(candidates)]
        self._next_id += len(branches)
        self.outcomes |= {branch.id: Outcome(branch, "running", 0) for branch in branches}
        return branches

    def skip(self, branches: Iterable[Branch]) -> Requests[None]:
        for branch in branches:
            self.finishers.pop(branch.id, None)
            yield self._leave(branch.id, "skipped")

    def ranked(self) -> list[Standing]:
        left = self.plan.share_left(self.end)
        return self.plan.ranking.order(list(self.finishers.values()), left)

    def release_losers(self) -> Requests[None]:
        """Free the memory of finishers that can no longer survive."""
        if not self.plan.ranking.selector and not self.plan.ranking.tie:
            yield Drop(tuple(standing.branch.id for standing in self.ranked()[self.plan.beam :]))

    def so_far(self) -> Round:
        results = tuple(replace(result, batch_losses={}) for result in self.results)
        plan, outcomes = self.plan, tuple(self.outcomes.values())
        return Round(plan.context.round, plan.phase, plan.start, self.end, outcomes, results)

    def _train(self, request: TrainRequest) -> Requests[list[Standing]]:
        results = yield request
        self.results += results
        self._patience = self._patience and self._patience.after(results)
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
        return RunError(
            f"Every branch of {where} diverged, down to the rate {lowest:.3g}. Look for values "
            "that are not finite in the data, the loss or the monitor, or set clip_norm."
        )
