"""What the committed rounds add up to. A resumed run rebuilds it from their records alone."""

import math
from collections.abc import Iterable
from dataclasses import dataclass, field, replace

from lrsearch.controller.judging import Standing
from lrsearch.core.records import Branch, EvalResult, Extension, Kind, Objective, Round


@dataclass(frozen=True)
class Patience:
    """When the run last found a new best, and how many steps it will wait for the next."""

    objective: Objective
    wait: float
    min_delta: float
    best: float = math.inf
    step: int = 0

    def after(self, results: Iterable[EvalResult]) -> "Patience":
        state = self
        for result in results:
            found = self.objective.best_of(result)
            badness = self.objective.badness(found[1]) if found else math.inf
            if badness < state.best - self.min_delta:
                state = replace(state, best=badness, step=max(state.step, result.step))
        return state

    def is_out(self, step: int) -> bool:
        return step - self.step >= self.wait


@dataclass
class SearchHistory:
    """Running totals, so that planning a round does not get slower as the run gets longer.

    `score` is the kind of weights that branches are compared on.
    """

    patience: Patience
    score: Kind
    extension: Extension | None = None
    rounds: list[Round] = field(default_factory=list)
    step: int = 0
    spent: int = 0
    seconds: float = 0.0
    branches: int = 0
    trained: int = 0
    forks: int = 0
    since_fork: int = 0
    starts: list[Standing] = field(default_factory=list)
    """The starting weights of each variant."""
    trail: list[Standing] = field(default_factory=list)
    """Where the winner of each round stood at its end."""

    def add(self, round: Round) -> None:
        self.rounds.append(round)
        self.spent += round.steps
        self.seconds += round.seconds
        self.branches += len(round.outcomes)
        for id in dict.fromkeys(result.branch for result in round.readings if not result.step):
            self.starts += self._standing(round, id, step=0)
        if len(self.rounds) == 2 and not self.trained:  # nothing descends from a probe
            self.trail.clear()
        self.trail += self._standing(round, round.survivors[0], round.end)
        if round.phase == "train":
            forked = len(round.outcomes) > 1
            self.step = round.end
            self.trained += 1
            self.forks += forked
            self.since_fork = 0 if forked else self.since_fork + 1
            self.patience = self.patience.after(round.readings)
        if round.is_outdated:
            self.patience = replace(self.patience, best=math.inf, step=self.step)
        if self.extension and self.starts_an_extension:
            # The search starts afresh from there, and the finished run is no part of its budget.
            self.step = self.spent = self.extension.step
            self.forks, self.trail = 0, self._standing(self.tip, self.tip.survivors[0], self.step)
            self.patience = replace(self.patience, step=self.step)

    def _standing(self, round: Round, id: int, step: int) -> list[Standing]:
        """Where a branch stood at a step, if that is known and can still be compared with.

        If it was scored on part of the data and then on all, later rounds compare with the part.
        """
        own = [r for r in round.readings if r.branch == id and r.step == step and r.valid]
        if round.is_outdated or not own:
            return []
        kind = self.score if self.score in own[0].valid else "raw"
        found = Standing.of(round.outcome(id).branch, own[0], self.patience.objective, kind)
        return [found] if found else []

    @property
    def starts_an_extension(self) -> bool:
        return bool(self.extension and len(self.rounds) == self.extension.rounds)

    @property
    def tip(self) -> Round:
        """The round that the next one goes on from."""
        if self.extension and self.starts_an_extension:
            place = self.rounds[self.extension.after - 1]
            return replace(place, survivors=place.survivors[:1], stop=None)
        return self.rounds[-1]

    @property
    def survivors(self) -> list[Branch]:
        return [self.tip.outcome(id).branch for id in self.tip.survivors]
