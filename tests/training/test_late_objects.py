"""Objects that a callback creates in mid-run follow forks and resumes, or are refused."""

from types import SimpleNamespace

import pytest
import torch

import lrsearch
from tests import tiny
from tests.training.plain import task_of


class Count:
    def __init__(self):
        self.batches = 0


class Counting(lrsearch.Callback):
    """Counts from the third batch on, in a late object, and copies the count into the model."""

    def __init__(self, index, wrap, unwrap):
        self.index, self.wrap, self.unwrap, self.late = index, wrap, unwrap, None

    def on_batch_end(self, state):
        if state.step == 3:
            self.late = self.wrap(Count())
        if self.late is not None:
            self.unwrap(self.late).batches += 1
            state.model.seen[self.index] = self.unwrap(self.late).batches


HOLDERS = [
    (lambda count: count, lambda late: late),
    (lambda count: [count], lambda late: late[0]),
    (lambda count: {"own": [(count,)]}, lambda late: late["own"][0][0]),
    (lambda count: SimpleNamespace(own=count), lambda late: late.own),
]


def test_a_late_object_follows_forks_and_resumes():
    task = task_of(callbacks=[Counting(index, *pair) for index, pair in enumerate(HOLDERS)])
    task.model.register_buffer("seen", torch.zeros(len(HOLDERS)))
    tiny.greedy(task, epochs=2, output="run")
    seen = tiny.greedy(task, epochs=3, output="run").state_dict("latest")["seen"]
    assert seen.tolist() == [3 * 4 - 2] * len(HOLDERS)


def test_a_late_module_is_refused():
    class Averaging(lrsearch.Callback):
        average = None

        def on_epoch_end(self, state):
            self.average = self.average or torch.optim.swa_utils.AveragedModel(state.model)

    with pytest.raises(lrsearch.InputError, match=r"Averaging\.average was created in mid-run"):
        tiny.greedy(task_of(), epochs=2, callbacks=[Averaging()])
