"""Branches spread over worker processes, on this machine or on a Dask cluster.

`pool.py` is the executor, and `server.py` what each worker runs. A backend supplies the workers.
"""

from lrsearch.execution.workers.backend import ProcessBackend
from lrsearch.execution.workers.cluster import DaskBackend
from lrsearch.execution.workers.pool import PoolExecutor
