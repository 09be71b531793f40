"""A strategy is a choice of parts. This is where a study's settings become them."""

import math
from dataclasses import dataclass
from pathlib import Path

from optuna.pruners import BasePruner

from lrsearch.config import imports
from lrsearch.config.base import Spec
from lrsearch.config.search import SearchSettings
from lrsearch.controller import proposers
from lrsearch.controller.pruning import build_pruner
from lrsearch.controller.sampling import build_sampler, sampled
from lrsearch.controller.selection import Ranking
from lrsearch.controller.space import Space
from lrsearch.core.records import Objective

_POPULATION = 4
_GREEDY_PRUNES_FROM = 5


@dataclass(frozen=True)
class Parts:
    """`pruner` is asked in rounds of at least `prunes_from` branches."""

    space: Space
    proposer: proposers.Proposer
    ranking: Ranking
    pruner: BasePruner | None
    prunes_from: int
    beam: int


def build_parts(settings: SearchSettings, objective: Objective, base: Path) -> Parts:
    selector = imports.resolve(settings.selector, base, ("search", "selector"))
    is_auto = isinstance(settings.pruner, Spec) and settings.pruner.name == "auto"
    is_lenient = is_auto and settings.strategy == "greedy" and not settings.budget
    size, replaced = _population(settings)
    return Parts(
        space=Space(settings),
        proposer=_proposer(settings, objective, base),
        ranking=Ranking(objective, settings.tie, selector),
        pruner=build_pruner(settings.pruner, len(settings.rungs), base) if settings.rungs else None,
        prunes_from=_GREEDY_PRUNES_FROM if is_lenient else 2,
        beam=size - replaced if settings.strategy == "pbt" else settings.beam,
    )


def _population(settings: SearchSettings) -> tuple[int, int]:
    affordable = math.floor(settings.budget_runs) if settings.budget_runs else None
    size = settings.branches or affordable or _POPULATION
    size = min(size, affordable or size)
    return size, min(size - 1, math.ceil(size * settings.truncation))


def _proposer(settings: SearchSettings, objective: Objective, base: Path) -> proposers.Proposer:
    if settings.proposer:
        return proposers.from_user(imports.resolve(settings.proposer, base, ("search", "proposer")))
    definition = None
    if settings.space is not None and not isinstance(settings.space, dict):
        definition = imports.resolve(settings.space, base, ("search", "space"))
    if definition or settings.sampler:
        sampler = build_sampler(settings.sampler, base)
        return sampled(sampler, definition, settings.branches, objective)
    if settings.strategy == "pbt":
        return proposers.population(*_population(settings))
    return proposers.grid if settings.candidates == "grid" else proposers.one_at_a_time
