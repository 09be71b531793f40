"""How fast a run's model answers, by batch size."""

import statistics
import time
from collections.abc import Callable, Sequence
from typing import Any

import pandas as pd
import torch

from lrsearch.api.result import Result, as_result, opened
from lrsearch.api.searching import PathLike
from lrsearch.core.errors import InputError
from lrsearch.engine.jobs import open_stored
from lrsearch.training.branches import on_device
from lrsearch.training.device import is_out_of_memory, wait_for
from lrsearch.training.nested import resized, to_device
from lrsearch.training.state import ExtraState
from lrsearch.training.step import Forward

_WARM_UPS = 2
_SECONDS_EACH = 1.0


def profile(
    run: PathLike | Result,
    *,
    batch_sizes: Sequence[int] = (1, 8, 32, 128, 512),
    repeats: int = 30,
    task: Any = None,
    **settings: Any,
) -> pd.DataFrame:
    """Time the best model's forward pass: a row per batch size, with its median latency and its
    throughput. A size that does not fit in memory says so in `status`, and the rest go on."""
    if not batch_sizes or min(*batch_sizes, repeats) < 1:
        raise InputError("Batch sizes and repeats must be 1 or more.")
    own_run, rows = opened(as_result(run)), []
    source = own_run.source_to_rerun(task).with_keywords({"checkpoint": None} | settings)
    with open_stored(own_run.stored, source, "best") as ready, torch.no_grad():
        runtime = ready.job.runtime
        own = on_device(ready.job.task, runtime)
        own.model.eval()
        ExtraState(own, runtime.device).load_export(own_run.stored.export("best"))
        forward, sample = Forward(own, ready.job), ready.batch_source.first_validation()
        run_batch = own.eval_step or own.step or forward.predict
        needs_gradients = ready.job.needs.gradients_in_validation

        def once(batch: Any) -> None:
            with runtime.autocast(), torch.set_grad_enabled(needs_gradients):
                run_batch(own.model, batch)
            wait_for(runtime.device)

        for size in batch_sizes:
            try:
                seconds = _median_seconds(
                    once, to_device(resized(sample, size), runtime.device), repeats
                )
                timing = {"latency_ms": seconds * 1000, "samples_per_second": size / seconds}
                rows.append({"batch_size": size, **timing, "status": "ok"})
            except (RuntimeError, MemoryError) as error:
                if not is_out_of_memory(error):
                    raise
                rows.append({"batch_size": size, "status": "out of memory"})
            torch.cuda.empty_cache()
    return pd.DataFrame(rows, columns=["batch_size", "latency_ms", "samples_per_second", "status"])


def _median_seconds(once: Callable[[Any], None], batch: Any, repeats: int) -> float:
    times: list[float] = []
    while len(times) < _WARM_UPS + repeats and sum(times[_WARM_UPS:]) < _SECONDS_EACH:
        began = time.perf_counter()
        once(batch)
        times.append(time.perf_counter() - began)
    return statistics.median(times[_WARM_UPS:])
