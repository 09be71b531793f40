from functools import partial

import pytest
import torch
from torch import nn

import lrsearch
from tests import tiny
from tests.training.plain import network, task_of


@pytest.fixture
def graphs(monkeypatch):
    """The graphs that are traced. They run as they are, since generating code takes a minute."""
    traced = []

    def backend(graph, _):
        traced.append(graph)
        return graph.forward

    torch.compiler.reset()
    monkeypatch.setattr(torch, "compile", partial(torch.compile, backend=backend))
    return traced


@pytest.mark.slow
def test_compile_happens_once_for_all_branches_and_rates(graphs):
    task = task_of(train=tiny.batches(32, 16, 0))
    compiled = tiny.greedy(task, epochs=2, compile=True)
    assert len(graphs) == 1
    torch.testing.assert_close(compiled.state_dict(), tiny.greedy(task, epochs=2).state_dict())


@pytest.mark.slow
def test_a_searched_dropout_is_compiled_once_and_takes_effect(graphs):
    shares = {}

    class Observe(lrsearch.Callback):
        def on_batch_end(self, state):
            dropped = (state.output["predictions"] == 0).float().mean().item()
            shares.setdefault(state.values["model.dropout"], []).append(dropped)

    model, batches = nn.Sequential(network(outputs=200), nn.Dropout(0.1)), tiny.batches(32, 16, 0)
    space = {"model.dropout": {"choices": [0.1, 0.4, 0.7]}}
    task = task_of(model, train=batches, callbacks=[Observe()])
    tiny.greedy(task, epochs=2, gammas=[1], space=space, compile=True)
    assert len(graphs) == 1 and len(shares) > 1
    for rate, seen in shares.items():
        assert seen == pytest.approx([rate] * len(seen), abs=0.04)
