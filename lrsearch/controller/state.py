"""What a search is made of, and where it stands. Every stage is planned from this."""

import itertools
import math
import random
from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass, field, replace

from lrsearch.config.study import Study
from lrsearch.controller.budget import budget_for
from lrsearch.controller.history import Patience, SearchHistory
from lrsearch.controller.judging import training_gain
from lrsearch.controller.parts import Parts
from lrsearch.controller.proposers import Context
from lrsearch.controller.space import Candidate, Space, distinct
from lrsearch.core.records import RunInfo, Values
from lrsearch.core.schedule import Schedule
from lrsearch.core.seeds import derive_seed


@dataclass
class SearchState:
    """Only the `history` of committed rounds ever changes, so a resume restores nothing else.

    Attributes:
        roots: The values to start from, once for each variant of the task.
        defaults: The task's own optimizer settings.
        recipe: A schedule to follow, in place of a search.
        may_screen: Whether branches may be compared on part of the validation data.
        has_valid_loss: Whether the task has a validation loss, which then judges the probes.
        trials_only: Whether the executor cannot fork, so that each branch starts at step 0.
    """

    study: Study
    info: RunInfo
    space: Space
    roots: Sequence[Values]
    parts: Parts
    _: KW_ONLY
    defaults: Values = field(default_factory=dict)
    recipe: Schedule | None = None
    may_screen: bool = False
    has_valid_loss: bool = True
    trials_only: bool = False

    def __post_init__(self) -> None:
        self.settings, self.clock = self.study.search, self.info.clock
        self.looks_ahead = self.settings.strategy == "lookahead"
        self.budget = budget_for(self.study, self.info, self.space.has_variants)
        wait = (self.settings.patience or math.inf) * self.clock.steps_per_epoch
        patience = Patience(self.info.objective, wait, self.settings.min_delta)
        self.history = SearchHistory(patience, self.settings.score, self.info.extension)

    @property
    def total(self) -> int:
        """The step at which the run ends."""
        return self.budget.end(self.history)

    @property
    def steps_left(self) -> int:
        return self.total - self.history.step

    @property
    def spare(self) -> float:
        """The steps that are left for searching."""
        return self.budget.spare(self.history)

    @property
    def beam(self) -> int:
        """How many branches of a round go on."""
        if self.settings.strategy == "pbt":
            return self.settings.population - self.settings.replaced
        return self.settings.beam

    @property
    def parents(self) -> list[Candidate]:
        """The unchanged child of each survivor, or else of each root. The best comes first."""
        history, space = self.history, self.space
        if not history.rounds:
            return [Candidate(None, root) for root in self.roots]
        decided = [history.tip.next_values, *history.tip.rival_values]
        if history.trained:
            pairs = itertools.zip_longest(history.survivors, decided[: len(history.survivors)])
            return [space.moved(Candidate(b.id, b.values), changes or {}) for b, changes in pairs]
        rates = {space.probed_as(values): values["lr"] for values in decided}
        places = {variant: place for place, variant in enumerate(rates)}
        roots = sorted(self.roots, key=lambda root: places.get(space.probed_as(root), math.inf))
        starts = (root | {"lr": rates.get(space.probed_as(root), root["lr"])} for root in roots)
        return [Candidate(None, values) for values in starts]

    @property
    def patience(self) -> Patience:
        """A run without `epochs` also ends by itself, once it has learned and then overfits."""
        history, patience = self.history, self.history.patience
        if self.study.epochs or self.settings.patience or len(history.trail) < 2:
            return patience
        best, last = min(history.trail, key=lambda each: each.loss), history.trail[-1]
        has_learned = all(
            patience.best < patience.objective.badness(s.score) for s in history.starts
        )
        if not (has_learned and training_gain(best, last) > 0 and last.loss > best.loss):
            return patience
        return replace(patience, wait=max(2 * self.clock.steps_per_epoch, self.total / 6))

    def proposed(self, parents: Sequence[Candidate], width: int = 3) -> list[Candidate]:
        """The candidates that the study asks for, about `width` for each parent."""
        if planned := self.settings.planned_lrs[self.history.trained :]:
            rates = planned[0]
            return distinct([self.space.moved(p, {"lr": rate}) for p in parents for rate in rates])
        context = self.context(self.settings.branches or width)
        return distinct(self.parts.proposer(self.space, parents, context))

    def context(self, width: int = 3, *wave: int) -> Context:
        """What a proposer or selector is told. Each `wave` of a round has its own generator."""
        rounds, progress = self.history.rounds, self.history.step / self.total
        generator = random.Random(derive_seed(self.study.seed, "round", len(rounds), *wave))
        known = rounds, generator, dict(self.defaults), self.info.objective
        return Context(len(rounds) + 1, progress, width, *known)

    def rungs_in(self, length: int) -> list[int]:
        """The steps of a stage, from its start, after which the pruner is asked."""
        shares = self.settings.rungs if self.parts.pruner else ()
        return sorted({round(length * share) for share in shares} - {0, length})

    def extra_steps(self, branches: int, length: int) -> int:
        """What so many branches cost beyond one, if each rung lets half of them through."""
        rungs = [] if self.settings.skip_after else self.rungs_in(length)
        steps = 0
        for start, end in itertools.pairwise([0, *rungs, length]):
            steps += (branches - 1) * (end - start)
            branches = max(min(branches, self.beam), math.ceil(branches / 2))
        return steps
