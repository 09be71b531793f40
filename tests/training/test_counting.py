import copy
from pathlib import Path

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torchmetrics.utilities import dim_zero_cat

from lrsearch.training.metrics.building import MetricInput, build_metrics
from lrsearch.training.metrics.feed import MetricFeed
from tests.devices.pretend import pretend_gpu

NAMES = ["accuracy", "f1", "precision", "recall", "iou", {"name": "recall", "average": "weighted"}]


def update(metric, scores, targets):
    feed = MetricFeed(metric)
    feed.add(scores, targets)
    feed.flush()


def built(name, *sample):
    [metric] = build_metrics([name], MetricInput(*sample), Path(), ("metrics",)).values()
    return metric


@given(
    name=st.sampled_from(NAMES),
    shape=st.sampled_from([(9,), (3, 4, 2)]),
    ignored=st.sampled_from([None, 0, 255, -100]),
    seed=st.integers(0, 999),
)
def test_classes_are_counted_as_torchmetrics_counts_them(name, shape, ignored, seed):
    torch.manual_seed(seed)
    scores, targets = torch.randn(shape[0], 4, *shape[1:]), torch.randint(4, shape)
    if ignored is not None:
        targets[torch.rand(shape) < 0.3] = ignored
    theirs = copy.deepcopy(ours := built(name, scores, targets, ignored))
    for _ in range(2):
        update(ours, scores, targets)
        theirs.update(scores, targets)
    torch.testing.assert_close(ours.metric_state, theirs.metric_state)


@pytest.mark.parametrize("draw", [torch.rand, torch.randn])
@pytest.mark.parametrize("shape", [(20,), (20, 3), (2, 1, 4, 4)])
def test_flags_are_counted_as_torchmetrics_counts_them(shape, draw):
    scores, targets = draw(shape), torch.randint(2, shape)
    sample = scores, targets, None, None, lambda: draw is torch.randn
    theirs = copy.deepcopy(ours := built("iou", *sample))
    update(ours, scores, targets)
    theirs.update(scores, targets)
    torch.testing.assert_close(ours.metric_state, theirs.metric_state)


@settings(max_examples=20)
@given(
    name=st.sampled_from([*NAMES, "top2_accuracy", "auroc", {"name": "auroc", "thresholds": 9}]),
    sizes=st.lists(st.sampled_from([1, 7, 3000]), min_size=1, max_size=4),
    repeats=st.sampled_from([1, 40]),
    ignored=st.sampled_from([None, 0]),
)
def test_batches_that_are_held_back_count_as_if_each_came_at_once(name, sizes, repeats, ignored):
    torch.manual_seed(0)
    sizes = [7, *sizes] + [7] * repeats * 2
    batches = [(torch.randn(size, 4), torch.randint(4, (size,))) for size in sizes]
    theirs = copy.deepcopy(ours := built(name, *batches[0], ignored))
    feed = MetricFeed(ours)
    for scores, targets in batches:
        theirs.update(scores.clone(), targets.clone())
        feed.add(scores, targets)
        scores.zero_()
    feed.flush()
    for key, wanted in theirs.metric_state.items():
        found = ours.metric_state[key]
        torch.testing.assert_close(*(dim_zero_cat(each) for each in (found, wanted)))


@pytest.mark.parametrize("name", ["iou", "f1"])
def test_no_table_of_pixels_by_classes_squared_is_built(name):
    scores, targets = torch.randn(1, 20, 32, 32), torch.randint(20, (1, 32, 32))
    metric = built(name, scores, targets, 255)
    with pretend_gpu(kind="mps", capacity=2 * scores.nbytes):
        update(metric.to("mps"), scores.to("mps"), targets.to("mps"))
        with pytest.raises(torch.OutOfMemoryError):
            metric.update(scores.to("mps"), targets.to("mps"))
