"""Small tasks, short and long. Defaults are never chosen on those that are held out."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from benchmarks.quality import models, splits

SEEDS = (0, 1, 2)


@dataclass(frozen=True)
class Problem:
    """A model with its data and optimizer, as a user would bring them.

    Args:
        centre: A usual rate for such a task. The starts and the oracle's grid are multiples of it.
        step: `step(model, batch)`, which gives the loss in place of `loss(model(x), y)`.
        has_space: Whether it is also searched in four dimensions. Its model has dropout layers.
        by_accuracy: Whether every method picks by validation accuracy, in place of the loss.
    """

    model: Callable[[], nn.Module]
    splits: Callable[[], splits.Splits]
    optimizer: Callable[..., torch.optim.Optimizer]
    settings: dict[str, Any]
    centre: float
    epochs: int
    loss: nn.Module | None = field(default_factory=nn.CrossEntropyLoss)
    step: Callable[[Any, splits.Batch], Tensor] | None = None
    held_out: bool = False
    has_space: bool = False
    by_accuracy: bool = False
    pretrained: bool = False

    @property
    def steps(self) -> int:
        return self.epochs * len(self.splits().train)

    @property
    def uses_sgd(self) -> bool:
        return self.optimizer is torch.optim.SGD

    @property
    def space(self) -> dict[str, dict[str, Any]]:
        """The three dimensions that a user might search beside the rate, by lrsearch's names."""
        low, high = (1e-5, 1e-1) if self.uses_sgd else (1e-3, 10.0)
        return {
            "weight_decay": {"low": low, "high": high, "log": True},
            "momentum" if self.uses_sgd else "beta1": {"low": 0.5, "high": 0.98},
            "model.dropout": {"low": 0.0, "high": 0.5},
        }

    def new_model(self, seed: int) -> nn.Module:
        """All methods begin from the same weights for a seed."""
        torch.manual_seed(seed)
        return self.model()

    def new_optimizer(self, model: nn.Module, rate: float) -> torch.optim.Optimizer:
        trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
        return self.optimizer(trained, lr=rate, fused=True, **self.settings)

    def batch_loss(self, model: nn.Module, batch: splits.Batch) -> Tensor:
        return self.step(model, batch) if self.step else self.loss(model(batch[0]), batch[1])

    @torch.no_grad()
    def mean_loss(self, model: nn.Module, batches: list[splits.Batch]) -> float:
        """A loss that draws random numbers, as a VAE's does, draws the same ones each time."""
        model.eval()
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(0)
            return sum(self.batch_loss(model, batch).item() for batch in batches) / len(batches)

    @torch.no_grad()
    def badness(self, model: nn.Module) -> float:
        """What weights are picked by: the validation loss, or the error with the loss for ties."""
        valid = self.splits().valid
        if not self.by_accuracy:
            return self.mean_loss(model, valid)
        model.eval()
        scores, y = torch.cat([model(x) for x, _ in valid]), torch.cat([y for _, y in valid])
        error, loss = (scores.argmax(1) != y).double().mean().item(), self.loss(scores, y).item()
        return error + 1e-9 * loss if math.isfinite(loss) else math.inf

    def test_loss(self, model: nn.Module) -> float:
        return self.mean_loss(model, self.splits().test)


_sgd = partial(Problem, optimizer=torch.optim.SGD, settings={"momentum": 0.9, "weight_decay": 5e-4})
_adamw = partial(Problem, optimizer=torch.optim.AdamW, settings={"weight_decay": 0.01})
_fine_tune = partial(_adamw, epochs=3, pretrained=True)
_more_titles = partial(splits.titles, 288, 256)

_SHORT = {
    "transformer": _adamw(
        models.Transformer,
        splits.bible,
        settings={"betas": (0.9, 0.98), "weight_decay": 0.05},
        centre=1e-2,
        epochs=8,
        loss=models.NextCharacterLoss(),
        has_space=True,
    ),
    "resnet": _sgd(
        models.resnet, partial(splits.fashion, 1920, 800, 8000, 32), centre=0.05, epochs=4
    ),
    "mnist1d": _sgd(models.conv1d, splits.mnist1d, centre=0.1, epochs=8),
    "deep-mlp": _adamw(
        partial(models.mlp, 196, [48] * 8, 10),
        partial(splits.fashion, 6000, 2000, 16_000, 100),
        centre=3e-3,
        epochs=8,
    ),
    "regression": _adamw(
        partial(models.mlp, 10, [64, 64], 1),
        splits.friedman,
        centre=3e-3,
        epochs=12,
        loss=nn.MSELoss(),
    ),
    "factorisation": _adamw(
        models.Factorisation, splits.ratings, centre=3e-3, epochs=10, loss=nn.MSELoss()
    ),
    "noisy-labels": _adamw(
        partial(models.mlp, 196, [96, 96], 10, dropout=True),
        splits.mislabelled,
        centre=3e-3,
        epochs=10,
        has_space=True,
    ),
    "overfit": _sgd(
        partial(models.mlp, 196, [128, 128], 10, dropout=True),
        partial(splits.fashion, 1500, 1600, 16_000, 50),
        centre=0.05,
        epochs=24,
        has_space=True,
    ),
    "text-encoder": _fine_tune(models.TextEncoder, splits.titles, centre=1e-4),
    "image-encoder": _fine_tune(models.image_encoder, splits.few_pictures, centre=1e-3),
    "lora-stars": _fine_tune(
        partial(models.lora_encoder, _more_titles, 1, 5), _more_titles, centre=3e-3
    ),
    "vae": _adamw(
        models.VAE,
        splits.shades,
        centre=3e-3,
        epochs=8,
        loss=None,
        step=models.vae_step,
        held_out=True,
    ),
    "housing": _adamw(
        partial(models.mlp, 8, [64, 64, 64], 1, dropout=True),
        splits.housing,
        centre=3e-3,
        epochs=10,
        loss=nn.MSELoss(),
        held_out=True,
        has_space=True,
    ),
    "lstm": _adamw(
        models.Recurrent,
        splits.reviews,
        centre=1e-2,
        epochs=8,
        loss=models.NextCharacterLoss(),
        held_out=True,
    ),
    "denoiser": _adamw(
        models.UNet, splits.grainy, centre=1e-2, epochs=8, loss=nn.MSELoss(), held_out=True
    ),
    "lora-departments": _fine_tune(
        partial(models.lora_encoder, splits.departments, 2, 6),
        splits.departments,
        centre=3e-3,
        epochs=2,
        by_accuracy=True,
        held_out=True,
    ),
}

_LONG = {
    "long-augmented": _sgd(
        partial(models.mlp, 196, [64], 10),
        splits.augmented_fashion,
        centre=0.03,
        epochs=16,
        by_accuracy=True,
    ),
    "long-exact": _adamw(
        partial(models.mlp, 10, [32, 32], 1),
        partial(splits.friedman, 0.0, 20),
        centre=3e-3,
        epochs=24,
        loss=nn.MSELoss(),
    ),
    "long-one-pass": _adamw(
        models.Window,
        partial(splits.reviews, 400, 2),
        centre=1e-2,
        epochs=10,
        loss=models.NextCharacterLoss(),
    ),
    "long-deep": _adamw(
        partial(models.mlp, 196, [32] * 6, 10),
        partial(splits.fashion, 12_000, 2000, 16_000, 50),
        centre=3e-3,
        epochs=10,
    ),
    "long-mnist1d": _sgd(
        models.conv1d,
        partial(splits.mnist1d, 32),
        centre=0.1,
        epochs=16,
        by_accuracy=True,
        held_out=True,
    ),
    "long-housing": _adamw(
        partial(models.mlp, 8, [48, 48], 1),
        partial(splits.housing, 32),
        centre=3e-3,
        epochs=12,
        loss=nn.MSELoss(),
        held_out=True,
    ),
    "long-transformer": _adamw(
        models.Transformer,
        partial(splits.bible, 250, 2),
        settings={"betas": (0.9, 0.98), "weight_decay": 0.05},
        centre=1e-2,
        epochs=8,
        loss=models.NextCharacterLoss(),
        held_out=True,
    ),
    "long-autoencoder": _adamw(
        models.autoencoder,
        partial(splits.shades, 12),
        centre=3e-3,
        epochs=24,
        loss=nn.MSELoss(),
        held_out=True,
    ),
}

PROBLEMS = _SHORT | _LONG

TASK_GROUPS = {
    "all": list(PROBLEMS),
    "dev": [name for name, problem in PROBLEMS.items() if not problem.held_out],
    "held-out": [name for name, problem in PROBLEMS.items() if problem.held_out],
    "short": list(_SHORT),
    "long": list(_LONG),
}
