"""The parts of a search: the strategy's own, or those that the study names in their place."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from pathlib import Path

from optuna.pruners import BasePruner

from lrsearch.config import imports
from lrsearch.config.space import Dimension
from lrsearch.controller import proposers
from lrsearch.controller.pruning import build_pruner
from lrsearch.controller.sampling import build_sampler, sampled
from lrsearch.controller.selection import Ranking
from lrsearch.controller.space import Space
from lrsearch.controller.strategies import Strategy
from lrsearch.core.records import Objective


@dataclass(frozen=True)
class Parts:
    strategy: Strategy
    space: Space
    proposer: proposers.Proposer
    ranking: Ranking
    pruner: BasePruner | None


def build_parts(
    strategy: Strategy,
    objective: Objective,
    base: Path,
    added: Mapping[str, Dimension] | None = None,
    root_keys: Collection[str] = (),
) -> Parts:
    """`added` are dimensions that lrsearch found for itself, beside those of the study."""
    settings = strategy.settings
    selector = imports.resolve(settings.selector, base, ("search", "selector"))
    return Parts(
        strategy=strategy,
        space=Space(settings, added, root_keys),
        proposer=_proposer(strategy, objective, base),
        ranking=strategy.ranking(objective, selector),
        pruner=build_pruner(settings.pruner, len(settings.rungs), base) if settings.rungs else None,
    )


def _proposer(strategy: Strategy, objective: Objective, base: Path) -> proposers.Proposer:
    settings = strategy.settings
    if settings.proposer:
        return proposers.from_user(imports.resolve(settings.proposer, base, ("search", "proposer")))
    definition = None
    if settings.has_space_function:
        definition = imports.resolve(settings.space, base, ("search", "space"))
    if definition or settings.sampler:
        sampler = build_sampler(settings.sampler, base)
        return sampled(sampler, definition, settings.branches, objective)
    return strategy.proposer()
