"""Where validation is dear, branches are compared on a fixed part of the data.

All branches see the same batches, so their differences are far less noisy than their scores. Only
the leader at an epoch's end is validated on all the data, and only such a score can be the best.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from lrsearch.config.study import Study
from lrsearch.core.records import EvalResult, Objective, TrainRequest

_FEWEST_BATCHES = 24
"""A part has at least eight batches, so with fewer than these it saves little."""


def is_worth_screening(study: Study, steps_per_epoch: int, valid_batches: int) -> bool:
    """Whether validation is dear, and the study keeps nothing that needs every branch's scores."""
    training = steps_per_epoch * study.validate_every
    is_dear = valid_batches >= _FEWEST_BATCHES and valid_batches > training / 2
    keeps_more = study.keep_epochs or study.keep_best_of or study.average_best
    return is_dear and study.search.rung_data < 1 and not keeps_more


@dataclass
class Screen:
    """Picks, in one round, the weights that are validated in full."""

    objective: Objective
    _lowest: dict[int, tuple[float, float]] = field(default_factory=dict)

    def closing_requests(
        self, request: TrainRequest, screened: Sequence[EvalResult]
    ) -> list[TrainRequest]:
        """The leader's better weights are validated, unless an earlier group's were better still.

        The other branches only close their row of the history.
        """
        entries = [
            ((self.objective.badness(value), scores.get("loss", 0.0)), result.branch, kind)
            for result in screened
            for kind, scores in result.valid.items()
            if (value := self.objective.value(result, kind)) is not None
        ]
        requests, others = [], [result.branch for result in screened]
        if entries:
            rank, leader, kind = min(entries, key=lambda entry: entry[0])
            if request.until not in self._lowest or rank < self._lowest[request.until]:
                self._lowest[request.until] = rank
                requests.append(replace(request, branches=(leader,), kinds=(kind,)))
                others.remove(leader)
        if others:
            requests.append(replace(request, branches=tuple(others), kinds=()))
        return requests
