"""Small questions to a device."""

import torch


def is_out_of_memory(error: BaseException) -> bool:
    """CUDA has an error class for it; the CPU's allocator and MPS only have words."""
    words = ("out of memory", "can't allocate memory", "not enough memory")
    is_worded = isinstance(error, RuntimeError) and any(each in str(error) for each in words)
    return is_worded or isinstance(error, torch.OutOfMemoryError | MemoryError)


def wait_for(device: torch.device) -> None:
    if device.type != "cpu":
        getattr(torch, device.type).synchronize()
