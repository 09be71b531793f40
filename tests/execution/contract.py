"""What every executor owes. A clause takes `opened(task, **settings)`, which gives an executor.

They are plain functions so that they can also be run inside torchrun.
"""

import copy
import itertools
import traceback
from dataclasses import dataclass, replace
from typing import Any

import pytest
import torch

import lrsearch
from lrsearch.core.records import TrainRequest
from lrsearch.training.nested import is_plain, tensors_in
from tests.execution.stage import branches, finish, local
from tests.tiny import batches, make_task

EPOCH = 12
CLAUSES = {}


def clause(function):
    CLAUSES[function.__name__] = function
    return function


@dataclass(frozen=True)
class Subject:
    """`tolerance` is how far the executor may be from one process: 0 for bit for bit."""

    opened: Any
    tolerance: float = 0.0

    def assert_agrees(self, one, other):
        torch.testing.assert_close(one, other, rtol=self.tolerance, atol=self.tolerance)


def epoch(number, *ids, **options):
    return TrainRequest(ids, number * EPOCH, **{"kinds": ("raw",)} | options)


def numbers(results):
    return [(r.branch, r.step, r.train, r.valid, r.rates, r.batch_losses) for r in results]


def two_rounds(executor):
    """A rung, a pruning, a fork and a window: every kind of call, with all that it returned."""
    executor.place(branches(0.01, 0.03, 0.1), None)
    results = finish(executor, TrainRequest((0, 1, 2), 5, ("raw",), partial=True, closes=False))
    executor.drop([0])
    results += finish(executor, epoch(1, 1, 2))
    parent = executor.finalize(2)
    executor.drop([1, 2])
    executor.place(branches(0.05, 0.02, first=3, parent=2), parent)
    results += finish(executor, epoch(2, 4, 3, kinds=("raw", "mean", "ema"), window=(18, 24)))
    exports = [executor.export(3, kind) for kind in ("raw", "mean", "ema")]
    return numbers(results), [(e["model"], e["optimizer"]["state"]) for e in exports]


@clause
def it_agrees_with_one_process(subject):
    is_exact = not subject.tolerance
    task = make_task(dropout=0.2 * is_exact, norm=is_exact)
    settings = {"ema": 0.9, "accumulate": 5, "clip_norm": 1.0, "metrics": [largest_margin]}
    settings["train_metrics"] = []
    with local(task, **settings) as reference:
        expected = two_rounds(reference)
    with subject.opened(task, **settings) as executor:
        subject.assert_agrees(two_rounds(executor), expected)


def largest_margin(predictions, targets):
    """No mean over samples, so it is only right if batches are validated whole."""
    return predictions.max() - predictions.min()


@clause
def training_returns_within_its_limit(subject):
    with subject.opened() as executor:
        executor.place(branches(0.01, 0.1, 0.05), None)
        seen = [executor.train(epoch(1, 0, 2), 5) for _ in range(13)]
    assert [list(positions) for positions in seen] == [[0, 2]] * 13
    steps = [0, *(positions[2].step for positions in seen)]
    # It may return sooner, if steps are slow, but it always gets further.
    assert all(0 < b - a <= 5 or a == b == 12 for a, b in itertools.pairwise(steps))
    assert [positions[2].done for positions in seen] == [step == 12 for step in steps[1:]]


@clause
def a_snapshot_goes_on_from_the_middle_of_a_step(subject):
    with subject.opened(accumulate=2) as executor:
        executor.place(branches(0.1, 0.01), None)
        executor.train(epoch(1, 0, 1), 3)
        snapshot = executor.snapshot(0)
        expected = finish(executor, epoch(1, 0, 1))[:1]
        executor.place(branches(0.1), snapshot)
        assert snapshot["step"] == 3
        subject.assert_agrees(numbers(finish(executor, epoch(1, 0))), numbers(expected))


@clause
def children_leave_their_parent_as_it_was(subject):
    with subject.opened(make_task(optimizer="adamw", lr=0.01)) as executor:
        executor.place(branches(0.01), None)
        finish(executor, epoch(1, 0))
        before = copy.deepcopy(parent := executor.finalize(0))
        executor.place(branches(0.02, 0.02, 0.02, first=1, parent=0), parent)
        results = finish(executor, epoch(2, 1, 2, 3))
    assert all(map(torch.equal, tensors_in(parent), tensors_in(before)))
    assert is_plain(parent) and all(tensor.is_cpu for tensor in tensors_in(parent))
    assert results[0].valid == results[1].valid == results[2].valid


@clause
def waves_change_nothing(subject):
    results = []
    for max_live in (None, 1):
        with subject.opened(max_live=max_live) as executor:
            executor.place(branches(0.01, 0.03, 0.1), None)
            results.append(numbers(finish(executor, epoch(1, 0, 1, 2))))
    subject.assert_agrees(*results)


@clause
def divergence_is_a_result(subject):
    with subject.opened() as executor:
        executor.place(branches(1e30, 0.05, 1e25), None)
        results = finish(executor, epoch(1, 0, 1, 2))
    assert [result.fault for result in results] == ["diverged", None, "diverged"]
    assert results[1].step == EPOCH and results[1].valid["raw"]["loss"] < 1.1


@clause
def an_empty_fork_and_a_second_drop_are_harmless(subject):
    with subject.opened() as executor:
        executor.place([], None)
        executor.place(branches(0.05, 0.1), None)
        for ids in ([], [1], [1]):
            executor.drop(ids)
        assert [result.step for result in finish(executor, TrainRequest((0,), 0, ("raw",)))] == [0]


@clause
def any_weights_are_evaluated_and_no_live_branch_changes(subject):
    task = replace(make_task(norm=True), test_loader=batches(40, 16, 2))
    model = copy.deepcopy(task.model).eval()
    for parameter in model.parameters():
        parameter.detach().mul_(0.5)
    outcomes = []
    for splits in ([], ["test", "valid", "train"]):
        with subject.opened(task) as executor:
            executor.place(branches(0.01, 0.1), None)
            executor.train(epoch(1, 0, 1), 3)
            for split in splits:
                scores = executor.evaluate({"lr": 0.1}, {"model": model.state_dict()}, split)
                x, y = map(torch.cat, zip(*getattr(task, f"{split}_loader"), strict=True))
                assert scores["loss"] == pytest.approx(task.loss(model(x), y).item(), rel=1e-4)
            outcomes.append(numbers(finish(executor, epoch(1, 0, 1))))
    subject.assert_agrees(*outcomes)


class Faulty(lrsearch.Callback):
    def on_batch_end(self, state):
        if state.step == 3:
            raise KeyError("the user's own")


@clause
def an_exception_comes_with_its_traceback(subject):
    with subject.opened(callbacks=[Faulty()]) as executor:
        executor.place(branches(0.05, 0.1), None)
        with pytest.raises(KeyError, match="the user's own") as caught:
            finish(executor, epoch(1, 0, 1))
    assert "in on_batch_end" in "".join(traceback.format_exception(caught.value))


class EventLog(lrsearch.Callback):
    def __init__(self):
        self.events = []

    def state_dict(self):
        return {"events": self.events}

    def on_round_start(self, state):
        self.events.append(f"start {state.branch}")

    def on_epoch_end(self, state):
        state.stop()

    def on_round_end(self, state):
        self.events.append(f"end {state.branch}")


@clause
def callbacks_follow_their_lineage(subject):
    with subject.opened(callbacks=[EventLog()]) as executor:
        executor.place(branches(0.05, 0.1), None)
        assert [result.wants_stop for result in finish(executor, epoch(1, 0, 1))] == [True] * 2
        executor.place(branches(0.1, first=2, parent=1), executor.finalize(1))
        finish(executor, epoch(2, 2))
        assert executor.finalize(2)["callbacks"] == [
            {"events": ["start 1", "end 1", "start 2", "end 2"]}
        ]
