"""One variant of a task: made from the study, tried in the loop that trains it, and ready."""

from lrsearch.engine.jobs.assembly import open_job, pass_growth
from lrsearch.engine.jobs.envelopes import build_envelope
from lrsearch.engine.jobs.maker import TaskMaker
from lrsearch.engine.jobs.staleness import (
    check_same_data,
    code_differences,
    code_fingerprint,
    data_differences,
    load_start,
    open_stored,
)
from lrsearch.engine.jobs.timing import clock_for, time_steps
from lrsearch.engine.jobs.tried_job import OpenJob

__all__ = [
    "OpenJob",
    "TaskMaker",
    "build_envelope",
    "check_same_data",
    "clock_for",
    "code_differences",
    "code_fingerprint",
    "data_differences",
    "load_start",
    "open_job",
    "open_stored",
    "pass_growth",
    "time_steps",
]
