"""Settling a job's kernels: by the rules, by an earlier run's choices, and by what works."""

from collections.abc import Mapping
from dataclasses import replace

import torch

from lrsearch.core.records import Choice
from lrsearch.training.feed import Feed
from lrsearch.training.inspection import rehearse
from lrsearch.training.job import Job
from lrsearch.training.kernels import Kernels, choose


def tune(
    job: Job, feed: Feed, device: Choice, width: int, earlier: Mapping[str, Choice]
) -> tuple[Job, dict[str, Choice]]:
    """The job with its kernels, and the choices behind them."""
    study = job.study
    choices = choose(study, job.task, device, job.clock.steps_per_epoch, width)
    if earlier and torch.device(earlier["device"].value).type == job.kernels.device.type:
        choices |= {
            n: c for n, c in earlier.items() if n != "device" and getattr(study, n) == "auto"
        }
        if not study.threads and earlier["threads"].value < choices["threads"].value:
            choices["threads"] = earlier["threads"]
    if choices["channels_last"].value:
        try:
            trial = replace(job.kernels, channels_last=True)
            rehearse(replace(job, kernels=trial), feed.opening(1)[0], steps=1)
        except RuntimeError as error:  # such as `view` on a convolution's output
            reason = f"the model fails with it: {str(error).splitlines()[0][:120]}"
            choices["channels_last"] = Choice(False, reason)
    return replace(job, kernels=Kernels.of(choices)), choices
