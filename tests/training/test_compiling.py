from functools import partial

import pytest
import torch
from torch import nn

import lrsearch
from tests import tiny
from tests.training.plain import network, task_of


def test_a_searched_dropout_is_compiled_once_and_takes_effect(monkeypatch):
    graphs, shares = [], {}

    def backend(graph, _):
        graphs.append(graph)
        return graph.forward

    class Observe(lrsearch.Callback):
        def on_batch_end(self, state):
            dropped = (state.output["predictions"] == 0).float().mean().item()
            shares.setdefault(state.values["model.dropout"], []).append(dropped)

    torch.compiler.reset()
    monkeypatch.setattr(torch, "compile", partial(torch.compile, backend=backend))
    model, batches = nn.Sequential(network(outputs=200), nn.Dropout(0.1)), tiny.batches(32, 16, 0)
    space = {"model.dropout": {"choices": [0.1, 0.4, 0.7]}}
    task = task_of(model, train=batches, callbacks=[Observe()])
    tiny.greedy(task, epochs=2, gammas=[1], space=space, compile=True)
    assert len(graphs) == 1 and len(shares) > 1
    for rate, seen in shares.items():
        assert seen == pytest.approx([rate] * len(seen), abs=0.04)
