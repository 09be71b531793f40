"""What a strategy decides, and what it does unless it says otherwise."""

import math
from dataclasses import dataclass
from typing import ClassVar

from lrsearch.config.search import SearchSettings
from lrsearch.controller import proposers
from lrsearch.controller.planner import Planner
from lrsearch.controller.stage import Stage


@dataclass(frozen=True)
class Strategy:
    """Lays out the stages of a search. It keeps no state, so a resumed run needs none restored."""

    settings: SearchSettings

    forks: ClassVar[bool] = True
    """Whether it searches at all. If so, the starting weights compete too."""
    compares_siblings: ClassVar[bool] = True
    """Whether a round's candidates surround their parent, so that one can win at an edge."""
    is_short_sighted: ClassVar[bool] = False
    """Whether it tends to lower the rate too early."""
    looks_ahead: ClassVar[bool] = False
    """Whether its rounds are few and long, so that it screens them and repeats a setback."""

    @property
    def beam(self) -> int:
        """How many branches of a round survive it."""
        return self.settings.beam

    def proposer(self) -> proposers.Proposer:
        """Where candidates come from, unless the study names a proposer or a sampler."""
        return proposers.grid if self.settings.candidates == "grid" else proposers.one_at_a_time

    def usual_length(self, planner: Planner) -> int:
        """A round's length in steps, unless the study sets a `horizon`."""
        return planner.study.validate_every * planner.clock.steps_per_epoch

    def next_stage(self, planner: Planner) -> Stage:
        """A fork in every round, as far as the budget allows."""
        length = planner.length(self.usual_length(planner))
        if not self.forks:
            return planner.alone(length)
        return planner.fork(length, math.ceil(planner.steps_left / length))
