"""The executor that a study asks for."""

from lrsearch.core.protocols import Executor
from lrsearch.execution.local import LocalExecutor
from lrsearch.training.feed import Feed
from lrsearch.training.job import Job


def open_executor(job: Job, feed: Feed) -> Executor:
    return LocalExecutor(job, feed)
