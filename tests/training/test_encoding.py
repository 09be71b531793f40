"""Whatever an object holds comes back from a snapshot, and from a backup."""

import copy
from collections import deque
from types import SimpleNamespace

import numpy as np
import torch
import torchmetrics
from hypothesis import given
from hypothesis import strategies as st

from lrsearch.task import BranchState, Callback
from lrsearch.training.nested import copied, is_plain
from lrsearch.training.state import ExtraState, LoopBackup

HOST = torch.device("cpu")
NUMBERS = st.lists(st.integers(0, 9), min_size=1, max_size=2)
VALUES = st.recursive(
    st.none() | st.integers(0, 9) | NUMBERS.map(torch.tensor) | NUMBERS.map(np.array),
    lambda inner: (
        st.builds(
            lambda kind, items: kind(items),
            st.sampled_from([list, tuple, deque]),
            st.lists(inner, max_size=2),
        )
        | st.dictionaries(st.sampled_from("ab"), inner)
        | inner.map(lambda value: SimpleNamespace(own=value))
    ),
    max_leaves=4,
)


@given(VALUES, VALUES)
def test_a_snapshot_replaces_any_value_with_any_other(saved, later):
    (callback := Callback()).value = saved
    wanted = repr(saved)
    extra = ExtraState(BranchState(torch.nn.Identity(), None, None, [callback]), HOST)
    snapshot = copied(extra.capture(whole=True))
    callback.value = later
    extra.restore_attributes(snapshot)
    assert repr(callback.value) == wanted and is_plain(snapshot)


def spoil(value):
    if isinstance(value, torch.Tensor | np.ndarray):
        value += 1
    elif isinstance(value, dict | SimpleNamespace):
        entries = getattr(value, "__dict__", value)
        spoil(list(entries.values()))
        entries["a"] = "new"
    elif isinstance(value, list | tuple | deque):
        for item in value:
            spoil(item)
        getattr(value, "clear", int)()


@given(VALUES)
def test_a_backup_undoes_any_change_in_place(value):
    holder = SimpleNamespace(own=copy.deepcopy(value))
    backup = LoopBackup([holder], [])
    spoil(holder)
    assert backup.changes()
    backup.restore()
    assert repr(holder) == repr(SimpleNamespace(own=value)) and not backup.changes()


def test_metrics_that_have_come_to_share_their_states_part_again():
    kinds = [torchmetrics.F1Score, torchmetrics.Precision, torchmetrics.AUROC, torchmetrics.ROC]
    used, fresh = (torchmetrics.MetricCollection([k("binary") for k in kinds]) for _ in range(2))
    first = torch.tensor([0.9, 0.8, 0.1]), torch.tensor([1, 0, 0])
    second = torch.tensor([0.2, 0.7]), torch.tensor([1, 1])
    extra = ExtraState(BranchState(used, None, None), HOST)
    saved = copied(extra.capture())
    used.update(*first)
    used.reset()
    extra.restore_attributes(saved)
    for metrics in (used, fresh):
        metrics.update(*first)
        metrics.update(*second)
    torch.testing.assert_close(used.compute(), fresh.compute())
