"""One round as it is played: groups of branches run the same stops, and then one wins."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace

from lrsearch.controller.eval_schedule import EvalPoint
from lrsearch.controller.history import Patience
from lrsearch.controller.proposers import Context
from lrsearch.controller.pruning import RoundPruner
from lrsearch.controller.selection import Ranking, Standing, paired_gap
from lrsearch.controller.space import Candidate
from lrsearch.core.protocols import Track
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


@dataclass(frozen=True)
class Plan:
    """A round before it starts. `conduct` sends its candidates into the race, a group at a time.

    `keeps` caps how many branches pass each rung. `left` gives the share of the run that remains
    after a step. With `patience`, the round ends early when that runs out.
    """

    phase: Phase
    start: int
    stops: Sequence[EvalPoint]
    conduct: Callable[["RoundState"], str | None]
    context: Context
    ranking: Ranking
    score: Kind
    left: Callable[[int], float]
    beam: int = 1
    jury: RoundPruner | None = None
    keeps: Sequence[int] = ()
    patience: Patience | None = None


@dataclass
class RoundState:
    """The open round. Branch ids count on from `next_id`."""

    plan: Plan
    track: Track
    next_id: int
    outcomes: dict[int, Outcome] = field(default_factory=dict)
    readings: list[EvalResult] = field(default_factory=list)
    finishers: dict[int, Standing] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self._stops = list(self.plan.stops)
        self._patience = self.plan.patience
        self._passed = [0] * len(self.plan.keeps)
        self._stoppers: set[int] = set()

    @property
    def end(self) -> int:
        return self._stops[-1].request.until

    def run(self, candidates: Sequence[Candidate]) -> list[Branch]:
        """Take a group through the round. Those that get to its end join `finishers`."""
        branches = self.enter(candidates)
        self.track.fork(branches)
        live = [branch.id for branch in branches]
        standings: list[Standing] = []
        for number, stop in enumerate(self._stops):
            standings = self._advance(replace(stop.request, branches=tuple(live)))
            if stop.rung and standings:
                self._prune(stop.rung, stop.request.until, standings)
            if not (live := [id for id in live if self.outcomes[id].state == "running"]):
                break
            if not self.finishers and self._ends_here(stop.request, standings):
                del self._stops[number + 1 :]
                break
        self.finishers |= {s.branch.id: s for s in standings if s.branch.id in live}
        return branches

    def enter(self, candidates: Sequence[Candidate]) -> list[Branch]:
        """Put candidates on record, without training them."""
        branches = [Branch(self.next_id + i, **vars(c)) for i, c in enumerate(candidates)]
        self.next_id += len(branches)
        self.outcomes |= {branch.id: Outcome(branch, "running", 0) for branch in branches}
        return branches

    def skip(self, branches: Iterable[Branch]) -> None:
        for branch in branches:
            self._leave(branch.id, "skipped")
            self.finishers.pop(branch.id, None)

    def ranked(self) -> list[Standing]:
        return self.plan.ranking.order(list(self.finishers.values()), self.plan.left(self.end))

    def release_losers(self) -> None:
        """Free the memory of finishers that can no longer survive."""
        if not self.plan.ranking.selector and not self.plan.ranking.tie:
            self.track.drop([standing.branch.id for standing in self.ranked()[self.plan.beam :]])

    def so_far(self) -> Round:
        readings = tuple(replace(reading, batch_losses={}) for reading in self.readings)
        plan, outcomes = self.plan, tuple(self.outcomes.values())
        return Round(plan.context.round, plan.phase, plan.start, self.end, outcomes, readings)

    def decide(self, note: str | None) -> Round:
        """Name the winner among the finishers. A `note` from the conductor explains it better."""
        plan, standings = self.plan, list(self.finishers.values())
        ordered, reason = plan.ranking.decide(standings, plan.left(self.end), plan.context)
        ids = [standing.branch.id for standing in ordered]
        for id in ids:
            self.outcomes[id] = replace(self.outcomes[id], state="won" if id == ids[0] else "lost")
        self.track.drop(ids[plan.beam :])
        margin, noise = paired_gap(*ordered[:2]) if len(ordered) > 1 else (None, None)
        decided = replace(self.so_far(), survivors=tuple(ids[: plan.beam]), reason=note or reason)
        decided = replace(decided, margin=margin, noise=noise)
        if plan.phase == "train" and ids[0] in self._stoppers:
            return replace(decided, stop="callback")
        return replace(decided, stop="patience") if self._is_out_of_patience(self.end) else decided

    def _advance(self, request: TrainRequest) -> list[Standing]:
        readings = self.track.advance(request)
        self.readings += readings
        self._patience = self._patience and self._patience.after(readings)
        standings = []
        for reading in readings:
            id, kind = (
                reading.branch,
                self.plan.score if self.plan.score in request.kinds else "raw",
            )
            score = self.plan.ranking.objective.value(reading, kind)
            outcome = replace(self.outcomes[id], steps=reading.step - self.plan.start)
            self.outcomes[id] = outcome
            if reading.fault or (request.kinds and score is None and reading.step):
                self.outcomes[id] = replace(outcome, score=None)
                self._leave(id, reading.fault or "diverged")
            elif request.kinds and score is not None:
                self.outcomes[id] = replace(outcome, score=score)
                losses = reading.batch_losses.get(kind, ())
                standings.append(Standing(outcome.branch, score, reading.columns(kind), losses))
            if reading.wants_stop:
                self._stoppers.add(id)
        return standings

    def _prune(self, rung: int, step: int, standings: Sequence[Standing]) -> None:
        plan = self.plan
        ordered = plan.ranking.order(standings, plan.left(step))
        hopeless = plan.jury.hopeless(rung, ordered) if plan.jury else set()
        for place, standing in enumerate(ordered):
            is_needed = place + len(self.finishers) < plan.beam
            is_full = bool(plan.keeps) and self._passed[rung - 1] >= plan.keeps[rung - 1]
            if not is_needed and (is_full or standing.branch.id in hopeless):
                self._leave(standing.branch.id, "pruned")
            elif plan.keeps:
                self._passed[rung - 1] += 1

    def _ends_here(self, request: TrainRequest, standings: Sequence[Standing]) -> bool:
        if self.plan.phase == "probe" or not standings or request.partial:
            return False
        leader = self.plan.ranking.order(standings, self.plan.left(request.until))[0]
        return leader.branch.id in self._stoppers or self._is_out_of_patience(request.until)

    def _is_out_of_patience(self, step: int) -> bool:
        return bool(self._patience and self._patience.is_out(step) and self.plan.left(step))

    def _leave(self, id: int, state: State) -> None:
        self.outcomes[id] = replace(self.outcomes[id], state=state)
        self.track.drop([id])
