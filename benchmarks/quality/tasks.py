"""Six small tasks. Defaults were chosen on the first four; the last two are held out."""

import copy
import functools
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.utils.data import DataLoader, TensorDataset

import lrsearch
from benchmarks import data

Loaders = tuple[Any, Any, Any]


@dataclass(frozen=True)
class Problem:
    """`centre` is a usual rate for such a task: the starts and the grid are multiples of it.

    A task whose results vary much from run to run gets `repeats` times the seeds.
    """

    model: Callable[[], nn.Module]
    loaders: Callable[[], Loaders]
    optimizer: type[torch.optim.Optimizer]
    settings: dict[str, Any]
    centre: float
    epochs: int = 16
    loss: nn.Module = field(default_factory=nn.CrossEntropyLoss)
    held_out: bool = False
    repeats: int = 1

    def task(self, seed: int, make_optimizer: Callable[[Any], Any]) -> lrsearch.Task:
        """The test data is left out: no method is ever given it."""
        train, valid, _ = self.loaders()
        torch.manual_seed(seed)
        model = self.model()
        return lrsearch.Task(model, make_optimizer(model.parameters()), self.loss, train, valid)

    def at_rate(self, seed: int, rate: float) -> lrsearch.Task:
        return self.task(seed, lambda p: self.optimizer(p, lr=rate, **self.settings))  # type: ignore[call-arg]

    @torch.no_grad()
    def test_loss(self, model: nn.Module) -> float:
        model, batches = model.cpu().eval(), list(self.loaders()[2])
        total = sum(self.loss(model(x), y).item() * len(y) for x, y in batches)
        return total / sum(len(y) for _, y in batches)


def _split(x: Tensor, y: Tensor, sizes: list[int], batch: int, others: int = 250) -> Loaders:
    used = sum(sizes)
    parts = zip(x[:used].split(sizes), y[:used].split(sizes), strict=True)
    train, valid, test = (TensorDataset(*part) for part in parts)
    return DataLoader(train, batch, shuffle=True), DataLoader(valid, others), DataLoader(test, 1000)


@functools.cache
def _mnist1d() -> Loaders:
    from mnist1d.data import get_dataset_args, make_dataset

    arguments = get_dataset_args()
    arguments.num_samples, arguments.train_split = 13_000, 1.0
    made = make_dataset(arguments)
    x, y = torch.tensor(made["x"], dtype=torch.float32), torch.tensor(made["y"])
    return _split(x.unsqueeze(1), y, [6000, 2000, 5000], 100)


def _conv1d() -> nn.Module:
    layers: list[nn.Module] = []
    for inputs, kernel in ((1, 5), (16, 3), (16, 3)):
        layers += [nn.Conv1d(inputs, 16, kernel, 2, kernel // 2), nn.BatchNorm1d(16), nn.ReLU()]
    return nn.Sequential(*layers, nn.Flatten(), nn.Linear(16 * 5, 10))


@functools.cache
def _fashion(sizes: tuple[int, int, int], batch: int) -> Loaders:
    images, labels = data.fashion_mnist()
    return _split(functional.avg_pool2d(images, 2).flatten(1), labels, list(sizes), batch, 500)


def _mlp(inputs: int, width: int, outputs: int) -> nn.Module:
    hidden = [nn.Linear(inputs, width), nn.ReLU(), nn.Linear(width, width), nn.ReLU()]
    return nn.Sequential(*hidden, nn.Linear(width, outputs))


class _Passages:
    """Random passages of a text, each with the characters that follow."""

    def __init__(self, text: Tensor, batches: int, size: int) -> None:
        self._text, self._batches, self._size = text, batches, size

    def __len__(self) -> int:
        return self._batches

    def __iter__(self) -> Iterator[tuple[Tensor, Tensor]]:
        for _ in range(self._batches):
            starts = torch.randint(len(self._text) - 33, (self._size, 1))
            passages = self._text[starts + torch.arange(33)]
            yield passages[:, :-1], passages[:, 1:]


@functools.cache
def _bible() -> Loaders:
    text = data.bible()
    pages = text[: len(text) // 2048 * 2048].view(-1, 2048)
    pages = pages[torch.randperm(len(pages), generator=torch.Generator().manual_seed(0))]
    valid, test, train = pages[:100].flatten(), pages[100:300].flatten(), pages[300:].flatten()
    torch.manual_seed(0)
    return _Passages(train, 80, 12), list(_Passages(valid, 8, 48)), list(_Passages(test, 16, 256))


class _Transformer(nn.Module):
    def __init__(self, width: int = 48) -> None:
        super().__init__()
        symbols = int(data.bible().max()) + 1
        self.symbols, self.places = nn.Embedding(symbols, width), nn.Embedding(32, width)
        self.attend = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 3 * width))
        self.merge = nn.Linear(width, width)
        self.think = nn.Sequential(
            nn.LayerNorm(width), nn.Linear(width, 4 * width), nn.ReLU(), nn.Linear(4 * width, width)
        )
        self.head = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, symbols))

    def forward(self, text: Tensor) -> Tensor:
        x = self.symbols(text) + self.places.weight
        query, key, value = self.attend(x).unflatten(-1, (3, 4, -1)).permute(2, 0, 3, 1, 4)
        mixed = functional.scaled_dot_product_attention(query, key, value, is_causal=True)
        x = x + self.merge(mixed.transpose(1, 2).flatten(2))
        return self.head(x + self.think(x))


class _NextCharacter(nn.Module):
    def forward(self, scores: Tensor, following: Tensor) -> Tensor:
        return functional.cross_entropy(scores.flatten(0, 1), following.flatten())


@functools.cache
def _friedman() -> Loaders:
    from sklearn.datasets import make_friedman1

    x, y = (torch.tensor(a).float() for a in make_friedman1(16_000, noise=0.5, random_state=0))
    x, y = (x - x.mean(0)) / x.std(0), (y - y.mean()) / y.std()
    return _split(x, y.unsqueeze(1), [6000, 2000, 8000], 100)


@functools.cache
def _few_pictures() -> Loaders:
    images, labels = data.fashion_mnist()
    return _split(images[:3000].expand(-1, 3, -1, -1), labels, [320, 160, 1000], 16, 40)


@functools.cache
def _pretrained() -> Any:
    """ResNet-18 without its last stage, which at 28 pixels would see a single one."""
    import timm

    model = timm.create_model("resnet18.a1_in1k", pretrained=True)
    model.layer4 = nn.Identity()
    return model.to(memory_format=torch.channels_last)  # type: ignore[call-overload]


def _resnet() -> nn.Module:
    head = nn.Linear(256, 10)
    model = copy.deepcopy(_pretrained())
    model.fc = head
    return model


_SGD, _ADAMW = torch.optim.SGD, torch.optim.AdamW
_MOMENTUM = {"momentum": 0.9, "weight_decay": 5e-4}

PROBLEMS = {
    "mnist1d": Problem(_conv1d, _mnist1d, _SGD, _MOMENTUM, 0.1, repeats=4),
    "fashion": Problem(
        lambda: _mlp(196, 64, 10),
        lambda: _fashion((40_000, 5000, 15_000), 256),
        _ADAMW,
        {"weight_decay": 0.1},
        3e-3,
    ),
    "bible": Problem(
        _Transformer,
        _bible,
        _ADAMW,
        {"betas": (0.9, 0.98), "weight_decay": 0.05},
        1e-2,
        loss=_NextCharacter(),
    ),
    "overfit": Problem(
        lambda: _mlp(196, 128, 10),
        lambda: _fashion((1500, 2000, 15_000), 50),
        _SGD,
        _MOMENTUM,
        0.05,
        epochs=32,
    ),
    "regression": Problem(
        lambda: _mlp(10, 64, 1),
        _friedman,
        _ADAMW,
        {"weight_decay": 0.01},
        3e-3,
        loss=nn.MSELoss(),
        held_out=True,
    ),
    "fine-tune": Problem(
        _resnet, _few_pictures, _ADAMW, {"weight_decay": 0.01}, 1e-3, epochs=3, held_out=True
    ),
}
