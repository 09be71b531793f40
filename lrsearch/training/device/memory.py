"""Free memory, running out of it, waiting for a device, and the CPU's allocator."""

import gc
import math
import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import psutil
import torch

from lrsearch.core.protocols import Snapshot

_BLOCK_BYTES, _MOST_RESERVED = 31 * 2**20, 4 * 2**30
_CGROUP_NAMES = {
    "": ("memory.max", "anon", "shmem"),
    "memory": ("memory.limit_in_bytes", "total_rss", "total_shmem"),
}
"""In cgroups v2 and v1: the limit's file, and the uses of memory that are not just cached files."""
_NO_MEMORY = re.compile(
    "out of memory|can't allocate memory|not enough memory|bad_alloc"  # torch itself
    "|ALLOC(ATION)?_FAILED"  # cuBLAS, cuDNN, cuFFT, cuSOLVER and cuSPARSE
    "|Invalid buffer size|Insufficient Memory|Failed to allocate"  # MPS
)


def is_out_of_memory(error: BaseException) -> bool:
    """Only CUDA's own allocator has an error class for it. Elsewhere the message tells."""
    is_worded = isinstance(error, RuntimeError) and _NO_MEMORY.search(str(error)) is not None
    return is_worded or isinstance(error, torch.OutOfMemoryError | MemoryError)


def free_bytes(device: torch.device) -> int | None:
    """What this process can still allocate on a device, or None if the device does not tell."""
    if device.type == "cpu":
        return min([psutil.virtual_memory().available, *room_in_cgroups()])
    try:
        if device.type == "mps":
            return torch.mps.recommended_max_memory() - torch.mps.current_allocated_memory()
        (free, total), used = torch.cuda.mem_get_info(device), torch.cuda.memory_allocated(device)
        allowed = int(total * torch.cuda.get_per_process_memory_fraction(device))
        return min(free + torch.cuda.memory_reserved(device), allowed) - used
    except Exception:  # a run does not need the answer: without it, running out tightens the plan
        return None


def room_in_cgroups(root: Path = Path("/")) -> Iterator[int]:
    """What is left of each limit that a container or Slurm has set. psutil does not see those."""
    listing = root / "proc/self/cgroup"
    for line in listing.read_text().splitlines() if listing.exists() else ():
        _, controller, own = line.split(":", 2)
        if controller not in _CGROUP_NAMES:
            continue
        limit, *held = _CGROUP_NAMES[controller]
        for group in (path := Path(own.lstrip("/")), *path.parents):
            folder = root / "sys/fs/cgroup" / controller / group
            with suppress(OSError, ValueError):  # a container shows only its own; "max" is no limit
                used = dict(map(str.split, (folder / "memory.stat").read_text().splitlines()))
                room = int((folder / limit).read_text()) - sum(int(used.get(n, 0)) for n in held)
                yield max(0, room)


def release_memory(device: torch.device) -> None:
    """Free the tensors of objects that were let go of, but that refer to each other."""
    gc.collect()
    if device.type != "cpu":
        getattr(torch, device.type).empty_cache()


@dataclass(frozen=True)
class MemoryPlan:
    """`live` branches train at once. `on_host` more wait in host memory, and the rest on disk."""

    live: float = math.inf
    on_host: float = math.inf
    mean_on_host: bool = False


class DiskShelf:
    """Snapshots in temporary files. Their tensors are mapped, so they are read like any others."""

    def __init__(self) -> None:
        self._folder: TemporaryDirectory[str] | None = None
        self._count = 0

    def put(self, snapshot: Snapshot) -> Snapshot:
        self._folder = self._folder or TemporaryDirectory("-lrsearch", ignore_cleanup_errors=True)
        self._count += 1
        for earlier in Path(self._folder.name).iterdir():
            _remove(earlier)
        torch.save(snapshot, path := Path(self._folder.name, f"{self._count}.pt"))
        mapped = torch.load(path, mmap=True, weights_only=True)
        _remove(path)
        return mapped

    def close(self) -> None:
        if self._folder:
            self._folder.cleanup()
        self._folder = None


def _remove(path: Path) -> None:
    """A mapped file lives on without its name, except on Windows, which refuses to remove it."""
    with suppress(PermissionError):
        path.unlink()


def wait_for(device: torch.device) -> None:
    if device.type != "cpu":
        getattr(torch, device.type).synchronize()


def reserve_heap(size: int) -> object:
    """Spare about `size` bytes of the host's memory their page faults, while the result is held.

    Page faults take five times as long as copying does. glibc hands the end of its heap back to the
    system whenever it is free, and has to fault it in again. So the heap is grown by blocks that
    are never written, and only the last is kept. They are NumPy's, which asks for huge pages. Other
    allocators just free the blocks.
    """
    np.empty(_BLOCK_BYTES, np.uint8)  # once such a block was freed, glibc takes them from its heap
    count = min(size, _MOST_RESERVED, psutil.virtual_memory().available // 2) // _BLOCK_BYTES
    with suppress(MemoryError):  # the address space may be limited
        return [np.empty(_BLOCK_BYTES, np.uint8) for _ in range(count)][-1:]
    return None
