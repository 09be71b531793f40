"""The images in a batch, as a person would see them."""

from collections.abc import Iterator, Mapping
from typing import Any

import torch

_MOST = 16


def pictures_in(batch: Any, normalize: Mapping[str, Any] | None) -> torch.Tensor | None:
    """The batch's first images as N x C x H x W between 0 and 1, if it has any."""
    if (found := next(_images(batch), None)) is None:
        return None
    images = found[:_MOST].detach().float().nan_to_num()
    if found.dtype == torch.uint8:
        return images / 255
    if normalize:
        mean, std = (torch.tensor(normalize[key]).view(-1, 1, 1) for key in ("mean", "std"))
        return (images * std + mean).clamp(0, 1)
    low, high = images.min().clamp(max=0), images.max().clamp(min=1)
    return (images - low) / (high - low)


def _images(batch: Any) -> Iterator[torch.Tensor]:
    if isinstance(batch, torch.Tensor):
        if batch.ndim == 4 and batch.shape[1] in (1, 3) and batch.numel():
            yield batch
    elif isinstance(batch, Mapping | list | tuple):
        for part in batch.values() if isinstance(batch, Mapping) else batch:
            yield from _images(part)
