"""The methods by name: lrsearch's calls, and their peers."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from benchmarks.quality import peers
from benchmarks.quality.outcomes import Outcome
from benchmarks.quality.simple import simple_search
from benchmarks.quality.tasks import Problem

STARTS = (0.01, 1.0, 20.0)
"""Starting rates, as multiples of a task's centre."""


@dataclass(frozen=True, kw_only=True)
class Method:
    """What is common to all methods.

    Args:
        starts: Empty for a method that is given a range of rates, or needs none.
        rival: The peer that it has to match.
        needs_space: Whether it runs only on the tasks that have a space of four dimensions.
    """

    starts: tuple[float, ...] = ()
    rival: str = "oracle"
    needs_space: bool = False


@dataclass(frozen=True)
class Peer(Method):
    """`run(runs)`, or `run(runs, start)` if it has starts."""

    run: Callable[..., Outcome]


@dataclass(frozen=True)
class Search(Method):
    """`settings(problem)` gives the keywords of `lrsearch.search`."""

    settings: Callable[[Problem], dict[str, Any]]


def _with_epochs(**settings: Any) -> Callable[[Problem], dict[str, Any]]:
    return lambda problem: {"epochs": problem.epochs, **settings}


def _four_dimensions(budget: int) -> Search:
    return Search(
        lambda problem: {"epochs": problem.epochs, "space": problem.space, "budget": budget},
        starts=(1.0,),
        rival="tpe",
        needs_space=True,
    )


METHODS: dict[str, Peer | Search] = {
    "oracle": Peer(peers.oracle),
    "oracle-2x": Peer(peers.longer_oracle),
    "tpe": Peer(peers.tpe, needs_space=True),
    "muon": Peer(peers.tuned_muon),
    "simple": Peer(simple_search, starts=STARTS),
    "default": Search(_with_epochs(), starts=STARTS),
    "probes": Search(_with_epochs(gammas=[1]), starts=STARTS),
    "per-epoch": Search(_with_epochs(horizon=1), starts=(1.0,)),
    "space-auto": Search(_with_epochs(space="auto"), starts=(1.0,)),
    "optimizer-auto": Search(
        lambda problem: {"optimizer": "auto", "budget": f"{2 * problem.epochs} epochs"},
    ),
    "space-4d": _four_dimensions(budget=4),
    "space-4d-8": _four_dimensions(budget=8),
    "prodigy": Peer(peers.prodigy),
    "range-test": Peer(peers.range_test),
    "schedule-free": Peer(peers.schedule_free, starts=STARTS),
    "greedy": Search(_with_epochs(strategy="greedy"), starts=STARTS),
    "pbt": Search(_with_epochs(strategy="pbt", score="mean", budget=2), starts=STARTS),
}

METHOD_GROUPS = {
    "all": list(METHODS),
    "peers": ["oracle", "oracle-2x", "tpe", "muon", "simple", "prodigy", "schedule-free"],
    "lrsearch": ["default", "per-epoch", "space-auto", "optimizer-auto", "space-4d", "space-4d-8"],
    "others": ["probes", "range-test", "greedy", "pbt"],
}
