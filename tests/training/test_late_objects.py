"""Objects that a callback creates in mid-run follow forks and resumes, or are refused."""

from types import SimpleNamespace

import pytest
import torch

import lrsearch
from tests import tiny


class Count:
    def __init__(self):
        self.batches = 0


class Counting(lrsearch.Callback):
    """Counts from the third batch on, in a late object, and copies the count into the model."""

    def __init__(self, wrap, unwrap):
        self.wrap, self.unwrap, self.late = wrap, unwrap, None

    def on_batch_end(self, state):
        if state.step == 3:
            self.late = self.wrap(Count())
        if self.late is not None:
            self.unwrap(self.late).batches += 1
            state.model.seen.fill_(self.unwrap(self.late).batches)


HOLDERS = {
    "attribute": (lambda count: count, lambda late: late),
    "list": (lambda count: [count], lambda late: late[0]),
    "dict": (lambda count: {"own": count}, lambda late: late["own"]),
    "object": (lambda count: SimpleNamespace(own=count), lambda late: late.own),
}


@pytest.mark.parametrize("holder", HOLDERS)
def test_a_late_object_follows_forks_and_resumes(holder):
    task = tiny.make_task(callbacks=[Counting(*HOLDERS[holder])])
    task.model.register_buffer("seen", torch.zeros(()))
    tiny.greedy(task, epochs=2, output="run")
    assert tiny.greedy(task, epochs=3, output="run").state_dict("latest")["seen"] == 3 * 12 - 2


def test_a_late_module_is_refused():
    class Averaging(lrsearch.Callback):
        average = None

        def on_epoch_end(self, state):
            self.average = self.average or torch.optim.swa_utils.AveragedModel(state.model)

    with pytest.raises(lrsearch.InputError, match=r"Averaging\.average was created in mid-run"):
        tiny.greedy(epochs=2, callbacks=[Averaging()])
