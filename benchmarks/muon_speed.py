"""python -m benchmarks.muon_speed: the CPU time of a step of Muon, ours against two libraries'."""

import time
from collections.abc import Callable

import timm.optim
import torch
from torch import nn

from lrsearch.training.optimizers.muon import Muon

SHAPES = {
    "MLP, width 48": [(48, 196), *[(48, 48)] * 7],
    "transformer layer, width 32": [(96, 32), (32, 32), (128, 32), (32, 128)],
    "transformer layer, width 128": [(384, 128), (128, 128), (512, 128), (128, 512)],
    "four 3x3 convolutions, width 64": [(64, 64, 3, 3)] * 4,
}
OPTIMIZERS: dict[str, Callable[[list[nn.Parameter]], torch.optim.Optimizer]] = {
    "lrsearch": lambda own: Muon([{"params": own, "muon": True}]),
    "torch": torch.optim.Muon,
    "timm": timm.optim.Muon,
}


def step_seconds(name: str, shapes: list[tuple[int, ...]]) -> float:
    """The least of three. torch's Muon takes no kernels, so it is given them flattened."""
    weights = [torch.randn(shape) for shape in shapes]
    own = [nn.Parameter(each.flatten(1) if name == "torch" else each) for each in weights]
    for parameter in own:
        parameter.grad = torch.randn_like(parameter)
    optimizer, times = OPTIMIZERS[name](own), []
    for _ in range(3):
        began = time.process_time()
        optimizer.step()
        times.append(time.process_time() - began)
    return min(times)


if __name__ == "__main__":
    torch.set_num_threads(1)
    for label, shapes in SHAPES.items():
        ours = step_seconds("lrsearch", shapes)
        others = (f"{name} {step_seconds(name, shapes) / ours:.1f}x" for name in ("torch", "timm"))
        print(f"{label}: {ours * 1000:.2f} ms; {', '.join(others)}", flush=True)
