"""A few long rounds, each as wide and as long as its share of the budget allows."""

import math

from lrsearch.controller.history import SearchHistory
from lrsearch.controller.planner import NARROWEST, Lineup, Propose, RoundPlanner
from lrsearch.controller.strategies.base import Strategy
from lrsearch.core.records import root_arguments

_ROUNDS = 4


class Lookahead(Strategy):
    def usual_length(self, planner: RoundPlanner) -> int:
        return math.ceil(planner.clock.total / _ROUNDS)

    def lineup(self, planner: RoundPlanner, history: SearchHistory, propose: Propose) -> Lineup:
        length, left = (
            planner.length(history, self.usual_length(planner)),
            planner.steps_left(history),
        )
        forks = math.ceil(left / length) if self.settings.horizon else _ROUNDS - history.forks
        if history.step or forks > 1:
            forks -= 1  # in the last round the rate has decayed too far for a choice to matter
        if self.settings.horizon:
            return planner.at_fixed_length(history, propose, length, forks)
        if warm_up := self._warm_up_steps(planner, history, propose):
            return Lineup((), min(warm_up, length))
        return planner.at_affordable_length(history, propose, length, forks)

    def _warm_up_steps(
        self, planner: RoundPlanner, history: SearchHistory, propose: Propose
    ) -> int:
        """The steps to take at the probes' rate before the first fork.

        During a warm-up the highest rate leads even if it will prove too high, so a fork there
        only misleads. Planned rates and variants of the task cannot wait, though.
        """
        if history.trained or not history.rounds or self.settings.planned_lrs:
            return 0
        if any(root_arguments(candidate.values) for candidate in propose(NARROWEST)):
            return 0
        return round(planner.clock.envelope.warmup * planner.clock.total)


STRATEGY = Lookahead
