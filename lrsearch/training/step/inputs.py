"""Handing a batch to a model: which entry is the target, and which argument gets which input."""

import inspect
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

from torch import Tensor, nn

from lrsearch.core.errors import InputError
from lrsearch.task import Task
from lrsearch.training.job import Job
from lrsearch.training.nested import SEQUENCES

_INPUTS = ("x", "input", "inputs", "image", "images", "features", "data")
TARGETS = ("y", "target", "targets", "label", "labels")
_WRONG_ARGUMENT = (TypeError, AttributeError, IndexError, KeyError)
_HOW = "give a function that calls the model: step=fn(model, batch)"

Path = tuple[Any, ...]
"""The keys and indices that lead to an entry of a batch."""


@dataclass(frozen=True)
class Call:
    """One way to call a model. A list of paths among the `arguments` stands for a dict of them."""

    target: Path
    arguments: tuple[Path | list[Path], ...]
    keywords: tuple[Path, ...] = ()

    def __call__(self, model: Callable[..., Any], batch: Any) -> tuple[Any, Any]:
        """The predictions and the targets."""
        targets = _at(batch, self.target)
        arguments = [_at(batch, each) for each in self.arguments]
        keywords = _at(batch, list(self.keywords)) if self.keywords else {}
        return model(*arguments, **keywords), targets

    def unused(self, batch: Any, path: Path = ()) -> Iterator[Path]:
        used = [self.target, *self.keywords]
        used += [p for each in self.arguments for p in (each if isinstance(each, list) else [each])]
        if not any(each[: len(path)] == path for each in used):
            yield path
        elif path not in used:
            entry = _at(batch, path)
            for key in entry if isinstance(entry, Mapping) else range(len(entry)):
                yield from self.unused(batch, (*path, key))


@dataclass(frozen=True)
class _Signature:
    """`names` are in order, and the first `required` have no default.

    Those that are `optional` have the default None.
    """

    names: tuple[str, ...]
    required: int
    optional: frozenset[str]
    takes_more: bool
    takes_keywords: bool


class ModelCaller:
    """Finds out, once for each shape of batch, how the model takes it.

    A batch that can be read in two ways is refused, since the wrong one may train without error.
    """

    def __init__(self, task: Task, job: Job) -> None:
        self._task, self._job = task, job

    def __call__(self, model: Callable[..., Any], batch: Any) -> tuple[Any, Any]:
        """The predictions and the targets."""
        shape = (type(self._task.model).__name__, _shape_of(batch))
        if call := self._job.model_calls.get(shape):
            return call(model, batch)
        errors, signature = [], _signature(self._task.model)
        for call in _calls(batch, signature):
            try:
                result = call(model, batch)
            except _WRONG_ARGUMENT as error:
                errors.append(error)
                continue
            self._refuse_lost_inputs(call, batch, signature)
            self._job.model_calls[shape] = call
            self._name_unused(call, batch)
            return result
        if "forward()" in str(errors[0]) and " argument" in str(errors[0]):
            message = f"The batch does not fit the model: {errors[0]}. Rename its keys, or {_HOW}."
            raise InputError(message) from errors[0]
        if isinstance(batch, Mapping):
            errors[0].add_note(f"If the model should get other entries of the batch, {_HOW}.")
        raise errors[0]

    def _refuse_lost_inputs(self, call: Call, batch: Any, signature: _Signature) -> None:
        """A leftover tensor may be meant for an argument that was left out, as a mask is."""
        if getattr(self._task, "data_digest", None):  # built-in data is (x, y, *extras)
            return
        given = {*signature.names[: len(call.arguments)], *(path[-1] for path in call.keywords)}
        free = sorted(signature.optional - given - {*TARGETS})
        free += ["**kwargs"] if signature.takes_keywords else []
        lost = [path for path in call.unused(batch) if _is_bare_tensor(batch, path)]
        if free and lost:
            raise InputError(
                f"It is unclear what {_named(lost)} is for: the loss would get "
                f"{_named([call.target])} as its target, and the model nothing as {free[0]}. Make "
                "the batch a dict with the names that forward takes, with anything else under "
                f"'extras', or {_HOW}."
            )

    def _name_unused(self, call: Call, batch: Any) -> None:
        unused = [path for path in call.unused(batch) if path[0] != "extras"]
        if self._task.callbacks:  # a tuple's later entries are for them
            unused = [path for path in unused if isinstance(path[0], str) or path[0] < 2]
        if unused:
            self._job.warn(f"The model is not given {_named(unused)}. If it needs that, {_HOW}.")


def optional_target(model: nn.Module) -> str | None:
    """The name of an argument of `forward` that could take the target, and need not."""
    return next((name for name in TARGETS if name in _signature(model).optional), None)


def _is_bare_tensor(batch: Any, path: Path) -> bool:
    """Whether an entry is a tensor that is not marked as an extra, by that key or by a dict."""
    is_extra = path[0] == "extras" or (path[0] == 2 and len(path) > 1)
    return not is_extra and isinstance(_at(batch, path), Tensor)


def _named(paths: list[Path]) -> str:
    return ", ".join("batch" + "".join(f"[{key!r}]" for key in path) for path in paths)


def _at(batch: Any, path: Path | list[Path]) -> Any:
    if isinstance(path, list):
        return {each[-1]: _at(batch, each) for each in path}
    for key in path:
        batch = batch[key]
    return batch


def _shape_of(batch: Any, depth: int = 2) -> Any:
    """The keys and lengths of the two outer levels of containers. This runs in every step."""
    if isinstance(batch, Tensor) or not depth:
        return None
    if isinstance(batch, SEQUENCES):
        return tuple([_shape_of(item, depth - 1) for item in batch]) if depth > 1 else len(batch)
    if isinstance(batch, Mapping):
        return tuple([(key, _shape_of(item, depth - 1)) for key, item in batch.items()])
    return None


def _signature(model: nn.Module) -> _Signature:
    """What `forward` takes. A wrapper's `forward(*args, **kwargs)` takes what its model does."""
    try:
        parameters = list(inspect.signature(model.forward).parameters.values())
    except ValueError:  # TorchScript
        return _Signature((), 0, frozenset(), True, False)
    kinds = {parameter.kind for parameter in parameters}
    named = [p for p in parameters if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)]
    takes_more = inspect.Parameter.VAR_POSITIONAL in kinds
    if takes_more and not named:
        inner = [_signature(child) for child in model.children()]
        if several := [each for each in inner if len(each.names) + each.takes_keywords > 1]:
            return max(several, key=lambda each: len(each.names) + each.takes_keywords)
    required = sum(p.default is p.empty for p in named)
    names = tuple(p.name for p in sorted(named, key=lambda p: p.default is not p.empty))
    optional = frozenset(p.name for p in named if p.default is None)
    return _Signature(names, required, optional, takes_more, inspect.Parameter.VAR_KEYWORD in kinds)


def _calls(batch: Any, signature: _Signature) -> Iterator[Call]:
    """The ways to call the model that could be meant, the likeliest first."""
    if isinstance(batch, SEQUENCES) and len(batch) >= 2:
        for call in _with_inputs(batch, (0,), (1,), signature):
            yield _with_extras(call, batch, (2,) if len(batch) == 3 else None, signature)
        if 1 < signature.required == len(batch) - 1:  # (a, b, y) for forward(a, b)
            yield Call((len(batch) - 1,), tuple((index,) for index in range(len(batch) - 1)))
    elif isinstance(batch, Mapping) and (target := _target_key(batch, signature)):
        rest = [(key,) for key in batch if key not in (target, "extras")]
        if len(rest) == 1 and rest[0][0] not in signature.names[1:] and signature.required < 2:
            calls = [*_with_inputs(batch, rest[0], (target,), signature)]
            calls += _by_name(batch, rest, (target,), signature)
        else:
            calls = [*_by_name(batch, rest, (target,), signature)]
        for call in [*calls, Call((target,), (rest,))]:
            yield _with_extras(call, batch, ("extras",) if "extras" in batch else None, signature)
    else:
        found = f"the keys {list(batch)}" if isinstance(batch, Mapping) else type(batch).__name__
        raise InputError(
            "A batch should be (x, y), (x, y, extras) or a dict with one of "
            f"{', '.join(TARGETS)}; this one is {found}. For anything else, give a function: "
            "step=fn(model, batch)."
        )


def _target_key(batch: Mapping[Any, Any], signature: _Signature) -> str | None:
    """The target's key. Of several, only tensors that `forward` does not take count."""
    found = [key for key in TARGETS if key in batch]
    left = [key for key in found if isinstance(batch[key], Tensor) and key not in signature.names]
    if len(left or found) > 1:
        raise InputError(
            f"A batch has {' and '.join(map(repr, left or found))}, and either could be the "
            f"target. Rename one, or {_HOW}."
        )
    return next(iter(left or found), None)


def _with_inputs(batch: Any, path: Path, target: Path, signature: _Signature) -> Iterator[Call]:
    """Calls with the one entry that holds all inputs, whole or unpacked."""
    inputs, whole = _at(batch, path), [Call(target, (path,))]
    if isinstance(inputs, Mapping):
        named = list(_by_name(batch, [(*path, key) for key in inputs], target, signature))
        is_named = inputs.keys() & signature.names and inputs.keys() >= {*signature.names[:1]}
        yield from named + whole if is_named or signature.required != 1 else whole + named
    elif isinstance(inputs, SEQUENCES):
        unpacked = [Call(target, tuple((*path, index) for index in range(len(inputs))))]
        fits = len(inputs) <= len(signature.names) or signature.takes_more
        yield from unpacked if signature.required > 1 else whole + unpacked * fits
    else:
        yield from whole


def _by_name(batch: Any, paths: list[Path], target: Path, signature: _Signature) -> Iterator[Call]:
    """Calls that pass a dict's entries as keywords, but perhaps for the first argument."""
    names = signature.names
    named = [path for path in paths if path[-1] in names]
    others = [path for path in paths if path not in named]
    if target[-1] in names[: signature.required]:  # as a margin head needs its labels
        named.append(target)

    def call(*first: Path) -> Call:
        more = [p for p in others if p not in first and isinstance(p[-1], str)]
        return Call(target, first, (*named, *more * signature.takes_keywords))

    if (not names and signature.takes_keywords) or any(p[-1] in names[:1] for p in named):
        yield call()
    if not any(path[-1] in names[:1] for path in named):
        tensors = [path for path in others if isinstance(_at(batch, path), Tensor)]
        firsts = [path for path in others if path[-1] in _INPUTS]
        if not firsts and named and not signature.required:
            yield call()
        if not firsts and (named or not signature.required):
            firsts = tensors
        if len(firsts := [path for path in firsts if path in tensors] or firsts) == 1:
            yield call(*firsts)


def _with_extras(call: Call, batch: Any, path: Path | None, signature: _Signature) -> Call:
    """Extras are for callbacks, but one that `forward` names is meant for it too."""
    extras = _at(batch, path) if path else None
    if not (path and isinstance(extras, Mapping)):
        return call
    free = set(signature.names[len(call.arguments) :]) - {each[-1] for each in call.keywords}
    return replace(call, keywords=(*call.keywords, *((*path, k) for k in extras if k in free)))
