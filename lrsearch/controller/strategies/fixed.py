"""No search: one branch, with the task's own values or those of a given schedule."""

from lrsearch.controller.planner import ForkPoint, Lineup, RoundPlanner
from lrsearch.controller.strategies.base import Strategy


class Fixed(Strategy):
    forks = False

    def lineup(self, planner: RoundPlanner, at: ForkPoint) -> Lineup:
        return Lineup((), planner.length(self.usual_length(planner)))


STRATEGY = Fixed
