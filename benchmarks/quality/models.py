"""The tasks' models. Each is small enough to train in about a second on one core."""

import copy
import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from benchmarks import data
from benchmarks.quality import splits


def mlp(inputs: int, widths: list[int], outputs: int, dropout: bool = False) -> nn.Module:
    """Dropout layers begin at 0. They are there for the methods that search them."""
    layers: list[nn.Module] = [nn.Flatten()]
    for before, width in zip([inputs, *widths], widths, strict=False):
        layers += [nn.Linear(before, width), nn.ReLU(), *([nn.Dropout(0.0)] if dropout else [])]
    return nn.Sequential(*layers, nn.Linear(widths[-1], outputs))


def conv1d() -> nn.Module:
    layers: list[nn.Module] = []
    for inputs, kernel in ((1, 5), (16, 3), (16, 3)):
        layers += [nn.Conv1d(inputs, 16, kernel, 2, kernel // 2), nn.BatchNorm1d(16), nn.ReLU()]
    return nn.Sequential(*layers, nn.Flatten(), nn.Linear(16 * 5, 10))


def _normed_conv(inputs: int, outputs: int, stride: int = 1) -> nn.Module:
    conv = nn.Conv2d(inputs, outputs, 3, stride, 1, bias=False)
    return nn.Sequential(conv, nn.BatchNorm2d(outputs))


class _Residual(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.body = nn.Sequential(_normed_conv(width, width), nn.ReLU(), _normed_conv(width, width))

    def forward(self, x: Tensor) -> Tensor:
        return (x + self.body(x)).relu()


def resnet() -> nn.Module:
    stem = [_normed_conv(1, 8, 2), nn.ReLU(), _normed_conv(8, 16, 2), nn.ReLU()]
    model = nn.Sequential(*stem, _Residual(16), _Residual(16), nn.Flatten(), nn.Linear(256, 10))
    return model.to(memory_format=torch.channels_last)


class UNet(nn.Module):
    """One level down and up again, with a skip connection."""

    def __init__(self, width: int = 8) -> None:
        super().__init__()
        self.stem = nn.Sequential(nn.Conv2d(1, width, 3, padding=1), nn.SiLU())
        self.coarse = nn.Sequential(
            nn.Conv2d(width, 2 * width, 3, 2, 1),
            nn.GroupNorm(4, 2 * width),
            nn.SiLU(),
            nn.ConvTranspose2d(2 * width, width, 2, 2),
            nn.SiLU(),
        )
        self.head = nn.Conv2d(2 * width, 1, 1)

    def forward(self, noisy: Tensor) -> Tensor:
        fine = self.stem(noisy)
        return self.head(torch.cat([fine, self.coarse(fine)], 1))


class Transformer(nn.Module):
    def __init__(self, width: int = 32) -> None:
        super().__init__()
        symbols = int(data.bible().max()) + 1
        self.symbols = nn.Embedding(symbols, width)
        self.places = nn.Embedding(splits.CONTEXT, width)
        self.attend = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 3 * width))
        self.merge = nn.Linear(width, width)
        self.think = nn.Sequential(
            nn.LayerNorm(width), nn.Linear(width, 4 * width), nn.ReLU(), nn.Linear(4 * width, width)
        )
        self.dropout = nn.Dropout(0.0)
        self.head = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, symbols))

    def forward(self, text: Tensor) -> Tensor:
        x = self.symbols(text) + self.places.weight
        query, key, value = self.attend(x).unflatten(-1, (3, 4, -1)).permute(2, 0, 3, 1, 4)
        mixed = functional.scaled_dot_product_attention(query, key, value, is_causal=True)
        x = x + self.dropout(self.merge(mixed.transpose(1, 2).flatten(2)))
        return self.head(x + self.dropout(self.think(x)))


class Recurrent(nn.Module):
    def __init__(self, width: int = 64) -> None:
        super().__init__()
        symbols = int(splits.review_characters().max()) + 1
        self.symbols = nn.Embedding(symbols, 16)
        self.lstm = nn.LSTM(16, width, batch_first=True)
        self.head = nn.Linear(width, symbols)

    def forward(self, text: Tensor) -> Tensor:
        return self.head(self.lstm(self.symbols(text))[0])


class Window(nn.Module):
    """A language model that sees the last four characters."""

    def __init__(self, width: int = 48) -> None:
        super().__init__()
        symbols = int(splits.review_characters().max()) + 1
        self.symbols = nn.Embedding(symbols, 8)
        self.body = nn.Sequential(nn.Linear(32, width), nn.GELU(), nn.Linear(width, symbols))

    def forward(self, text: Tensor) -> Tensor:
        return self.body(self.symbols(functional.pad(text, (3, 0)).unfold(1, 4, 1)).flatten(2))


def autoencoder() -> nn.Module:
    return nn.Sequential(nn.Linear(196, 24), nn.Tanh(), nn.Linear(24, 196), nn.Sigmoid())


class NextCharacterLoss(nn.Module):
    def forward(self, scores: Tensor, following: Tensor) -> Tensor:
        return functional.cross_entropy(scores.flatten(0, 1), following.flatten())


class VAE(nn.Module):
    def __init__(self, latents: int = 8) -> None:
        super().__init__()
        self.encoder, self.decoder = mlp(196, [64], 2 * latents), mlp(latents, [64], 196)


def vae_step(model: VAE, batch: splits.Batch) -> Tensor:
    """The negative evidence lower bound of a picture, less a constant, with noise of 0.1."""
    pixels = batch[0]
    mean, log_variance = model.encoder(pixels).chunk(2, 1)
    latents = mean + torch.randn_like(mean) * (log_variance / 2).exp()
    error = functional.mse_loss(model.decoder(latents).sigmoid(), pixels, reduction="sum")
    divergence = (mean.square() + log_variance.exp() - 1 - log_variance).sum() / 2
    return (error / (2 * 0.1**2) + divergence) / len(pixels)


class Factorisation(nn.Module):
    """Both factors begin near zero, a saddle where the loss is flat for the first steps."""

    def __init__(self, rank: int = 16) -> None:
        super().__init__()
        self.users, self.films = nn.Embedding(943, rank), nn.Embedding(1682, rank)
        for factor in self.parameters():
            nn.init.normal_(factor, std=1e-3)

    def forward(self, pairs: Tensor) -> Tensor:
        return (self.users(pairs[:, 0]) * self.films(pairs[:, 1])).sum(1)


@functools.cache
def _pretrained_resnet() -> Any:
    """ResNet-18 without its last two stages, which at 28 pixels would see four or fewer."""
    import timm

    model = timm.create_model("resnet18.a1_in1k", pretrained=True)
    model.layer3 = model.layer4 = nn.Identity()
    return model.to(memory_format=torch.channels_last)


def image_encoder() -> nn.Module:
    head = nn.Linear(128, 10)  # first, since loading the rest draws random numbers
    model = copy.deepcopy(_pretrained_resnet())
    model.fc = head
    return model


@functools.cache
def _pretrained_bert(texts: Callable[[], splits.Splits], layers: int) -> tuple[Any, Tensor]:
    """The first layers, with embeddings for only the word pieces that occur, and those."""
    from transformers import AutoModel, logging

    logging.set_verbosity_error()  # or it lists the pooler's weights, which we leave out
    logging.disable_progress_bar()
    with torch.random.fork_rng(devices=[]):
        bert = AutoModel.from_pretrained(splits.ENCODER, add_pooling_layer=False)
        pieces = torch.cat([x for split in texts() for x, _ in split]).unique()
    bert.encoder.layer = bert.encoder.layer[:layers]
    rows = bert.get_input_embeddings().weight.detach()[pieces]
    bert.set_input_embeddings(nn.Embedding.from_pretrained(rows, freeze=False, padding_idx=0))
    return bert.train(), pieces


class TextEncoder(nn.Module):
    def __init__(
        self, texts: Callable[[], splits.Splits] = splits.titles, layers: int = 2, classes: int = 5
    ) -> None:
        super().__init__()
        self.bert, pieces = copy.deepcopy(_pretrained_bert(texts, layers))
        self.register_buffer("pieces", pieces)
        self.head = nn.Linear(384, classes)

    def forward(self, pieces: Tensor) -> Tensor:
        mask = pieces > 0
        states = self.bert(torch.searchsorted(self.pieces, pieces), mask).last_hidden_state
        return self.head((states * mask.unsqueeze(2)).sum(1) / mask.sum(1, keepdim=True))


class _LoRA(nn.Module):
    def __init__(self, base: nn.Linear, rank: int = 8) -> None:
        super().__init__()
        self.base, self.down = base, nn.Linear(base.in_features, rank, bias=False)
        self.up = nn.Linear(rank, base.out_features, bias=False)
        nn.init.zeros_(self.up.weight)

    def forward(self, x: Tensor) -> Tensor:
        return self.base(x) + 2 * self.up(self.down(x))


def lora_encoder(texts: Callable[[], splits.Splits], layers: int, classes: int) -> nn.Module:
    """Only the head trains, and adapters of rank 8 on the queries and values."""
    model = TextEncoder(texts, layers, classes)
    for layer in model.bert.requires_grad_(False).encoder.layer:
        attention = layer.attention.self
        attention.query, attention.value = _LoRA(attention.query), _LoRA(attention.value)
    return model
