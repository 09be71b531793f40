"""Plans each round from the records of the rounds before it."""

from collections.abc import Sequence

from lrsearch.config.dimensions import check_width
from lrsearch.controller.planning import next_stage
from lrsearch.controller.round_state import RoundState
from lrsearch.controller.space import Candidate
from lrsearch.controller.state import SearchState
from lrsearch.controller.trials import next_trials


class Controller(SearchState):
    """Decides what is trained next. Add each round that was played to its `history`."""

    def next_round(self) -> RoundState | None:
        """The next round, ready to be played, or None when the search is over."""
        stage = next_trials(self) if self.trials_only else next_stage(self)
        return RoundState(stage) if stage else None

    def preview(self) -> Sequence[Candidate]:
        """The first root's candidates, so that what they set can be checked before training."""
        if self.recipe:
            return [Candidate(None, segment.values) for segment in self.recipe.segments]
        first = self.proposed([Candidate(None, self.roots[0])])
        check_width(len(first) * max(len(self.roots), self.settings.beam), ("search",))
        return first
