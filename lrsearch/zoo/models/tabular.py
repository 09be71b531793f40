"""The model `tabular`: each column gets an embedding, and an ensemble of MLPs reads them all.

The embedding of numbers follows arXiv 2203.05556, and the ensemble TabM (arXiv 2410.24210).
"""

import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from lrsearch.config.model import Tabular

_HUGE = 1e30
"""Inputs and slopes are clipped here, so that no infinity is ever multiplied by 0."""


class NumberEmbedding(nn.Module):
    """A learnt curve for each column, which is linear within each of its quantile bins.

    It starts as the value's rank, so that skewed columns and outliers do no harm, and each bin's
    own step lets it follow thresholds. Beyond the training rows' range it is flat, as trees are.
    """

    columns: Tensor
    starts: Tensor
    slopes: Tensor
    means: Tensor
    gains: Tensor

    def __init__(self, columns: Sequence[int], bins: int, width: int) -> None:
        super().__init__()
        self.register_buffer("columns", torch.tensor(columns))
        for name in ("starts", "slopes", "means"):
            self.register_buffer(name, torch.zeros(len(columns), bins, 1))
        self.register_buffer("gains", torch.ones(len(columns), 1, 1))
        self.line = nn.Parameter(0.3 * torch.randn(len(columns), 1, width))
        self.steps = nn.Parameter(torch.zeros(len(columns), bins, width))

    def fit(self, inputs: Tensor) -> None:
        for index, column in enumerate(self.columns.tolist()):
            values = inputs[:, column].clamp(-_HUGE, _HUGE)
            edges = _bin_edges(values, self.starts.shape[1])
            used = len(edges) - 1
            self.starts[index, :used, 0] = edges[:-1]
            self.slopes[index, :used, 0] = 1 / edges.diff().clamp(min=1 / _HUGE)
            self.gains[index] = max(used, 1) ** -0.5  # so that the rate suits any number of bins
        self.means.copy_(self._ramps(inputs[:2048]).mean(2, keepdim=True))

    def _ramps(self, inputs: Tensor) -> Tensor:
        """0 below a bin, 1 above it, and rising in between. Rows come last, which is faster."""
        values = inputs.T.index_select(0, self.columns).clamp(-_HUGE, _HUGE)[:, None]
        return (values - self.starts).mul_(self.slopes).clamp_(0, 1)

    def forward(self, inputs: Tensor) -> Tensor:
        steps = (self.gains * (self.steps + 3 * self.gains * self.line)).mT
        return (steps @ self._ramps(inputs) - steps @ self.means).permute(2, 0, 1)


def _bin_edges(values: Tensor, bins: int) -> Tensor:
    """Quantiles, except that a very common value, such as 0, does not use up several bins."""
    distinct, counts = np.unique(values.numpy(), return_counts=True)
    if len(distinct) > bins + 1:
        weights = counts.astype(float)
        for _ in range(5):
            weights = np.minimum(counts, weights.sum() / bins)
        ranks = weights.cumsum()
        places = np.searchsorted(ranks, np.linspace(ranks[0], ranks[-1], bins + 1))
        distinct = distinct[np.unique(places)]
    return torch.from_numpy(distinct)


class CategoryEmbedding(nn.Module):
    """A vector for each level of each column, and one for all other values.

    A rare level's vector is scaled down, or the model would learn its few rows by heart.
    """

    columns: Tensor
    offsets: Tensor
    gains: Tensor

    def __init__(self, columns: Sequence[int], levels: Sequence[int], width: int) -> None:
        super().__init__()
        *offsets, total = itertools.accumulate((count + 1 for count in levels), initial=0)
        self.register_buffer("columns", torch.tensor(columns))
        self.register_buffer("offsets", torch.tensor(offsets) + 1)  # other values have the index -1
        self.register_buffer("gains", torch.ones(total, 1))
        self.vectors = nn.Parameter(0.05 * torch.randn(total, width))

    def fit(self, inputs: Tensor) -> None:
        counts = self._indices(inputs).flatten().bincount(minlength=len(self.gains))
        self.gains[:, 0] = (10 * counts / len(inputs)).clamp(max=1).sqrt() * counts / (counts + 50)

    def _indices(self, inputs: Tensor) -> Tensor:
        return inputs.index_select(1, self.columns).long() + self.offsets

    def forward(self, inputs: Tensor) -> Tensor:
        return functional.embedding(self._indices(inputs), self.vectors * self.gains)


def _relevance(inputs: Tensor, targets: Tensor) -> Tensor:
    """A factor near 1 for each column, by its importance in a small random forest.

    Left to itself, a network is slow to ignore columns that hold nothing but noise.
    """
    from sklearn.ensemble import RandomForestRegressor

    if not targets.is_floating_point():
        targets = functional.one_hot(targets % 32)  # each further output would slow every split
    tried = int(np.clip(0.3 * inputs.shape[1], 1, 64))
    forest = RandomForestRegressor(
        40, max_features=tried, max_leaf_nodes=32, min_samples_leaf=5, random_state=0
    ).fit(inputs.numpy(), targets.squeeze(1).numpy())
    shares = torch.from_numpy(forest.feature_importances_) + 0.03 / inputs.shape[1]
    return (shares / shares.mean()).sqrt()


class TabularNetwork(nn.Module):
    """Takes rows of scaled numbers and indices of categories. Call `fit` before training.

    The members of the ensemble share every layer, and differ in the factors by which they scale
    each layer's inputs. A training row goes through one member, drawn at random, so training costs
    what one MLP does and works with any loss. In eval mode the members' outputs are averaged.

    Args:
        levels: For each input column, the number of its categories, or 0 if it holds numbers.
        rows: The number of training rows. More of them bear more bins.
    """

    relevance: Tensor
    embeddings: Any

    def __init__(self, levels: Sequence[int], rows: int, outputs: int, settings: Tabular) -> None:
        super().__init__()
        numbers = [column for column, count in enumerate(levels) if not count]
        categories = [column for column, count in enumerate(levels) if count]
        # A wide table gets narrower embeddings and fewer bins, which bounds the time of a step.
        width = int(np.clip(256 // len(levels), 2, 12))
        bins = max(4, min(int(rows**0.5 / 2), 96, 2048 // len(levels)))
        self.columns, self.embeddings = (numbers, categories), nn.ModuleList()
        if numbers:
            self.embeddings.append(NumberEmbedding(numbers, bins, width))
        if categories:
            self.embeddings.append(CategoryEmbedding(categories, [*filter(None, levels)], width))
        self.register_buffer("relevance", torch.ones(len(levels), 1))
        self.scales = nn.Parameter(torch.ones(len(levels), 1))
        widths = [len(levels) * width, *settings.hidden]
        # Random signs make the members differ from the start.
        signs = torch.randn(settings.members, widths[0]).sign()
        ones = (torch.ones(settings.members, size) for size in settings.hidden)
        self.factors = nn.ParameterList([signs, *ones])
        self.layers = nn.ModuleList(
            nn.Sequential(nn.Linear(inputs, size), nn.SiLU(), nn.Dropout(settings.dropout))
            for inputs, size in itertools.pairwise(widths)
        )
        self.head = nn.Linear(widths[-1], outputs)

    @torch.no_grad()
    def fit(self, inputs: Tensor, targets: Tensor) -> None:
        """Take what the model needs from its shuffled training rows, and keep it in buffers."""
        for embedding in self.embeddings:
            embedding.fit(inputs)
        relevance = _relevance(inputs[:5000], targets[:5000])
        numbers, categories = self.columns
        # A forest underrates categories, since it takes their indices for quantities.
        self.relevance[:, 0] = torch.cat([relevance[numbers], relevance[categories].clamp(min=1)])

    def forward(self, inputs: Tensor) -> Tensor:
        parts = [embedding(inputs) for embedding in self.embeddings]
        features = (torch.cat(parts, 1) * (self.scales * self.relevance)).flatten(1)
        factors = list(self.factors)
        if self.training:
            members = torch.eye(len(factors[0]), dtype=factors[0].dtype, device=inputs.device)
            drawn = members[torch.randint(len(members), (len(inputs),), device=inputs.device)]
            factors = [drawn @ each for each in factors]
        else:
            features = features[:, None]
        for layer, factor in zip(self.layers, factors, strict=False):
            features = layer(features * factor)
        features = features * factors[-1]
        return self.head(features if self.training else features.mean(1))
