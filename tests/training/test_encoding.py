"""Attributes as plain data, and back."""

import torch
import torchmetrics

from lrsearch.task import BranchState
from lrsearch.training.nested import copied
from lrsearch.training.state.attributes import ExtraState


def test_metrics_that_have_come_to_share_their_states_part_again():
    kinds = [torchmetrics.F1Score, torchmetrics.Precision, torchmetrics.AUROC, torchmetrics.ROC]
    used, fresh = (torchmetrics.MetricCollection([k("binary") for k in kinds]) for _ in range(2))
    first = torch.tensor([0.9, 0.8, 0.1]), torch.tensor([1, 0, 0])
    second = torch.tensor([0.2, 0.7]), torch.tensor([1, 1])
    extra = ExtraState(BranchState(used, None, None), torch.device("cpu"))
    saved = copied(extra.capture())
    used.update(*first)
    used.reset()
    extra.restore_attributes(saved)
    for metrics in (used, fresh):
        metrics.update(*first)
        metrics.update(*second)
    torch.testing.assert_close(used.compute(), fresh.compute())
