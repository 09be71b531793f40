"""Fork after every validation, and go on from whichever branch is best right then."""

from lrsearch.config.base import Spec
from lrsearch.controller.strategies.base import Strategy


class Greedy(Strategy):
    is_short_sighted = True

    @property
    def fewest_to_prune(self) -> int:
        """Pruning among a few branches saves little, so it waits to be asked for."""
        pruner = self.settings.pruner
        is_asked_for = self.settings.budget or not (
            isinstance(pruner, Spec) and pruner.name == "auto"
        )
        return 2 if is_asked_for else 5


STRATEGY = Greedy
