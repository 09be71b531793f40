"""Out-of-memory errors, waiting for a device, and the CPU's allocator."""

import torch


def is_out_of_memory(error: BaseException) -> bool:
    """CUDA has an error class for it; on the CPU and MPS, only the message tells."""
    words = ("out of memory", "can't allocate memory", "not enough memory")
    is_worded = isinstance(error, RuntimeError) and any(each in str(error) for each in words)
    return is_worded or isinstance(error, torch.OutOfMemoryError | MemoryError)


def wait_for(device: torch.device) -> None:
    if device.type != "cpu":
        getattr(torch, device.type).synchronize()


def keep_freed_memory() -> None:
    """Make glibc keep freed memory, so that a step's activations cause no page faults.

    glibc hands freed memory back to the system at once, until it has seen a large block freed
    (up to 32 MiB). From then on it keeps twice that much. With other allocators this does nothing.
    """
    torch.empty(31 * 2**20, dtype=torch.uint8, device="cpu")
