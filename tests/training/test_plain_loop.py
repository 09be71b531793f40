"""Any mix of model, optimizer, loss, batch and loader: one branch equals a plain loop."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.nn import functional
from torch.utils.data import DataLoader, TensorDataset

from tests import tiny
from tests.training import plain
from tests.training.test_loaders import Claims, Lengthless
from tests.training.test_state import Lookahead, Sharpness, Tempered


class Counting(nn.Module):
    count = 0

    def forward(self, x):
        self.count += self.training
        return x * (1 + 1 / (1 + self.count))


class Model(nn.Module):
    def __init__(self, layers):
        super().__init__()
        self.body = plain.network(*(LAYERS[name]() for name in layers))

    def forward(self, x, mask=None):
        return self.body(x if mask is None else x * mask)


LAYERS = {
    "batch norm": lambda: nn.BatchNorm1d(6),
    "frozen norm": lambda: nn.BatchNorm1d(6).eval().requires_grad_(False),
    "layer norm": lambda: nn.LayerNorm(6),
    "weight norm": lambda: nn.utils.parametrizations.weight_norm(nn.Linear(6, 6)),
    "spectral norm": lambda: nn.utils.parametrizations.spectral_norm(nn.Linear(6, 6)),
    "frozen": lambda: nn.Linear(6, 6).requires_grad_(False),
    "prelu": nn.PReLU,
    "counting": Counting,
}
OPTIMIZERS = {
    "sgd": lambda own: torch.optim.SGD(own, 0.05, momentum=0.9, nesterov=True, weight_decay=0.01),
    "adamw": lambda own: torch.optim.AdamW(own, 0.01, amsgrad=True),
    "groups": lambda own: torch.optim.Adam([{"params": own[:1], "lr": 0.02}, {"params": own[1:]}]),
    "rmsprop": lambda own: torch.optim.RMSprop(own, 0.01, centered=True),
    "lbfgs": lambda own: torch.optim.LBFGS(own, 0.05, max_iter=2),
    "lookahead": lambda own: Lookahead(torch.optim.Adam(own, 0.01)),
    "sharpness": lambda own: Sharpness(torch.optim.SGD(own, 0.05, momentum=0.5)),
}
LOSSES = {
    "cross entropy": nn.CrossEntropyLoss,
    "weighted": lambda: nn.CrossEntropyLoss(torch.tensor([1.0, 3, 0.5])),
    "ignoring": lambda: nn.CrossEntropyLoss(ignore_index=1),
    "squares": lambda: lambda p, t: (p - functional.one_hot(t, 3)).square().mean(),
    "learned": Tempered,
}
SHAPES = {
    "pair": lambda x, y: (x * (x > -1), y),
    "tuple of inputs": lambda x, y: ((x, x > -1), y),
    "dict": lambda x, y: {"input": x, "mask": x > -1, "labels": y},
    "dict of inputs": lambda x, y: ({"x": x, "mask": x > -1}, y),
}


def loader_of(kind, shape, count, size, seed):
    def collate(rows):
        return shape(*map(torch.stack, zip(*rows, strict=True)))

    loader = DataLoader(TensorDataset(*tiny.points(count, seed)), size, collate_fn=collate)
    return kind(loader)


@settings(max_examples=16)
@given(
    layers=st.lists(st.sampled_from(sorted(LAYERS)), max_size=3),
    optimizer=st.sampled_from(sorted(OPTIMIZERS)),
    loss=st.sampled_from(sorted(LOSSES)),
    shape=st.sampled_from(sorted(SHAPES)),
    loader=st.sampled_from([lambda x: x, list, Lengthless, lambda x: Claims(x, 1)]),
    size=st.sampled_from([9, 12, 40]),
    horizon=st.sampled_from([0.5, 1]),
)
def test_one_branch_equals_a_plain_loop(layers, optimizer, loss, shape, loader, size, horizon):
    torch.manual_seed(0)
    model, criterion = Model(layers), LOSSES[loss]()
    own = [*model.parameters(), *getattr(criterion, "parameters", list)()]
    chosen = OPTIMIZERS[optimizer]([parameter for parameter in own if parameter.requires_grad])
    train, valid = (loader_of(loader, SHAPES[shape], 32, size, seed) for seed in (0, 1))

    result = plain.unforked(
        plain.task_of(model, chosen, criterion, train, valid), epochs=2, horizon=horizon
    )

    pairs = loader_of(list, SHAPES["pair"], 32, size, 0)
    reference = plain.task_of(model, chosen, criterion, pairs)
    wanted = plain.train(reference, epochs=2, with_closure=optimizer in ("lbfgs", "sharpness"))
    assert tiny.same_weights(result.state_dict("latest"), wanted)
    x, y = SHAPES["pair"](*tiny.points(32, 1))
    assert plain.last(result) == pytest.approx(criterion(model.eval()(x), y).item(), rel=1e-5)
    best = result.loss(result.model(x), y).item()
    assert result.summary["best_value"] == pytest.approx(best, rel=1e-5)
