"""The loop of one run: plan a round, play it on the executor, commit it."""

from lrsearch.engine.loop.engine import Engine

__all__ = ["Engine"]
