"""What a strategy decides, and what it does unless it says otherwise."""

import math
from dataclasses import dataclass
from typing import ClassVar

from lrsearch.config.search import SearchSettings
from lrsearch.controller import proposers
from lrsearch.controller.history import SearchHistory
from lrsearch.controller.planner import Lineup, Propose, RoundPlanner


@dataclass(frozen=True)
class Strategy:
    """Picks the parts of a search. It keeps no state, so a resumed run needs none restored."""

    settings: SearchSettings

    forks: ClassVar[bool] = True
    """Whether rounds have candidates to choose from."""
    compares_siblings: ClassVar[bool] = True
    """Whether a round's candidates surround their parent, so that one can win at an edge."""
    is_short_sighted: ClassVar[bool] = False
    """Whether it tends to lower the rate too early."""

    @property
    def beam(self) -> int:
        """How many branches of a round survive it."""
        return self.settings.beam

    @property
    def fewest_to_prune(self) -> int:
        """The pruner is asked in rounds of at least this many branches."""
        return 2

    def proposer(self) -> proposers.Proposer:
        """Where candidates come from, unless the study names a proposer or a sampler."""
        return proposers.grid if self.settings.candidates == "grid" else proposers.one_at_a_time

    def usual_length(self, planner: RoundPlanner) -> int:
        """A round's length in steps, unless the study sets a `horizon`."""
        return planner.validate_every * planner.clock.steps_per_epoch

    def lineup(self, planner: RoundPlanner, history: SearchHistory, propose: Propose) -> Lineup:
        """The next round's candidates and length."""
        length = planner.length(history, self.usual_length(planner))
        rounds_left = math.ceil(planner.steps_left(history) / length)
        return planner.at_fixed_length(history, propose, length, rounds_left)
