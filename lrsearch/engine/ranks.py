"""Which of torchrun's processes this is. Nothing here imports torch."""

import os
import sys
from collections.abc import Callable

from lrsearch.engine.stopping import Interrupted

RELAYED = "Rank 0 reports this too."


def rank_and_size() -> tuple[int, int]:
    """From the script's own process group, or else from what torchrun puts in the environment."""
    dist = sys.modules.get("torch.distributed")
    if dist and dist.is_available() and dist.is_initialized():
        return dist.get_rank(), dist.get_world_size()
    if {"RANK", "WORLD_SIZE", "MASTER_ADDR"} <= os.environ.keys():
        return int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    return 0, 1


def is_follower() -> bool:
    return rank_and_size()[0] > 0


def follow_silently(train: Callable[[], object]) -> None:
    """Leave the message and the exit code to rank 0: torchrun ends it if another fails first."""
    try:
        train()
    except (Exception, Interrupted) as error:
        if not isinstance(error, Interrupted) and RELAYED not in getattr(error, "__notes__", ()):
            raise
