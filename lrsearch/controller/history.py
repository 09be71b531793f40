"""What the committed rounds add up to. A resumed run rebuilds it from their records alone."""

from collections.abc import Iterable
from dataclasses import dataclass, field, replace

from lrsearch.core.lineage import ancestry
from lrsearch.core.records import Branch, EvalResult, Extension, Objective, Round, Scores


@dataclass(frozen=True)
class Patience:
    """When the run last found a new best, and how many steps it will wait for the next."""

    objective: Objective
    wait: float
    min_delta: float
    best: float = float("inf")
    step: int = 0

    def after(self, results: Iterable[EvalResult]) -> "Patience":
        state = self
        for result in results:
            found = self.objective.best_of(result)
            if (
                found
                and (badness := self.objective.badness(found[1])) < state.best - self.min_delta
            ):
                state = replace(state, best=badness, step=max(state.step, result.step))
        return state

    def is_out(self, step: int) -> bool:
        return step - self.step >= self.wait


@dataclass
class SearchHistory:
    """Running totals, so that planning a round does not get slower as the run gets longer."""

    patience: Patience
    extension: Extension | None = None
    rounds: list[Round] = field(default_factory=list)
    step: int = 0
    spent: int = 0
    seconds: float = 0.0
    branches: int = 0
    trained: int = 0
    forks: int = 0
    since_fork: int = 0
    is_rate_open: bool = False
    lineage_scores: list[Scores] = field(default_factory=list)
    """Each training round's winner, at the round's end, on the weights that are scored."""
    raw_scores: Scores = field(default_factory=dict)
    """The last of those winners, on its raw weights."""

    def add(self, round: Round) -> None:
        self.rounds.append(round)
        self.spent += round.steps
        self.seconds += round.seconds
        self.branches += len(round.outcomes)
        if round.phase == "train":
            forked = len(round.outcomes) > 1
            self.step = round.end
            self.trained += 1
            self.forks += forked and not round.compares_variants
            self.since_fork = 0 if forked else self.since_fork + 1
            self.patience = self.patience.after(round.readings)
            self.is_rate_open = round.is_open if forked else self.is_rate_open
            if round.compares_variants:  # the lead may have passed to another variant
                self.lineage_scores = []
                for earlier, branch in ancestry(self.rounds, round.survivors[0])[:-1]:
                    self._note_scores(earlier, branch)
            self._note_scores(round, round.survivors[0])
        if self.extension and self.starts_an_extension:
            # The search starts afresh from there, and the finished run is no part of its budget.
            self.step = self.spent = self.extension.step
            self.forks, self.is_rate_open, self.lineage_scores = 0, False, []
            self.patience = replace(self.patience, step=self.step)
            self._note_scores(self.tip, self.tip.survivors[0])

    def _note_scores(self, round: Round, branch: int) -> None:
        own = [r for r in round.readings if r.branch == branch]
        # If it was scored on part of the data and on all, later rounds compare with the part.
        last = next(r for r in own if r.step == own[-1].step and (r.partial or r is own[-1]))
        self.raw_scores = last.columns("raw")
        self.lineage_scores.append(last.columns(next(reversed(last.valid), "raw")))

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
    def start_results(self) -> list[EvalResult]:
        """The validations of the starting weights, one for each variant of the task."""
        return [result for round in self.rounds[:1] for result in round.readings if not result.step]

    @property
    def probed_loss(self) -> float | None:
        """The best probe's validation loss."""
        results = (r for round in self.rounds[:1] if round.phase == "probe" for r in round.readings)
        return min(
            (s["loss"] for r in results if r.step for s in r.valid.values() if "loss" in s),
            default=None,
        )

    @property
    def survivors(self) -> list[Branch]:
        return [self.tip.outcome(id).branch for id in self.tip.survivors]
