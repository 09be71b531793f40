"""From a study to a task."""

from pathlib import Path

import numpy as np
import torch
from torch import nn

from lrsearch.config.study import Study
from lrsearch.task import Task
from lrsearch.zoo.data.loader import Loader
from lrsearch.zoo.data.memory import Tensors


def build_task(study: Study, base: Path, fold: int | None = None) -> Task:
    from sklearn.datasets import load_digits

    inputs, targets = load_digits(return_X_y=True)
    source = Tensors(torch.tensor(inputs, dtype=torch.float32) / 16, torch.tensor(targets))
    valid, train = np.split(np.random.default_rng(study.seed).permutation(len(targets)), [360])
    model = nn.Sequential(nn.Linear(64, 128), nn.ReLU(), nn.Linear(128, 10))
    return Task(
        model,
        torch.optim.AdamW([{"params": model.parameters(), "name": "head"}]),
        nn.CrossEntropyLoss(),
        Loader(source, train, 64, shuffle=True),
        Loader(source, valid, 64),
        metrics=["accuracy"],
        class_to_index={str(digit): digit for digit in range(10)},
        about={"kind": "classification", "notes": [], "class_counts": {}, "data_digest": "digits"},
    )
