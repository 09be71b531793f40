"""What some hooks have changed in a module, as plain data that can be written back."""

from collections.abc import Mapping
from typing import Any

from torch import nn

from lrsearch.training.nested import copied, is_equal, to_host
from lrsearch.training.state import ExtraState

Values = dict[str, Any]
"""The "weights" by name, and the "buffers" and "attributes" by module."""


def read_values(parameters: Mapping[str, nn.Parameter], extra: ExtraState) -> Values:
    captured = copied(extra.capture())
    return {part: captured[part] for part in ("buffers", "attributes")} | {
        "weights": to_host(dict(parameters))
    }


def write_values(values: Values, parameters: Mapping[str, nn.Parameter], extra: ExtraState) -> None:
    for name, value in values["weights"].items():
        parameters[name].detach().copy_(value)
    extra.restore_buffers(values | {"transient": ()})
    extra.restore_attributes(values)


def differing(values: Values, others: Values) -> Values:
    """The weights and modules of `values` that are different in `others`."""
    return {
        part: {n: v for n, v in own.items() if not is_equal(v, others[part].get(n))}
        for part, own in values.items()
    }


def to_undo(before: Values, after: Values, module: nn.Module) -> Values:
    """What leads from `after` back to `before`. Lists and metrics only collect, and are spared."""
    attributes = {}
    for name, (kind, own) in before["attributes"].items():
        if not hasattr(module.get_submodule(name), "metric_state"):
            kept = {k: v for k, v in own.items() if not (isinstance(v, tuple) and v[0] == "list")}
            attributes[name] = kind, after["attributes"][name][1] | kept
    return differing(before | {"attributes": attributes}, after)
