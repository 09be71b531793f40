"""The executor of workers."""

from lrsearch.execution.workers import PoolExecutor as PoolExecutor
