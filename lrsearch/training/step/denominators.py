"""What a batch's loss is a mean over, found by watching the torch calls that compute it.

Batch means add up to the mean of the whole set only if each is weighted by its own denominator.
That is seldom the number of rows: it is the targets that are not ignored, the sum of their class
weights, the graphs in the batch or the tokens under a mask.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from lrsearch.training.device import assertions

STOCK_LOSSES: dict[type, str] = {
    nn.CrossEntropyLoss: "cross_entropy",
    nn.NLLLoss: "nll_loss",
    nn.MSELoss: "mse_loss",
    nn.L1Loss: "l1_loss",
    nn.SmoothL1Loss: "smooth_l1_loss",
    nn.HuberLoss: "huber_loss",
    nn.BCEWithLogitsLoss: "binary_cross_entropy_with_logits",
}
"""Modules that are one call of such a function, so that they need no watching, which is slow."""

_BY_CLASS = {"cross_entropy", "nll_loss"}
_LOSSES = {"kl_div", "poisson_nll_loss", "gaussian_nll_loss", "binary_cross_entropy"}
_LOSSES |= {*STOCK_LOSSES.values()}
_ADDITIONS = {"add", "add_", "__radd__", "__iadd__", "sub", "sub_", "__rsub__", "__isub__"}
_DIVISIONS = {"div", "div_", "__truediv__", "__itruediv__", "true_divide"}
_ARITHMETIC = _ADDITIONS | _DIVISIONS | {"mul", "mul_", "__rmul__", "__imul__"}
_CONVERSIONS = {"neg", "float", "double", "to", "squeeze", "detach", "clone"}
_WATCHED = _LOSSES | _ARITHMETIC | _CONVERSIONS | {"mean", "sum"}

Term = tuple[Any, Any]
"""A part of a total, and what it is a mean over. That is None for a penalty or a constant."""


class Reduction(NamedTuple):
    """How one number was made from many: a mean over `size`, or with no size, a sum.

    `function` names the loss function of torch that did it, if one did.
    """

    size: Any = None
    function: str | None = None
    ignore_index: int | None = None
    is_ratio: bool = False


def reduction_by(name: str, inputs: Any, targets: Any, option: Callable[[str], Any]) -> Reduction:
    """What torch's loss function of this name does. `option` looks up its other arguments."""
    ignored = option("ignore_index") if name in _BY_CLASS else None
    if (how := option("reduction")) != "mean":
        return Reduction(len(inputs) if how == "batchmean" else None, name, ignored)
    if name not in _BY_CLASS:
        return Reduction(max(inputs.numel(), targets.numel()), name)
    if targets.is_floating_point():  # probabilities of the classes
        return Reduction(inputs.numel() // inputs.shape[min(1, inputs.dim() - 1)], name)
    is_counted = targets.ne(ignored)  # sizes stay tensors, since reading one would make a GPU wait
    if (weights := option("weight")) is None:
        return Reduction(is_counted.count_nonzero(), name, ignored)
    return Reduction((weights[targets.long() * is_counted] * is_counted).sum(), name, ignored)


class ReductionWatcher(TorchFunctionMode):
    """Follows means and sums through the arithmetic on single numbers that comes after them.

    On CUDA it also keeps binary cross-entropy from asserting on NaN.
    """

    def __init__(self) -> None:
        super().__init__()
        self._found: dict[int, tuple[Tensor, Reduction]] = {}
        self._rows_are_gone = False
        self.first_loss: Reduction | None = None
        self.model_reduces = False

    def reduction_of(self, value: Any) -> Reduction | None:
        return self._found[id(value)][1] if id(value) in self._found else None

    def __torch_function__(
        self, function: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if function is functional.binary_cross_entropy and args[0].is_cuda:
            function = assertions.binary_cross_entropy
        result = function(*args, **(kwargs or {}))
        name = getattr(function, "__name__", "")
        if name not in _WATCHED or torch.compiler.is_compiling():
            return result
        if isinstance(result, Tensor) and args:
            if reduction := self._follow(name, result, args, kwargs or {}):
                self._found[id(result)] = result, reduction
            else:
                self._found.pop(id(result), None)
        return result

    def _follow(self, name: str, result: Tensor, args: Any, kwargs: Any) -> Reduction | None:
        first, other = args[0], args[1] if len(args) > 1 else None
        if name in _LOSSES:
            reduction = reduction_by(name, first, other, kwargs.get)
            self.first_loss = self.first_loss or reduction
            return None if result.dim() else reduction
        if result.dim():
            if name in ("mean", "sum"):  # a later mean would be over classes, say, not over rows
                dims = kwargs.get("dim", kwargs.get("axis", other))
                self._rows_are_gone |= 0 in (dims if isinstance(dims, Sequence) else [dims])
            return None
        if name in ("mean", "sum") and first.dim():
            size = first.numel() if name == "mean" else None
            return None if self._rows_are_gone else Reduction(size)
        own, theirs = self.reduction_of(first), self.reduction_of(other)
        if name in _DIVISIONS:
            return _divided(own, other)
        if name in _ADDITIONS and isinstance(first, Tensor) and isinstance(other, Tensor):
            return _added(own, theirs)
        return None if own and theirs else own or theirs

    @contextmanager
    def outside_of(self, modules: Sequence[nn.Module]) -> Iterator[None]:
        """Watch, but not inside these modules."""
        with _around(modules, lambda: self.__exit__(None, None, None), self.__enter__), self:
            yield

    @contextmanager
    def noting_reductions_in(self, model: nn.Module) -> Iterator[None]:
        """Watch, and set `model_reduces` if a call of the model computes a loss, mean or sum."""
        before: list[Any] = []

        def enter() -> None:
            before[:] = len(self._found), self.first_loss, self._rows_are_gone

        def leave() -> None:
            self.model_reduces |= len(self._found) > before[0] or self.first_loss is not before[1]
            if not self.model_reduces:  # as if it had not been watched
                self._rows_are_gone = before[2]

        with _around([model], enter, leave), self:
            yield


@contextmanager
def _around(
    modules: Sequence[nn.Module], enter: Callable[[], Any], leave: Callable[[], Any]
) -> Iterator[None]:
    """Call `enter` and `leave` around each outermost call of one of the modules."""
    depth = 0

    def before(*_: Any) -> None:
        nonlocal depth
        depth += 1
        if depth == 1:
            enter()

    def after(*_: Any) -> None:
        nonlocal depth
        depth -= 1
        if depth == 0:
            leave()

    hooks = [module.register_forward_pre_hook(before, prepend=True) for module in modules]
    hooks += [module.register_forward_hook(after, always_call=True) for module in modules]
    try:
        yield
    finally:
        for hook in hooks:
            hook.remove()


def _divided(own: Reduction | None, divisor: Any) -> Reduction | None:
    """A sum over a count is a mean. A mean over anything is still a mean over the same."""
    if own is None or (own.size is not None and not own.is_ratio):
        return own
    if isinstance(divisor, Tensor):
        divisor = divisor.detach()
    elif not isinstance(divisor, int | float | np.number):
        return None
    return own._replace(size=divisor if own.size is None else own.size * divisor, is_ratio=True)


def _added(one: Reduction | None, other: Reduction | None) -> Reduction | None:
    """A total goes by its main term. The others are taken for penalties, as on the weights."""
    if one and other and one.size is None and other.size is None:
        return one if one.function else other
    means = [each for each in (one, other) if each and each.size is not None]
    if main := [m for m in means if m.function] or [m for m in means if m.is_ratio]:
        return main[0]._replace(is_ratio=False)
    if not (one and other):
        return None
    first, last = means[0].size, means[-1].size
    is_on_gpu = any(isinstance(size, Tensor) and not size.is_cpu for size in (first, last))
    is_same = first is last if is_on_gpu else first == last  # comparing would make a GPU wait
    return means[0] if is_same else None


class TermWatcher(ReductionWatcher):
    """Also keeps a total's terms apart, since each head of a model may have its own labels."""

    def __init__(self) -> None:
        super().__init__()
        self._terms: dict[int, tuple[Tensor, list[Term]]] = {}

    def terms_of(self, value: Any) -> list[Term]:
        if id(value) in self._terms:
            return self._terms[id(value)][1]
        found = self.reduction_of(value)
        number = value.detach().clone() if isinstance(value, Tensor) else value
        return [(number, found.size if found else None)]

    def __torch_function__(
        self, function: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if torch.compiler.is_compiling():
            return function(*args, **(kwargs or {}))
        name, terms = getattr(function, "__name__", ""), None
        if name in _ARITHMETIC and len(args) == 2 and not kwargs and all(map(_is_number, args)):
            terms = _combined(name, *map(self.terms_of, args))  # first, as it may work in place
        result = super().__torch_function__(function, types, args, kwargs)
        if terms and any(size is not None for _, size in terms):
            self._terms[id(result)] = result, terms
        elif name.endswith("_") and not name.startswith("__get"):  # changed in place
            self._terms.pop(id(result), None)
        return result


def _is_number(value: Any) -> bool:
    return not value.dim() if isinstance(value, Tensor) else isinstance(value, int | float)


def _combined(name: str, left: list[Term], right: list[Term]) -> list[Term] | None:
    """The terms of a sum or a difference, or of a sum that is scaled by a single number."""
    if name in _ADDITIONS:
        left, right = (right, left) if name == "__rsub__" else (left, right)
        return left + [(-value if "sub" in name else value, size) for value, size in right]
    if name in _DIVISIONS:
        return [(v / right[0][0], n) for v, n in left] if len(left) > 1 == len(right) else None
    few, many = sorted((left, right), key=len)
    return [(v * few[0][0], n) for v, n in many] if len(many) > 1 == len(few) else None
