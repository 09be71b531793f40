"""Muon for a model's hidden matrices and AdamW for the rest, as one optimizer.

torch's Muon takes no convolution kernels. It and timm's compute in bfloat16, one matrix at a time,
which is slow on most CPUs.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim.adamw import adamw
from torch.optim.optimizer import Optimizer, ParamsT

_STEPS = 5
_A, _B, _C = 3.4445, -4.7750, 2.0315
"""Keller Jordan's quintic: `_STEPS` rounds of it take singular values to between 0.7 and 1.2."""
_ADAMW_RMS = 0.2
"""The usual root mean square of AdamW's update, which Muon's is scaled to (arXiv 2502.16982)."""
_BATCH_ELEMENTS = 2**22
"""Matrices are orthogonalised in batches of about this size, which bounds the extra memory."""
_SMALL = 64
"""With so few rows, a matrix product takes less time than calling it does."""
_NEGLIGIBLE = 1e-9


class Muon(Optimizer):
    """Each parameter group says by its key "muon" whether Muon trains it, or else AdamW.

    `muon_groups` makes such groups. Muon's updates are as large as AdamW's usually are, so a rate
    and a weight decay that suit AdamW suit both.

    Args:
        momentum: Muon's Nesterov momentum.
        betas: AdamW's, as is `eps`.
        fused: Whether AdamW runs torch's fused kernel.
    """

    def __init__(
        self,
        params: ParamsT,
        lr: float = 1e-3,
        weight_decay: float = 0.01,
        momentum: float = 0.95,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        fused: bool = True,
    ) -> None:
        sizes = {"lr": lr, "weight_decay": weight_decay, "eps": eps}
        for name, value in sizes.items():
            if not value >= 0:
                raise ValueError(f"{name} must be 0 or more, not {value}")
        for name, value in zip(("momentum", "beta1", "beta2"), (momentum, *betas), strict=True):
            if not 0 <= value < 1:
                raise ValueError(f"{name} must be at least 0 and under 1, not {value}")
        super().__init__(params, sizes | {"momentum": momentum, "betas": betas, "fused": fused})

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        if "muon" not in param_group:
            raise ValueError(
                'Each parameter group needs "muon": True, or False for AdamW. '
                "Muon(muon_groups(model)) makes the usual choice."
            )
        super().add_param_group(param_group)
        if param_group["muon"] and any(p.dim() < 2 for p in param_group["params"]):
            self.param_groups.pop()
            raise ValueError('Muon trains matrices and kernels; vectors need "muon": False.')

    @torch.no_grad()
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        with torch.enable_grad():
            loss = closure() if closure else None
        for group in self.param_groups:
            parameters = [p for p in group["params"] if p.grad is not None]
            if any(p.grad.is_sparse or p.is_complex() for p in parameters):
                raise RuntimeError("Muon takes neither sparse gradients nor complex parameters.")
            if group["muon"]:
                for batch in _batches(parameters):
                    self._muon_step(batch, group)
            elif parameters:
                self._adamw_step(parameters, group)
        return loss

    def _muon_step(self, parameters: list[Any], group: dict[str, Any]) -> None:
        updates = []
        for parameter in parameters:
            if not (state := self.state[parameter]):
                state["momentum_buffer"] = torch.zeros_like(parameter)
            average = state["momentum_buffer"].lerp_(parameter.grad, 1 - group["momentum"])
            updates.append(parameter.grad.lerp(average, group["momentum"]).flatten(1))
        for parameter, update in zip(parameters, _orthogonalise(updates), strict=True):
            # An orthogonal matrix has a root mean square of 1 / sqrt(its longer side).
            size = group["lr"] * _ADAMW_RMS * math.sqrt(max(update.shape))
            parameter.mul_(1 - group["lr"] * group["weight_decay"])
            parameter.sub_(update.reshape(parameter.shape), alpha=size)

    def _adamw_step(self, parameters: list[Any], group: dict[str, Any]) -> None:
        states = [self.state[parameter] for parameter in parameters]
        for parameter, state in zip(parameters, states, strict=True):
            if not state:
                device = parameter.device if group["fused"] else "cpu"
                state["step"] = torch.zeros((), dtype=torch.float32, device=device)
                state["exp_avg"] = torch.zeros_like(parameter)
                state["exp_avg_sq"] = torch.zeros_like(parameter)
        adamw(
            parameters,
            grads=[parameter.grad for parameter in parameters],
            exp_avgs=[state["exp_avg"] for state in states],
            exp_avg_sqs=[state["exp_avg_sq"] for state in states],
            max_exp_avg_sqs=[],
            state_steps=[state["step"] for state in states],
            fused=group["fused"],
            amsgrad=False,
            beta1=group["betas"][0],
            beta2=group["betas"][1],
            lr=group["lr"],
            weight_decay=group["weight_decay"],
            eps=group["eps"],
            maximize=False,
        )


def muon_groups(model: nn.Module) -> list[dict[str, Any]]:
    """Hidden matrices and kernels for Muon; embeddings, the output layer and vectors for AdamW.

    The output layer is taken to be the last that the model defines. Empty groups are left out.
    """
    tables = (nn.Embedding, nn.EmbeddingBag)
    embeddings = {layer.weight for layer in model.modules() if isinstance(layer, tables)}
    layers = [m for m in model.modules() if _matrices(m) and not isinstance(m, tables)]
    hidden = {
        matrix for layer in layers[:-1] if _mixes_inputs(layer) for matrix in _matrices(layer)
    }
    hidden -= embeddings
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    groups = {flag: [p for p in trained if (p in hidden) == flag] for flag in (True, False)}
    return [{"params": members, "muon": flag} for flag, members in groups.items() if members]


def _matrices(layer: nn.Module) -> list[nn.Parameter]:
    """By the name, since a class token or a table of positions has two dimensions too."""
    own = layer.named_parameters(recurse=False)
    return [p for name, p in own if "weight" in name and p.dim() > 1]


def _mixes_inputs(layer: nn.Module) -> bool:
    """The rows of a grouped convolution see different inputs, and a norm's weights only scale."""
    return getattr(layer, "groups", 1) == 1 and not isinstance(layer, nn.LayerNorm | nn.RMSNorm)


def _sides(tensor: Tensor) -> tuple[int, int]:
    """The shorter and the longer side of a matrix, or of a flattened kernel."""
    rows, columns = len(tensor), math.prod(tensor.shape[1:])
    return min(rows, columns), max(rows, columns)


def _uses_gram(tensor: Tensor) -> bool:
    """It takes fewer operations once a side is 1.5 times the other, but needs float32."""
    short, long = _sides(tensor)
    return not tensor.is_cuda and (short <= _SMALL or long > 1.5 * short)


def _batches(parameters: Sequence[Tensor]) -> Iterator[list[Tensor]]:
    """Parameters whose iterations have one shape. For Gram matrices, the shorter side is enough."""
    alike: dict[Any, list[Tensor]] = {}
    for parameter in parameters:
        sides = _sides(parameter)
        shape = sides[0] if _uses_gram(parameter) else sides
        alike.setdefault((shape, parameter.device, parameter.dtype), []).append(parameter)
    for members in alike.values():
        count = max(1, _BATCH_ELEMENTS // max(1, *(member.numel() for member in members)))
        yield from (members[first : first + count] for first in range(0, len(members), count))


def _orthogonalise(matrices: Sequence[Tensor]) -> list[Tensor]:
    """One of `_batches`, with singular values near 1, by Newton-Schulz iteration."""
    first = matrices[0]
    dtype = torch.bfloat16 if first.is_cuda else torch.promote_types(first.dtype, torch.float32)
    tall = [matrix.shape[0] > matrix.shape[1] for matrix in matrices]
    wide = [_normalised((m.T if t else m).to(dtype)) for m, t in zip(matrices, tall, strict=True)]
    results = _iterate_on_gram(wide) if _uses_gram(first) else _iterate(wide)
    return [result.T if t else result for result, t in zip(results, tall, strict=True)]


def _normalised(matrix: Tensor) -> Tensor:
    """No singular value is above 1.

    Tiny entries become 0. The momentum of a dead unit decays until its products are subnormal
    numbers, which many CPUs multiply far more slowly.
    """
    return (matrix / torch.linalg.vector_norm(matrix).clamp(min=1e-7)).hardshrink(_NEGLIGIBLE)


def _polynomial(gram: Tensor) -> Tensor:
    """The factor by which one round multiplies the matrices, less `_A` times the identity."""
    return torch.baddbmm(gram, gram, gram, beta=_B, alpha=_C)


def _iterate(matrices: list[Tensor]) -> list[Tensor]:
    stacked = torch.stack(matrices)
    for _ in range(_STEPS):
        stacked = torch.baddbmm(stacked, _polynomial(stacked @ stacked.mT), stacked, beta=_A)
    return list(stacked)


def _iterate_on_gram(matrices: list[Tensor]) -> list[Tensor]:
    """The same result from small square matrices, with the long side used only twice.

    A round takes X to ZX, where Z is a polynomial of the Gram matrix G = XX'. So G goes to ZGZ, and
    the product of all the Z is applied at the end.
    """
    gram = torch.stack([matrix @ matrix.T for matrix in matrices])
    product = factor = _polynomial(gram)
    factor.diagonal(dim1=1, dim2=2).add_(_A)
    for _ in range(_STEPS - 1):
        gram = factor.bmm(gram).bmm(factor)
        factor = _polynomial(gram)
        factor.diagonal(dim1=1, dim2=2).add_(_A)
        product = factor.bmm(product)
    return [own @ matrix for own, matrix in zip(product, matrices, strict=True)]
