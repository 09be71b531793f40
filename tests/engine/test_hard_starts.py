"""Real models on which a short look at the loss misleads."""

import pytest
import torch
from sklearn.datasets import load_digits
from torch import nn

import lrsearch

X, Y = (torch.tensor(part) for part in load_digits(return_X_y=True))
X = X.float() / 16


def network(activation=nn.ReLU, layers=1):
    torch.manual_seed(0)
    hidden = (part for _ in range(layers) for part in (nn.Linear(64, 64), activation()))
    return nn.Sequential(*hidden, nn.Linear(64, 10))


def search(model, optimizer, valid_size=64, loss=nn.functional.cross_entropy, **settings):
    train = list(zip(X[:1400].split(64), Y[:1400].split(64), strict=True))
    valid = list(zip(X[1400:].split(valid_size), Y[1400:].split(valid_size), strict=True))
    return lrsearch.search(model, optimizer, loss, train, valid, quiet=True, **settings)


def accuracy(result):
    return float((result.model(X[1400:]).argmax(1) == Y[1400:]).float().mean())


@pytest.mark.parametrize("valid_size", [pytest.param(64, marks=pytest.mark.slow), 500])
@pytest.mark.parametrize(("kind", "rate"), [(torch.optim.SGD, 1e-9), (torch.optim.Adam, 30)])
def test_it_learns_from_far_too_low_or_high_even_with_one_validation_batch(kind, rate, valid_size):
    model = network()
    result = search(model, kind(model.parameters(), rate), valid_size, epochs=8)
    assert accuracy(result) > 0.85
    assert result.summary["cost_runs"] <= 2


@pytest.mark.slow
def test_it_leaves_a_plateau_on_which_low_rates_lead():
    model = network(nn.Sigmoid, layers=3)
    result = search(model, torch.optim.SGD(model.parameters(), 0.01, momentum=0.9), epochs=30)
    assert accuracy(result) > 0.6


def test_a_run_that_stays_on_its_plateau_says_so():
    model = network(nn.Sigmoid, layers=8)
    result = search(model, torch.optim.SGD(model.parameters(), 0.01, momentum=0.9), epochs=6)
    assert accuracy(result) < 0.2
    assert result.summary["diagnoses"][0]["name"] in ("stalled", "never improved")
