"""Recurrent layers on cuDNN, which wants flat weights and keeps its own state for dropout.

cuDNN builds that state anew, and makes the host wait, whenever the GPU's generator has been seeded,
as it is before every step. No snapshot could hold it either. So a stack of layers runs one layer
at a time, with torch's ordinary dropout between them.
"""

from typing import Any

import torch
from torch import nn
from torch.nn import functional
from torch.nn.utils.rnn import PackedSequence

_OWN_OPTIONS: dict[Any, list[str]] = {nn.LSTM: ["proj_size"], nn.RNN: ["nonlinearity"], nn.GRU: []}


def ready_for_cudnn(model: nn.Module) -> None:
    for module in model.modules():
        if isinstance(module, nn.RNNBase):
            if module.dropout and module.num_layers > 1 and _is_ordinary(module):
                split = _LayerByLayer(module)
                vars(module).update(forward=split, flatten_parameters=split.flatten_parameters)
            module.flatten_parameters()


def _is_ordinary(rnn: nn.RNNBase) -> bool:
    """Another `forward` must run as written, and so must weight dropout and weight norm."""
    own = vars(rnn).get("forward")
    weights = [weight for layer in rnn.all_weights for weight in layer]
    return (
        type(rnn).forward in (kind.forward for kind in _OWN_OPTIONS)
        and (own is None or isinstance(own, _LayerByLayer))
        and list(map(id, weights)) == list(map(id, rnn.parameters()))
    )


class _LayerByLayer:
    """The `forward` of a stack of layers, through single layers that share its parameters."""

    def __init__(self, rnn: Any) -> None:
        kind = next(kind for kind in _OWN_OPTIONS if isinstance(rnn, kind))
        names = ["hidden_size", "bias", "batch_first", "bidirectional", *_OWN_OPTIONS[kind]]
        options = {name: getattr(rnn, name) for name in names}
        self._rnn, self._layers = rnn, list[Any]()
        for index in range(rnn.num_layers):
            inputs = getattr(rnn, f"weight_ih_l{index}").shape[1]
            self._layers.append(layer := kind(inputs, device="meta", **options))
            for name in dict(layer.named_parameters()):
                setattr(layer, name, getattr(rnn, name.replace("_l0", f"_l{index}")))

    def flatten_parameters(self) -> None:
        for layer in self._layers:
            layer.flatten_parameters()

    def __call__(self, input: Any, hx: Any = None) -> tuple[Any, Any]:
        rnn, count, ends = self._rnn, len(self._layers), list[Any]()
        if hx is None:
            starts: Any = [None] * count
        elif isinstance(rnn, nn.LSTM):
            starts = zip(*(part.chunk(count) for part in hx), strict=True)
        else:
            starts = hx.chunk(count)
        for layer, start in zip(self._layers, starts, strict=True):
            layer.training = rnn.training
            input, end = layer(self._dropped(input) if ends else input, start)
            ends.append(end)
        if isinstance(rnn, nn.LSTM):
            return input, tuple(torch.cat(parts) for parts in zip(*ends, strict=True))
        return input, torch.cat(ends)

    def _dropped(self, values: Any) -> Any:
        if isinstance(values, PackedSequence):
            return PackedSequence(self._dropped(values.data), *values[1:])
        return functional.dropout(values, self._rnn.dropout, self._rnn.training)
