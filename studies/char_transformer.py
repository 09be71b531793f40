"""A character-level transformer: plain PyTorch, handed to lrsearch as a Task."""

import argparse
from pathlib import Path

import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader, TensorDataset

import lrsearch


class Transformer(nn.Module):
    def __init__(self, letters: int, context: int, width: int, layers: int) -> None:
        super().__init__()
        self.letters = nn.Embedding(letters, width)
        self.places = nn.Parameter(torch.randn(context, width))
        self.blocks = nn.ModuleList(
            nn.TransformerEncoderLayer(width, 4, 4 * width, 0.0, batch_first=True, norm_first=True)
            for _ in range(layers)
        )
        self.head = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, letters))
        mask = nn.Transformer.generate_square_subsequent_mask(context)
        self.register_buffer("mask", mask, persistent=False)

    def forward(self, text: Tensor) -> Tensor:
        hidden = self.letters(text) + self.places
        for block in self.blocks:
            hidden = block(hidden, self.mask, is_causal=True)
        return self.head(hidden).transpose(1, 2)  # classes second, as the loss wants them


def make_task(
    text: str | None = None,
    context: int = 64,
    width: int = 64,
    layers: int = 2,
    batch_size: int = 16,
) -> lrsearch.Task:
    path = Path(__file__).parent / (text or argparse.__file__)
    content = path.read_text(encoding="utf-8")
    index = {letter: number for number, letter in enumerate(sorted(set(content)))}
    codes = torch.tensor([index[letter] for letter in content])
    train, valid = codes.tensor_split([len(codes) - min(len(codes) // 10, 200 * context)])

    def windows(codes: Tensor, stride: int) -> TensorDataset:
        stretches = codes.unfold(0, context + 1, stride)
        return TensorDataset(stretches[:, :-1], stretches[:, 1:])

    model = Transformer(len(index), context, width, layers)
    return lrsearch.Task(
        model,
        torch.optim.AdamW(model.parameters(), lr=3e-3, betas=(0.9, 0.98), weight_decay=0.05),
        nn.CrossEntropyLoss(),
        DataLoader(windows(train, context // 4), batch_size, shuffle=True),
        DataLoader(windows(valid, context), batch_size),
    )
