"""The strategies, one file each. Their names and default settings are in `config/search.py`."""

import importlib

from lrsearch.config.search import STRATEGIES, SearchSettings
from lrsearch.controller.strategies.base import Strategy


def strategy_named(name: str) -> type[Strategy]:
    """The class that the file of that name calls `STRATEGY`."""
    if name not in STRATEGIES:  # a run folder may name any
        return Strategy
    return importlib.import_module(f"{__name__}.{name}").STRATEGY


def strategy_for(settings: SearchSettings) -> Strategy:
    return strategy_named(settings.strategy)(settings)
