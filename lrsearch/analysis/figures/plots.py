"""A run's figures by name."""

from collections.abc import Iterable

from plotly.graph_objects import Figure

from lrsearch.analysis import winners
from lrsearch.analysis.figures import cost, curves, effect_bars, sensitivity, tree, value_paths
from lrsearch.store.reader import StoredRun


class Plots:
    """Each method returns a new Plotly figure, to show, restyle or save.

    It raises `InputError` if the run has nothing to show in that figure.
    """

    def __init__(self, run: StoredRun) -> None:
        winners.require_a_round(run)
        self._run = run

    def tree(self, dimension: str = "lr") -> Figure:
        """Every branch from its parent: one searched dimension against the epoch."""
        return tree.draw(self._run, dimension)

    def curves(self, metric: str | None = None) -> Figure:
        """A history column, by default the monitor, of the winning path and the other branches."""
        return curves.draw(self._run, metric)

    def variants(self, metric: str | None = None) -> Figure:
        """The same for each variant of the task, such as each architecture or optimizer."""
        return curves.draw_variants(self._run, metric)

    def effects(self) -> Figure:
        """What each value did to the score, among comparable branches, with the noise."""
        return effect_bars.draw(self._run)

    def schedule(self) -> Figure:
        """Each searched value along the winning path, and up to the best weights."""
        return value_paths.draw(self._run)

    def sensitivity(self, rounds: Iterable[int] | None = None) -> Figure:
        """Score against rate in these rounds; by default, in those that compared rates."""
        return sensitivity.draw(self._run, rounds)

    def cost(self) -> Figure:
        """Where the training went, and what pruning saved."""
        return cost.draw(self._run)
