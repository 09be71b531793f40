"""Fork after every validation, and go on from whichever branch is best right then."""

from dataclasses import replace

from lrsearch.controller.planner import Planner
from lrsearch.controller.stage import Stage
from lrsearch.controller.strategies.base import Strategy


class Greedy(Strategy):
    is_short_sighted = True

    def next_stage(self, planner: Planner) -> Stage:
        """Pruning among fewer than five branches saves little, so it waits to be asked for."""
        stage, settings = super().next_stage(planner), self.settings
        is_asked_for = settings.budget or settings.names_a_pruner
        return stage if is_asked_for or len(stage.candidates) >= 5 else replace(stage, rungs=())


STRATEGY = Greedy
