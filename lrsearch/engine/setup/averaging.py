"""The average of a run's best weights, which `average_best` asks for."""

import torch

from lrsearch.core.protocols import Export
from lrsearch.store.reader import StoredRun
from lrsearch.training.job import Job
from lrsearch.training.state import average_type, is_running_statistic


def average_of_the_best(stored: StoredRun, job: Job) -> Export:
    """The mean of those that are of the best one's variant.

    What cannot be averaged, such as a count of batches or a mask, comes from the best.
    """
    values, variant_of = stored.values_of("top-1"), stored.info.variant_of
    exports = [
        stored.export(label)
        for label in stored.marks
        if label.startswith("top-") and variant_of(stored.values_of(label)) == variant_of(values)
    ]
    model = job.for_variant(values).task.model
    buffers = {name for name, _ in model.named_buffers(remove_duplicate=False)}
    mean = dict(exports[0]["model"])
    for name, value in mean.items():
        is_float = isinstance(value, torch.Tensor) and value.is_floating_point()
        if is_float and (name not in buffers or is_running_statistic(name)):
            stacked = torch.stack([export["model"][name] for export in exports])
            mean[name] = stacked.mean(0, dtype=average_type(value)).to(value)
    return exports[0] | {"model": mean}
