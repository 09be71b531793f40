"""Siblings as one vectorised model, for models so small that Python's overhead dominates.

Each branch's parameters are one row of a matrix. `torch.func.vmap` runs all rows at once, and a
stock optimizer steps them, with a parameter group for each branch and group. A stack is temporary:
it is built from the replicas, trained for some steps, and written back into them.
"""

import itertools
import operator
from collections import defaultdict
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.func import functional_call, vmap

from lrsearch.training.device.runtime import FUSABLE
from lrsearch.training.job import Job
from lrsearch.training.nested import cloned, map_tensors
from lrsearch.training.randomness import seed_globals
from lrsearch.training.replica import Replica
from lrsearch.training.state.optimizer_state import is_stock
from lrsearch.training.state.user_code import gradient_hooks
from lrsearch.training.step.forward import ROWS, components


def obstacle(job: Job) -> str | None:
    """Why a job cannot be stacked, as far as that can be told without trying."""
    task, study = job.task, job.study
    groups = task.optimizer.param_groups
    optimized = {p for group in groups for p in group["params"] if p.requires_grad}
    storages = {parameter.untyped_storage().data_ptr() for parameter in optimized}
    found = {
        "it is for SGD, Adam and AdamW only": type(task.optimizer) not in FUSABLE,
        "the optimizer has hooks or a replaced step": not is_stock(task.optimizer),
        "some parameters have hooks": any(any(gradient_hooks(p)) for p in optimized),
        "some parameters share memory": len(storages) < len(optimized),
        "callbacks and apply functions need a model each": task.callbacks or job.applies,
        "the loss has parameters": isinstance(task.loss, nn.Module) and [*task.loss.parameters()],
        "the parameters differ in type": len({p.dtype for p in task.model.parameters()}) > 1,
        "some parameters are not trained": not optimized >= {*task.model.parameters()},
        "fp16 needs a scaler for each branch": job.runtime.precision == "fp16",
        "it does not go with accumulate, ema or compile": (
            study.accumulate > 1 or study.ema or study.compile
        ),
    }
    return next((reason for reason, applies in found.items() if applies), None)


def can_stack(wave: Sequence[Replica]) -> bool:
    """Whether these branches differ in weights and optimizer settings alone."""

    def architecture(replica: Replica) -> dict[str, Any]:
        values = replica.branch.values.items()
        return {k: v for k, v in values if k.startswith(("model.", "loss.", "task."))}

    return len(wave) > 1 and all(
        replica.net is replica.state.model
        and architecture(replica) == architecture(wave[0])
        and replica.accumulate == 1
        and not replica.updater.held
        and type(replica.state.optimizer) in FUSABLE
        for replica in wave
    )


class _Stepper(nn.Module):
    """The whole step as a module, which is what `functional_call` can swap weights in."""

    def __init__(self, replica: Replica) -> None:
        super().__init__()
        self.model, self._forward = replica.state.model, replica.forward
        self.counts: dict[str, Any] = {}

    def forward(self, batch: Any) -> dict[str, Any]:
        output = self._forward.train(self.model, batch)
        self.counts = {name: output.pop(name) for name in ("weight", ROWS)}
        return output


class Stack:
    """Trains a wave that `can_stack`. The replicas are out of date until `write_back`."""

    def __init__(self, wave: Sequence[Replica], job: Job) -> None:
        self._wave, self._job = list(wave), job
        self.ids = [replica.branch.id for replica in wave]
        self._groups = [_trained_groups(replica.state.optimizer) for replica in wave]
        self._parameters = [list(itertools.chain(*groups)) for groups in self._groups]
        self._sizes = [parameter.numel() for parameter in self._parameters[0]]
        self._weights = torch.stack([_joined(own) for own in self._parameters])
        self._gradients = torch.empty_like(self._weights)
        self._stepper = _Stepper(wave[0])
        names = {parameter: name for name, parameter in self._stepper.named_parameters()}
        columns = zip(self._parameters[0], self._weights.split(self._sizes, 1), strict=True)
        self._leaves = {
            names[p]: c.view(-1, *p.shape).detach().requires_grad_() for p, c in columns
        }
        self._buffers = {
            f"model.{name}": torch.stack([r.state.model.get_buffer(name) for r in wave])
            for name, _ in wave[0].state.model.named_buffers()
        }
        self._optimizer = self._joint_optimizer()

    def train_step(self, batch: Any, seed: int, window: tuple[int, int] | None) -> None:
        job, first = self._job, self._wave[0]
        seed_globals(seed, job.runtime.device)
        run = vmap(partial(self._run_one, cloned(batch)), randomness="same")
        with job.runtime.autocast():
            output = run(self._leaves | self._buffers)
        gradients = torch.autograd.grad(output["loss"].sum(), list(self._leaves.values()))
        torch.cat([each.reshape(len(each), -1) for each in gradients], 1, out=self._gradients)
        self._clip()
        for group in self._optimizer.param_groups:
            replica, index = group["origin"]
            factor = job.clock.factor(replica.state.step, replica.branch.ramp)
            group["lr"] = replica.rates.searched[index] * factor
        self._optimizer.step()
        if first.mean.is_due(first.state.step + 1, window):
            self._write_weights()
        output = map_tensors(Tensor.detach, output)
        for row, replica in enumerate(self._wave):
            replica.state.step += 1
            replica.mean.observe(replica.state.step, window)
            own = map_tensors(operator.itemgetter(row), output) | self._stepper.counts
            replica.meter.add(own, first.forward.sums, replica.state.step - 1)

    def write_back(self) -> None:
        self._write_weights()
        for name, rows in self._buffers.items():
            for replica, row in zip(self._wave, rows, strict=True):
                replica.state.model.get_buffer(name.removeprefix("model.")).copy_(row)
        for group in self._optimizer.param_groups:
            replica, index = group["origin"]
            optimizer = replica.state.optimizer
            optimizer.param_groups[index]["lr"] = group["lr"]
            replica.rates.note_written()
            parameters = self._groups[self._wave.index(replica)][index]
            sizes = [parameter.numel() for parameter in parameters]
            for key, value in self._optimizer.state[group["params"][0]].items():
                parts = value.split(sizes) if value.dim() else [value] * len(sizes)
                for parameter, part in zip(parameters, parts, strict=True):
                    like = parameter if value.dim() else part
                    optimizer.state[parameter][key] = torch.empty_like(like).copy_(
                        part.view_as(like)
                    )

    def _run_one(self, batch: Any, tensors: dict[str, Tensor]) -> dict[str, Any]:
        output = functional_call(self._stepper, tensors, (batch,))
        kept = ("predictions", "targets") if self._wave[0].meter.has_metrics else ()
        return components(output) | {name: output[name] for name in kept if name in output}

    def _joint_optimizer(self) -> torch.optim.Optimizer:
        groups, states = [], defaultdict[Tensor, dict[str, Tensor]](dict)
        for row, replica in enumerate(self._wave):
            own, start = replica.state.optimizer, 0
            for index, parameters in enumerate(self._groups[row]):
                if not parameters:
                    continue
                span = slice(start, start := start + sum(p.numel() for p in parameters))
                flat = self._weights[row, span]
                flat.grad = self._gradients[row, span]
                settings = {k: v for k, v in own.param_groups[index].items() if k != "param_names"}
                groups.append(settings | {"params": [flat], "origin": (replica, index)})
                for key, value in own.state.get(parameters[0], {}).items():
                    if key == "step":
                        states[flat][key] = value.clone()
                    elif value is not None:
                        states[flat][key] = _joined([own.state[p][key] for p in parameters])
        optimizer = type(self._wave[0].state.optimizer)(groups, lr=1.0)  # type: ignore[call-arg]
        optimizer.state.update(states)
        return optimizer

    def _clip(self) -> None:
        study, gradients = self._job.study, self._gradients
        if study.clip_norm:
            norms = torch.linalg.vector_norm(gradients, dim=1, keepdim=True)
            gradients.mul_((study.clip_norm / (norms + 1e-6)).clamp_(max=1))
        if study.clip_value:
            gradients.clamp_(-study.clip_value, study.clip_value)

    def _write_weights(self) -> None:
        for parameters, row in zip(self._parameters, self._weights, strict=True):
            for parameter, part in zip(parameters, row.split(self._sizes), strict=True):
                parameter.detach().copy_(part.view(parameter.shape))


def _trained_groups(optimizer: torch.optim.Optimizer) -> list[list[nn.Parameter]]:
    return [[p for p in group["params"] if p.requires_grad] for group in optimizer.param_groups]


def _joined(tensors: Sequence[Tensor]) -> Tensor:
    return torch.cat([tensor.detach().reshape(-1) for tensor in tensors])
