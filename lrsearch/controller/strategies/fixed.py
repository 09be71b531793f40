"""No search: one branch, with the task's own values or those of a given schedule."""

from lrsearch.controller.history import SearchHistory
from lrsearch.controller.planner import Lineup, Propose, RoundPlanner
from lrsearch.controller.strategies.base import Strategy


class Fixed(Strategy):
    forks = False

    def lineup(self, planner: RoundPlanner, history: SearchHistory, propose: Propose) -> Lineup:
        return Lineup((), planner.length(history, self.usual_length(planner)))


STRATEGY = Fixed
