"""Many branches on one device: their replicas, where they wait, and their scores."""

from lrsearch.training.branches.bad_data import check_batch
from lrsearch.training.branches.evaluation import evaluate, evaluation_mode
from lrsearch.training.branches.replica_pool import on_device, setter_for
from lrsearch.training.branches.scratch import dry_run, scratch_replica, simplified

__all__ = [
    "check_batch",
    "dry_run",
    "evaluate",
    "evaluation_mode",
    "on_device",
    "scratch_replica",
    "setter_for",
    "simplified",
]
