"""What a strategy decides, and what it does unless it says otherwise."""

import math
from dataclasses import dataclass
from typing import ClassVar

from lrsearch.config.search import SearchSettings
from lrsearch.controller import proposers
from lrsearch.controller.planner import ForkPoint, Lineup, RoundPlanner
from lrsearch.controller.selection import Ranking, Selector
from lrsearch.core.records import Objective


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

    @property
    def start_competes(self) -> bool:
        """Whether the starting weights are validated, and kept if nothing beats them."""
        return self.forks

    @property
    def goes_back(self) -> bool:
        """Whether a round that undoes the lineage's progress is repeated at a lower rate."""
        return False

    @property
    def screens(self) -> bool:
        """Whether it compares branches on part of the validation data, if there is much."""
        return False

    @property
    def halves_variants(self) -> bool:
        """Whether variants are dropped by successive halving, rather than in the first round."""
        return False

    def ranking(self, objective: Objective, selector: Selector | None) -> Ranking:
        return Ranking(objective, self.settings.tie, selector)

    def proposer(self) -> proposers.Proposer:
        """Where candidates come from, unless the study names a proposer or a sampler."""
        return proposers.grid if self.settings.candidates == "grid" else proposers.one_at_a_time

    def usual_length(self, planner: RoundPlanner) -> int:
        """A round's length in steps, unless the study sets a `horizon`."""
        return planner.validate_every * planner.steps_per_epoch

    def lineup(self, planner: RoundPlanner, at: ForkPoint) -> Lineup:
        """The next round's candidates and length."""
        length = planner.length(self.usual_length(planner))
        rounds_left = math.ceil(planner.steps_left / length)
        return planner.at_fixed_length(at.propose, length, rounds_left)
