"""Which parameters look frozen before training, so that branches can start by sharing them."""

from torch import nn

from lrsearch.task import Task
from lrsearch.training.branches.scratch import dry_run
from lrsearch.training.data.batch_source import BatchSource
from lrsearch.training.device.runtime import overruns_onednn
from lrsearch.training.job import Job
from lrsearch.training.nested import is_equal


def frozen_parameters(job: Job, batch_source: BatchSource) -> frozenset[str]:
    """Those without gradients, unless the step changes them, as a momentum encoder's does."""
    model, saved = job.task.model, job.task.model.state_dict()
    fixed = {name: p for name, p in _without_gradients(model).items() if name in saved}
    # cuDNN keeps all weights of a recurrent layer in one block, so replicas cannot share a part.
    for rnn in (module for module in model.modules() if isinstance(module, nn.RNNBase)):
        if job.runtime.device.type == "cuda" and any(p.requires_grad for p in rnn.parameters()):
            fixed = {n: p for n, p in fixed.items() if p not in set(rnn.parameters())}
    if not fixed:
        return frozenset()
    try:
        after = dry_run(job, batch_source.opening(1)[0]).state.model.eval()  # LoRA may merge here
    except Exception:
        if not job.task.callbacks:
            raise
        return frozenset(fixed)  # the step may need its callbacks, which a dry run does not call
    now = _without_gradients(after)
    return frozenset(name for name, p in fixed.items() if is_equal(now.get(name), p))


def frozen_in_all(job: Job, variant: Task) -> frozenset[str]:
    """The job's frozen parameters that are frozen in the variant too, with the same values."""
    own, other = _without_gradients(job.task.model), _without_gradients(variant.model)
    names = frozenset(name for name in job.frozen if is_equal(other.get(name), own.get(name)))
    if names and job.runtime.channels_last and overruns_onednn(variant.model, job.runtime.device):
        return frozenset(name for name in names if own[name].dim() != 4)  # another layout
    return names


def _without_gradients(model: nn.Module) -> dict[str, nn.Parameter]:
    return {n: p for n, p in model.named_parameters(remove_duplicate=False) if not p.requires_grad}
