"""The log of a run."""

from lrsearch.tracking.run_log import RunLog as RunLog
