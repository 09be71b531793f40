"""Each task's training, validation and test batches.

They are cut straight from tensors: at these sizes, a DataLoader would take longer than the model.
"""

import functools
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import pandas as pd
import torch
from torch import Tensor
from torch.nn import functional

from benchmarks import data

Batch = tuple[Tensor, Tensor]

ENCODER = "sentence-transformers/all-MiniLM-L6-v2"
CONTEXT = 32
_PARTS = 8
"""Validation and test data come in this many batches of one size."""


class Shuffled:
    """Full batches, in a new order for each pass, drawn from torch's global generator."""

    def __init__(self, x: Tensor, y: Tensor, size: int) -> None:
        self._x, self._y, self._size = x, y, size

    def __len__(self) -> int:
        return len(self._y) // self._size

    def __iter__(self) -> Iterator[Batch]:
        order = torch.randperm(len(self._y))[: len(self) * self._size]
        for rows in order.split(self._size):
            yield self._x.index_select(0, rows), self._y.index_select(0, rows)


class Augmented(Shuffled):
    """Pictures of which half are mirrored, in batches that are shifted by up to a pixel."""

    def __iter__(self) -> Iterator[Batch]:
        shifts = torch.randint(-1, 2, (len(self), 2)).tolist()
        for shift, (x, y) in zip(shifts, super().__iter__(), strict=True):
            x[::2] = x[::2].flip(-1)
            yield x.roll(shift, (2, 3)), y


class Passages:
    """Random passages of a text, each with the characters that follow."""

    def __init__(self, text: Tensor, batches: int, size: int) -> None:
        self._text, self._batches, self._size = text, batches, size

    def __len__(self) -> int:
        return self._batches

    def __iter__(self) -> Iterator[Batch]:
        for starts in torch.randint(len(self._text) - CONTEXT, (self._batches, self._size, 1)):
            passages = self._text[starts + torch.arange(CONTEXT + 1)]
            yield passages[:, :-1], passages[:, 1:]


class Splits(NamedTuple):
    train: Shuffled | Passages
    valid: list[Batch]
    test: list[Batch]


def _generator() -> torch.Generator:
    return torch.Generator().manual_seed(0)


def _in_parts(x: Tensor, y: Tensor) -> list[Batch]:
    assert len(y) % _PARTS == 0, "a mean of batches' means needs batches of one size"
    return list(zip(x.chunk(_PARTS), y.chunk(_PARTS), strict=True))


def _split(
    x: Tensor, y: Tensor, sizes: list[int], batch: int, loader: type[Shuffled] = Shuffled
) -> Splits:
    used = sum(sizes)
    train, valid, test = zip(x[:used].split(sizes), y[:used].split(sizes), strict=True)
    return Splits(loader(*train, batch), _in_parts(*valid), _in_parts(*test))


def _split_text(text: Tensor, batches: int, size: int) -> Splits:
    """By pages, so that no training passage overlaps one that is held back."""
    pages = text[: len(text) // 2048 * 2048].view(-1, 2048)
    pages = pages[torch.randperm(len(pages), generator=_generator())]

    def held_back(own: Tensor, count: int) -> list[Batch]:
        passages = own.flatten().unfold(0, CONTEXT + 1, own.numel() // (count + 1))[:count]
        return _in_parts(passages[:, :-1].contiguous(), passages[:, 1:].contiguous())

    train = Passages(pages[300:].flatten(), batches, size)
    return Splits(train, held_back(pages[:100], 128), held_back(pages[100:300], 1024))


@functools.cache
def bible(batches: int = 40, size: int = 8) -> Splits:
    return _split_text(data.bible(), batches, size)


@functools.cache
def review_characters() -> Tensor:
    text = "\n".join(data.table("reviews")["Review Text"].dropna()[:8000])
    return data.character_numbers(text.lower().encode("ascii", "ignore"))


@functools.cache
def reviews(batches: int = 40, size: int = 8) -> Splits:
    return _split_text(review_characters(), batches, size)


def _word_pieces(texts: pd.Series, count: int) -> Tensor:
    from transformers import AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(ENCODER)
    pieces = tokenizer(list(texts), padding="max_length", truncation=True, max_length=count)
    return torch.tensor(pieces["input_ids"])


@functools.cache
def titles(train: int = 192, valid: int = 128) -> Splits:
    """The first word pieces of a review's title, and its stars."""
    rows = data.table("reviews").dropna(subset="Title")[: train + valid + 800]
    stars = torch.tensor(rows.Rating.to_numpy() - 1)
    return _split(_word_pieces(rows.Title, 8), stars, [train, valid, 800], 12)


@functools.cache
def departments() -> Splits:
    """The first word pieces of a review, and the department of its garment."""
    rows = data.table("reviews").dropna(subset=["Review Text", "Department Name"])[-1360:]
    department = torch.tensor(pd.factorize(rows["Department Name"], sort=True)[0])
    return _split(_word_pieces(rows["Review Text"], 12), department, [400, 160, 800], 8)


@functools.cache
def _small_fashion() -> Batch:
    images, labels = data.fashion_mnist()
    return functional.avg_pool2d(images, 2), labels


@functools.cache
def fashion(train: int, valid: int, test: int, batch: int) -> Splits:
    return _split(*_small_fashion(), [train, valid, test], batch)


@functools.cache
def augmented_fashion() -> Splits:
    return _split(*_small_fashion(), [8000, 2000, 16_000], 32, Augmented)


@functools.cache
def mislabelled() -> Splits:
    """Four in ten training labels are drawn at random. Validation and test labels are true."""
    images, labels = _small_fashion()
    count, generator = 6000, _generator()
    redrawn = torch.rand(count, generator=generator) < 0.4
    noisy = torch.randint(10, (count,), generator=generator).where(redrawn, labels[:count])
    return _split(images, torch.cat([noisy, labels[count:]]), [count, 2000, 16_000], 100)


@functools.cache
def shades(batch: int = 100) -> Splits:
    """Pixels between 0 and 1, which are their own targets."""
    images = _small_fashion()[0][:20_000].flatten(1)
    pixels = (images - images.min()) / (images.max() - images.min())
    return _split(pixels, pixels, [6000, 1000, 8000], batch)


@functools.cache
def grainy() -> Splits:
    """Pictures with Gaussian noise, and the clean ones."""
    clean = _small_fashion()[0][:4000]
    noisy = clean + 0.7 * torch.randn(clean.shape, generator=_generator())
    return _split(noisy, clean, [480, 128, 2000], 12)


@functools.cache
def few_pictures() -> Splits:
    images, labels = data.fashion_mnist()
    return _split(images[:2000].expand(-1, 3, -1, -1), labels[:2000], [320, 160, 1200], 16)


@functools.cache
def mnist1d(batch: int = 100) -> Splits:
    x, y = map(torch.from_numpy, data.mnist1d(13_000))
    return _split(x.unsqueeze(1), y, [4000, 1000, 8000], batch)


def _standardised(values: np.ndarray | pd.DataFrame, train: int) -> Tensor:
    columns = torch.tensor(np.asarray(values), dtype=torch.float32).reshape(len(values), -1)
    return ((columns - columns[:train].mean(0)) / columns[:train].std(0)).contiguous()


@functools.cache
def friedman(noise: float = 0.5, batch: int = 100) -> Splits:
    from sklearn.datasets import make_friedman1

    x, y = make_friedman1(24_000, noise=noise, random_state=0)
    return _split(_standardised(x, 6000), _standardised(y, 6000), [6000, 2000, 16_000], batch)


@functools.cache
def housing(batch: int = 200) -> Splits:
    """The target is in units of $100,000, so the loss is the square of the usual RMSE."""
    rows, sizes = data.table("housing"), [13_200, 3304, 4136]
    price = torch.tensor(rows.pop("MedHouseVal").to_numpy(), dtype=torch.float32).unsqueeze(1)
    skewed = ["MedInc", "AveRooms", "AveBedrms", "Population", "AveOccup"]
    rows[skewed] = np.log(rows[skewed])
    return _split(_standardised(rows, sizes[0]), price - price[: sizes[0]].mean(), sizes, batch)


@functools.cache
def ratings() -> Splits:
    """Pairs of a user and a film, and the stars less their mean."""
    rows, sizes = data.table("ratings"), [72_000, 8000, 20_000]
    pairs = torch.tensor(rows[["user_id", "movie_id"]].to_numpy() - 1).contiguous()
    stars = torch.tensor(rows.rating.to_numpy(), dtype=torch.float32)
    return _split(pairs, stars - stars[: sizes[0]].mean(), sizes, 1000)
