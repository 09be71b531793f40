"""Many branches on one device: their replicas, where they wait, and their scores."""

from lrsearch.training.branches.replica_pool import on_device, setter_for
from lrsearch.training.branches.scratch import dry_run, simplified
