"""Small dealings with a device and its memory."""

import torch


def is_out_of_memory(error: BaseException) -> bool:
    """CUDA has an error class for it; the CPU's allocator and MPS only have words."""
    words = ("out of memory", "can't allocate memory", "not enough memory")
    is_worded = isinstance(error, RuntimeError) and any(each in str(error) for each in words)
    return is_worded or isinstance(error, torch.OutOfMemoryError | MemoryError)


def wait_for(device: torch.device) -> None:
    if device.type != "cpu":
        getattr(torch, device.type).synchronize()


def keep_freed_memory() -> None:
    """Spare each step on the CPU the page faults of taking its activations' memory anew.

    glibc hands freed memory back to the system at once, until it has seen a large block freed
    (up to 32 MiB). From then on it keeps twice that much. With other allocators this does nothing.
    """
    torch.empty(31 * 2**20, dtype=torch.uint8, device="cpu")
