"""The parts of a search that a study can replace: proposer, sampler, selector and pruner."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from optuna.pruners import BasePruner

from lrsearch.config import imports
from lrsearch.config.search import SearchSettings
from lrsearch.controller import proposers
from lrsearch.controller.judging import Standing
from lrsearch.controller.pruning import build_pruner
from lrsearch.controller.sampling import build_sampler, sampled


@dataclass(frozen=True)
class Parts:
    proposer: proposers.Proposer
    sampler: proposers.Proposer
    selector: Callable[[Sequence[Standing], proposers.Context], Standing] | None
    pruner: BasePruner | None

    @classmethod
    def of(cls, settings: SearchSettings, base: Path) -> Self:
        """Import what the settings name. `base` is where their relative paths start."""
        definition = None
        if settings.has_space_function:
            definition = imports.resolve(settings.space, base, ("search", "space"))
        sampler = sampled(build_sampler(settings.sampler, base), definition)
        if function := imports.resolve(settings.proposer, base, ("search", "proposer")):
            proposer = proposers.from_user(function)
        elif definition or settings.sampler:
            proposer = sampler
        elif settings.strategy == "pbt":
            proposer = proposers.refill(settings.population, max(1, settings.replaced))
        else:
            proposer = proposers.grid if settings.candidates == "grid" else proposers.one_at_a_time
        selector = imports.resolve(settings.selector, base, ("search", "selector"))
        rungs = len(settings.rungs)
        pruner = build_pruner(settings.pruner, rungs, base) if rungs else None
        return cls(proposer, sampler, selector, pruner)
