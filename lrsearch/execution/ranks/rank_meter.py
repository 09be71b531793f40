"""A meter to which each rank adds its own samples, and which reads as if it had seen them all."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch

from lrsearch.core.records import Scores
from lrsearch.execution.ranks.group import ProcessGroup
from lrsearch.training.job import Job
from lrsearch.training.metrics import Meter, Postprocess
from lrsearch.training.nested import to_host

State = dict[str, Any]


class RankMeter(Meter):
    """All ranks must call `read` and `state_dict` together.

    `own` is this rank's share of a training step. If set, the next `add` counts it instead.
    """

    def __init__(
        self,
        metrics: Mapping[str, Any],
        postprocess: Postprocess | None,
        job: Job,
        is_training: bool,
        group: ProcessGroup,
    ) -> None:
        super().__init__(metrics, postprocess, job, is_training)
        self._group = group
        self.own: Mapping[str, Any] | None = None

    def add(self, output: Mapping[str, Any], is_sum: bool = False, step: int = 0) -> None:
        own, self.own = self.own, None
        if own is None:
            super().add(output, is_sum, step)
        elif own:  # in fp16, the weight of a batch that was skipped is 0
            super().add({**own, "weight": own["weight"] * (output["weight"] > 0)}, is_sum, step)

    def read(self) -> Scores:
        own = to_host(super().state_dict())
        super().load_state_dict(self._merged(self._group.gather(own), is_final=True))
        try:
            return super().read()
        finally:
            super().load_state_dict(own)

    def state_dict(self) -> State:
        return self._merged(self._group.gather(to_host(super().state_dict())), is_final=False)

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        if self._group.leads:
            super().load_state_dict(state)
        else:
            self.reset()

    def _merged(self, states: Sequence[State], is_final: bool) -> State:
        merged: State = {"sums": {}, "weights": {}, "metrics": {}}
        merged["undefined"] = [name for state in states for name in state["undefined"]]
        kept = [state["batches"] for state in states]
        merged["batches"] = None if None in kept else [batch for own in kept for batch in own]
        for state in states:
            for part in ("sums", "weights"):
                for name, value in state[part].items():
                    merged[part][name] = merged[part].get(name, 0) + value
        for name, metric in self.metrics.items():
            entries = [state["metrics"][name] for state in states]
            used = [values for count, values in entries if count] or [entries[0][1]]
            values = {
                key: _reduced([each[key] for each in used], metric, key, is_final)
                for key in used[0]
            }
            merged["metrics"][name] = (sum(count for count, _ in entries), values)
        return merged


def _reduced(values: list[Any], metric: Any, key: str, is_final: bool) -> Any:
    """One state of a torchmetrics metric, combined in the way that the metric declares."""
    if len(values) == 1:
        return values[0]
    if isinstance(values[0], list):
        return [item for value in values for item in value]
    # No public way serves: torchmetrics' own `merge_state` refuses many metrics.
    reduction = metric._reductions[key]
    if reduction is None:  # `compute` combines the stack, but `update` could not go on from it
        return torch.stack(values) if is_final else values[0]
    return reduction(values if reduction.__name__ == "dim_zero_cat" else torch.stack(values))
