"""The parts of a search: the strategy's own, or those that the study names in their place."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from optuna.pruners import BasePruner

from lrsearch.config import imports
from lrsearch.config.dimensions import Dimension
from lrsearch.controller import proposers
from lrsearch.controller.judging import Standing
from lrsearch.controller.pruning import build_pruner
from lrsearch.controller.sampling import build_sampler, sampled
from lrsearch.controller.space import Space
from lrsearch.controller.strategies import Strategy
from lrsearch.core.records import Objective


@dataclass(frozen=True)
class Parts:
    strategy: Strategy
    space: Space
    proposer: proposers.Proposer
    objective: Objective
    sampler: proposers.Proposer
    selector: Callable[[Sequence[Standing], proposers.Context], Standing] | None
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
    definition = None
    if settings.has_space_function:
        definition = imports.resolve(settings.space, base, ("search", "space"))
    sampler = sampled(build_sampler(settings.sampler, base), definition, objective)
    proposer = sampler if definition or settings.sampler else strategy.proposer()
    if settings.proposer:
        function = imports.resolve(settings.proposer, base, ("search", "proposer"))
        proposer = proposers.from_user(function)
    return Parts(
        strategy=strategy,
        space=Space(settings, added, root_keys),
        proposer=proposer,
        objective=objective,
        sampler=sampler,
        selector=imports.resolve(settings.selector, base, ("search", "selector")),
        pruner=build_pruner(settings.pruner, len(settings.rungs), base) if settings.rungs else None,
    )
