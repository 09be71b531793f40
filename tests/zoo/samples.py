"""Small data sets, made on the spot, and a short way from study keys to a task."""

from pathlib import Path

import numpy as np
import torch
from PIL import Image

from lrsearch.config.source import StudySource
from lrsearch.zoo.build import build_task

COLOURS = {"red": (200, 40, 40), "green": (40, 200, 40), "blue": (40, 40, 200)}


def study_of(**keys):
    return StudySource({"epochs": 1, "model": "mlp", **keys}, Path()).validate()


def build(base, fold=None, **keys):
    torch.manual_seed(0)
    return build_task(study_of(**keys), base, fold)


def everything(loader, seed=0, start=0):
    """A pass's inputs and targets, end to end."""
    batches = list(loader.iterate(seed, start, "cpu"))
    return tuple(torch.cat([batch[part] for batch in batches]) for part in (0, 1))


def same(one, other):
    return all(torch.equal(a, b) for a, b in zip(one, other, strict=True))


def fit(task, epochs):
    """A plain training loop; gives the validation outputs and targets."""
    for _ in range(epochs):
        for inputs, targets in task.train_loader:
            task.optimizer.zero_grad()
            task.loss(task.model.train()(inputs), targets).backward()
            task.optimizer.step()
    inputs, targets = everything(task.valid_loader)
    with torch.no_grad():
        return task.model.eval()(inputs), targets


def photo(colour, size=(24, 20), seed=0):
    noise = np.random.default_rng(seed).integers(-40, 40, (size[1], size[0], 3))
    return Image.fromarray((noise + COLOURS[colour]).astype(np.uint8))


def write_photos(root, count=6, size=(24, 20), suffix="png", colours=COLOURS):
    for colour in colours:
        (root / colour).mkdir(parents=True)
        for index in range(count):
            photo(colour, size, index).save(root / colour / f"{index}.{suffix}")
    return root


def write_scenes(root, count=10, values=(0, 1), border=None):
    """Red squares on blue. Masks have a palette, and `border` as the value of their top row."""
    for folder in ("images", "masks"):
        (root / folder).mkdir(parents=True)
    for index in range(count):
        inside = np.zeros((20, 24), dtype=bool)
        inside[2 + index % 8 : 10 + index % 8, index % 12 : 10 + index % 12] = True
        pixels = np.where(inside[..., None], COLOURS["red"], COLOURS["blue"])
        Image.fromarray(pixels.astype(np.uint8)).save(root / "images" / f"{index}.png")
        mask = np.where(inside, values[1], values[0]).astype(np.uint8)
        mask[0] = mask[0] if border is None else border
        image = Image.fromarray(mask)
        image.putpalette(np.random.default_rng(0).bytes(768))
        image.save(root / "masks" / f"{index}.png")
    return root


def houses(count=60):
    """CSV text with a number, a number with gaps, a category and a price."""
    rng = np.random.default_rng(0)
    lines = ["id,area,age,town,price"]
    for index in range(count):
        area, town = round(rng.uniform(30, 200), 1), ["Köln", "Bonn", "Ulm"][index % 3]
        age = "" if index % 7 == 0 else rng.integers(1, 90)
        lines.append(f"h{index},{area},{age},{town},{2000 * area + 50_000 * (index % 3):.2f}")
    return "\n".join(lines) + "\n"
