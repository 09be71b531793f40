"""The model `tabular`: each column gets an embedding, and an ensemble of MLPs reads them all.

The embedding of numbers follows arXiv 2203.05556, and the ensemble TabM (arXiv 2410.24210).
"""

import itertools
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from lrsearch.config.model import Tabular

_HUGE = 1e9
"""Inputs are clipped here, so that their squares stay finite."""


class NumberEmbedding(nn.Module):
    """A learnt curve for each column: a line, plus a piecewise-linear function over quantile bins.

    The bins let the model follow thresholds and skewed columns, as trees do.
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
            self.register_buffer(name, torch.zeros(len(columns), 1, bins))
        self.register_buffer("gains", torch.ones(len(columns), 1, 1))
        self.line = nn.Parameter(0.3 * torch.randn(len(columns), 1, width))
        self.steps = nn.Parameter(torch.zeros(len(columns), bins, width))

    def fit(self, inputs: Tensor) -> None:
        for index, column in enumerate(self.columns.tolist()):
            values = inputs[:, column].clamp(-_HUGE, _HUGE)
            edges = _bin_edges(values, self.starts.shape[-1])
            used = len(edges) - 1
            self.starts[index, 0, :used] = edges[:-1]
            self.slopes[index, 0, :used] = 1 / edges.diff().clamp(min=1 / _HUGE)
            self.gains[index] = max(used, 1) ** -0.5  # so that the rate suits any number of bins
        self.means.copy_(self._ramps(self._values(inputs[:2048])).mean(1, keepdim=True))

    def _values(self, inputs: Tensor) -> Tensor:
        return inputs.T.index_select(0, self.columns).clamp(-_HUGE, _HUGE)[..., None]

    def _ramps(self, values: Tensor) -> Tensor:
        """(columns, rows, bins): 0 below a bin, 1 above it, and rising in between."""
        return (values - self.starts).mul_(self.slopes).clamp_(0, 1)

    def forward(self, inputs: Tensor) -> Tensor:
        values, steps = self._values(inputs), self.steps * self.gains
        curves = self._ramps(values) @ steps - self.means @ steps
        lines = values * (1 + values.square() / 9).rsqrt() * self.line  # levels off at 3
        return (curves + lines).transpose(0, 1)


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


class TabularNetwork(nn.Module):
    """Takes rows of scaled numbers and indices of categories. Call `fit` before training.

    The members of the ensemble share every layer, and differ in the factors by which they scale
    each layer's inputs. A training row goes through one member, drawn at random, so training costs
    what one MLP does and works with any loss. In eval mode the members' outputs are averaged.

    Args:
        levels: For each input column, the number of its categories, or 0 if it holds numbers.
        rows: The number of training rows. More of them bear more bins.
    """

    def __init__(self, levels: Sequence[int], rows: int, outputs: int, settings: Tabular) -> None:
        super().__init__()
        numbers = [column for column, count in enumerate(levels) if not count]
        categories = {column: count for column, count in enumerate(levels) if count}
        # A wide table gets narrower embeddings and fewer bins, which bounds the time of a step.
        width = int(np.clip(256 // len(levels), 2, 12))
        bins = max(4, min(int(rows**0.5 / 2), 96, 2048 // len(levels)))
        self.numbers = NumberEmbedding(numbers, bins, width) if numbers else None
        self.categories = (
            CategoryEmbedding([*categories], [*categories.values()], width) if categories else None
        )
        self.importances = nn.Parameter(torch.ones(len(levels), 1))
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
    def fit(self, inputs: Tensor) -> None:
        """Take the bins and the levels' counts from the training rows. They are kept as buffers."""
        for embedding in filter(None, (self.numbers, self.categories)):
            embedding.fit(inputs)

    def forward(self, inputs: Tensor) -> Tensor:
        parts = [embedding(inputs) for embedding in filter(None, (self.numbers, self.categories))]
        features = (torch.cat(parts, 1) * self.importances).flatten(1)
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
