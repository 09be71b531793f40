"""Making a GPU, real or pretend, seem smaller than it is."""

from contextlib import contextmanager

import torch


@contextmanager
def memory_limited_to(size):
    """`size` is in bytes; None sets no limit."""
    total = torch.cuda.get_device_properties(torch.cuda.current_device()).total_memory
    torch.cuda.set_per_process_memory_fraction(min(1.0, (size or total) / total))
    try:
        yield
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
