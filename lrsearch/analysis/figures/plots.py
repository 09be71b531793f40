"""A run's figures by name."""

from collections.abc import Iterable

from plotly.graph_objects import Figure

from lrsearch.analysis import winners
from lrsearch.analysis.effects import measure_effects
from lrsearch.analysis.figures import cost, curves, effects, schedules, sensitivity, tree, variants
from lrsearch.store.reader import StoredRun


class Plots:
    """Each method returns a new Plotly figure, to show, restyle or save."""

    def __init__(self, run: StoredRun) -> None:
        winners.require_a_round(run)
        self._run = run

    def tree(self, dimension: str = "lr") -> Figure:
        """Every branch from its parent: one searched dimension against the epoch."""
        return tree.draw(self._run, dimension)

    def curves(self, metric: str | None = None) -> Figure:
        """A history column, by default the monitor, of the winning lineage and its siblings."""
        return curves.draw(self._run, metric)

    def variants(self, metric: str | None = None) -> Figure:
        """The same for each variant of the task, such as each architecture or optimizer."""
        return variants.draw(self._run, metric)

    def effects(self) -> Figure:
        """What each dimension's moves did to the score, between siblings, with the noise."""
        return effects.draw(self._run, measure_effects(self._run))

    def schedule(self) -> Figure:
        """Each searched hyperparameter along the winning lineage, and up to the best weights."""
        return schedules.draw(self._run)

    def sensitivity(self, rounds: Iterable[int] | None = None) -> Figure:
        """Score against rate in these rounds; by default the probes and the forks."""
        return sensitivity.draw(self._run, rounds)

    def cost(self) -> Figure:
        """Where the compute went, and what pruning saved."""
        return cost.draw(self._run)
