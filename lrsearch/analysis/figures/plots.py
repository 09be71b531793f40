"""A run's figures by name."""

from collections.abc import Iterable

from plotly.graph_objects import Figure

from lrsearch.analysis import winners
from lrsearch.analysis.figures import cost, curves, schedules, sensitivity, tree
from lrsearch.store.reader import StoredRun


class Plots:
    """Each method returns a new Plotly figure, to show, restyle or save."""

    def __init__(self, run: StoredRun) -> None:
        winners.require_a_round(run)
        self._run = run

    def tree(self) -> Figure:
        """Every branch from its parent: the searched rate against the epoch."""
        return tree.draw(self._run)

    def curves(self, metric: str | None = None) -> Figure:
        """A history column, by default the monitor, of the winning lineage and its siblings."""
        return curves.draw(self._run, metric)

    def schedule(self) -> Figure:
        """Each searched hyperparameter along the winning lineage."""
        return schedules.draw(self._run)

    def sensitivity(self, rounds: Iterable[int] | None = None) -> Figure:
        """Score against rate in these rounds; by default the probes and the forks."""
        return sensitivity.draw(self._run, rounds)

    def cost(self) -> Figure:
        """Where the compute went, and what pruning saved."""
        return cost.draw(self._run)
