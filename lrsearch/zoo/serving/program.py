"""Saving a model through `torch.export`, and checking that the file computes what it does."""

import dataclasses
import io
import re
import traceback
from collections.abc import Mapping, Sequence
from contextlib import redirect_stderr, suppress
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils import _pytree as pytree

from lrsearch.core.errors import InputError
from lrsearch.zoo.seeding import seeded

Arguments = tuple[tuple[Any, ...], dict[str, Any]]
"""The positional and the keyword arguments of one call of a model."""

_WAY_OUT = (
    "Nothing was written. To export it, keep the values and sizes of tensors out of Python's `if`, "
    "loops and NumPy (torch.where and torch.cond can choose). Or serve it with its own class, and "
    "load the run's best.pt into that."
)


def save_program(model: nn.Module, calls: Sequence[Arguments], path: Path) -> dict[str, Any]:
    """Save the model, and return the shapes and types of its arguments.

    Each size in which the `calls` differ is left free. The first call is the one that is traced,
    so it must not be a batch of one.
    """
    model.register_forward_hook(lambda _, __, output: _plain(output))
    expected = _outputs(model, calls)
    try:
        program = _traced(model, calls)
        # The file holds its example, which may be a part of the user's data.
        program.example_inputs = pytree.tree_map_only(Tensor, torch.zeros_like, calls[0])
        torch.export.save(program, path)
        found = _outputs(torch.export.load(path).module(), calls)
    except OSError:
        raise
    except Exception as error:  # tracing raises whatever the model's code does
        raise InputError(f"The model cannot be exported: {_cause(error)}\n{_WAY_OUT}") from error
    _check_same(found, expected)
    args, kwargs = pytree.tree_map(_described, *calls)
    return {"args": args, "kwargs": kwargs}


def _traced(model: nn.Module, calls: Sequence[Arguments]) -> torch.export.ExportedProgram:
    examples = torch.export.AdditionalInputs()
    for args, kwargs in calls:
        examples.add(args, kwargs)
    trace = partial(torch.export.export, model, *calls[0], dynamic_shapes=examples)
    with redirect_stderr(io.StringIO()):  # torch prints the graph so far when it fails
        try:
            return trace()
        except Exception:
            with suppress(Exception):  # it follows less of Python, but keeps len(batch) free
                return trace(strict=True)
            raise


@torch.enable_grad()  # without, a TransformerEncoder has a fast path that no export can take
@seeded(0)
def _outputs(model: nn.Module, calls: Sequence[Arguments]) -> list[Any]:
    copies = pytree.tree_map_only(Tensor, Tensor.clone, calls)  # a model may change its inputs
    return [model(*args, **kwargs) for args, kwargs in copies]


def _plain(output: Any) -> Any:
    """The output in dicts and tuples, since a class of its own would be needed to load the file."""
    if isinstance(output, Mapping):
        return {key: _plain(value) for key, value in output.items()}
    if dataclasses.is_dataclass(output):
        return _plain(vars(output))
    return tuple(map(_plain, output)) if isinstance(output, tuple | list) else output


def _cause(error: Exception) -> str:
    """The first line of torch's long message, and the line of the model's code that it is about."""
    cause = str(error).strip().partition("\n")[0] or type(error).__name__
    if fixed := re.search(r"L(\S+)\.size\(\)\[(\d+)\].* constant \((\d+)\)", str(error)):
        name, axis, size = re.sub(r"^\['(\w+)'\]", r"\1", fixed[1]), fixed[2], fixed[3]
        cause = f"its code works only if {name}.shape[{axis}] is {size}, and that size varies."
        if axis != "0":
            cause += " If you will always pad to one size, pass such a batch as example=."
    ours = (str(Path(torch.__file__).parent), str(Path(__file__).parents[2]))
    frames = traceback.extract_tb(error.__traceback__)
    theirs = [each for each in frames if each.line and not each.filename.startswith(ours)]
    where = [f"  at {each.filename}:{each.lineno}: {each.line}" for each in theirs[-1:]]
    return "\n".join([cause, *where])


def _check_same(found: Any, expected: Any) -> None:
    def flat(outputs: Any) -> list[Tensor]:
        return [each.flatten() for each in pytree.tree_leaves(outputs) if isinstance(each, Tensor)]

    try:
        torch.testing.assert_close(
            flat(found), flat(expected), rtol=1e-3, atol=1e-4, equal_nan=True
        )
    except AssertionError as error:
        raise InputError(
            "The model cannot be exported: the exported program gives other outputs than the model "
            f"does. That happens if it changes or draws Python values when called.\n{_WAY_OUT}"
        ) from error


def _described(first: Any, *others: Any) -> Any:
    """A tensor's type and shape, with None for a free size. Any other argument stands as it is."""
    if not isinstance(first, Tensor):
        return first
    sizes = zip(first.shape, *(other.shape for other in others), strict=True)
    shape = [each[0] if len(set(each)) == 1 else None for each in sizes]
    return {"shape": shape, "dtype": str(first.dtype).removeprefix("torch.")}
