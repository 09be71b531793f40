"""Frozen weights, which exist once on the device for as long as nothing changes them.

Each replica has its own `Parameter` objects over the one memory. So a branch that unfreezes one can
take a copy before its optimizer steps. Any other change is found afterwards by `check`, and then
the branches have to be trained again from their snapshots.
"""

import copy
from collections.abc import Collection, Iterable, Mapping

import torch
from torch import Tensor, nn

from lrsearch.training.state.copying import alias_of

_COLUMNS = 251
"""A checksum sums words in this many columns. A prime, so that moving rows changes it too."""


class SharedWeightsChangedError(Exception):
    """Branches have seen each other's changes. Replicas made from now on have their own copies."""


class SharedWeights:
    """The `originals` are on the host. Those `on_device` come from the first replica."""

    def __init__(self, model: nn.Module, frozen: Collection[str]) -> None:
        self.originals = _named(model, frozen)
        self.on_device: dict[str, nn.Parameter] = {}
        self.copied: set[str] = set()
        self._names = set(frozen)
        self._checksums: dict[str, Tensor] = {}

    def adopt(self, model: nn.Module) -> None:
        if not self.on_device:
            self.on_device = {n: alias_of(p) for n, p in _named(model, self._names).items()}
            self._checksums = _checksums(self.on_device)

    def check(self, users: Iterable["SharedParameters"]) -> None:
        """Raise if a shared weight has been written to. This waits for the device."""
        now = _checksums(self.on_device)  # a write through `.data` leaves no other trace
        changed = {name for name, then in self._checksums.items() if not then.equal(now[name])}
        if changed := changed.union(*(user.written() for user in users)):
            # Code that edits one layer after another must not cause a repeat for each.
            is_first = len(self._names) == len(self.originals)
            self._names = self._names - changed if is_first else set()
            raise SharedWeightsChangedError(min(changed))

    def stop_sharing_the_copied(self) -> bool:
        """Give up the weights that branches have unfrozen. Returns whether there were any."""
        copied, self._names = self._names & self.copied, self._names - self.copied
        return bool(copied)

    def close(self) -> None:
        self.on_device, self._checksums = {}, {}


class SharedParameters:
    """One replica's frozen parameters. Those `in_use` are shared now; of the rest it has copies."""

    def __init__(self, model: nn.Module, weights: SharedWeights) -> None:
        self._weights, self._all = weights, _named(model, weights.originals)
        self._share_all()

    def reset(self, saved: Collection[str]) -> None:
        """Go back to the original values, with copies of those that are about to be loaded."""
        self._share_all()
        for name, parameter in self._all.items():
            parameter.requires_grad_(False)
            if name not in saved and name not in self.in_use:
                parameter.detach().copy_(self._weights.originals[name])
        self._copy([name for name in self.in_use if name in saved])

    def copy_unfrozen(self) -> bool:
        """Returns whether there were any."""
        names = [name for name, parameter in self.in_use.items() if parameter.requires_grad]
        return bool(names) and self._copy(names)

    def written(self) -> set[str]:
        """Those that were assigned to or changed in place, even if they have been put back."""
        return {name for name, p in self.in_use.items() if _trace(p) != self._traces[name]}

    def _share_all(self) -> None:
        self.in_use = {name: self._all[name] for name in self._weights.on_device}
        for name, parameter in self.in_use.items():
            if parameter is not (shared := self._weights.on_device[name]):
                parameter.data = shared.data
        self._traces = {name: _trace(parameter) for name, parameter in self.in_use.items()}

    def _copy(self, names: Collection[str]) -> bool:
        """Parameters over one storage are copied together, so that they stay tied."""
        shared, written = self._weights.on_device, self.written()  # those are left for `check`
        own = {n: p for n, p in self.in_use.items() if p is not shared[n] and n not in written}
        storages = {_storage(own[name]) for name in names if name in own}
        taken = {name: p for name, p in own.items() if _storage(p) in storages}
        for name, data in copy.deepcopy({name: p.data for name, p in taken.items()}).items():
            self.in_use.pop(name).data = data
        self._weights.copied |= taken.keys()
        return bool(taken)


def _named(model: nn.Module, names: Collection[str]) -> dict[str, nn.Parameter]:
    return {n: p for n, p in model.named_parameters(remove_duplicate=False) if n in names}


def _is_plain(parameter: Tensor) -> bool:
    """Whether its memory can be read as bytes, as that of a sparse or wrapped tensor cannot."""
    data = parameter.data
    return type(data) is Tensor and data.layout == torch.strided and not data.is_quantized


def _storage(parameter: Tensor) -> int:
    return parameter.untyped_storage().data_ptr()


def _trace(parameter: Tensor) -> tuple[int, int]:
    """Autograd's count of changes in place, which has no public name, and the address."""
    return parameter._version, parameter.data_ptr() if _is_plain(parameter) else 0


def _checksums(parameters: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Each reads its tensor once, on the device. They come to the host together."""
    sums = {name: _checksum(p.data) for name, p in parameters.items() if _is_plain(p)}
    if not sums:
        return {}
    parts = torch.cat(list(sums.values())).cpu().split([len(each) for each in sums.values()])
    return dict(zip(sums, parts, strict=True))


def _checksum(tensor: Tensor) -> Tensor:
    """Words are summed thirty times as fast as bytes. Bytes outside whole rows are kept whole."""
    raw = tensor.contiguous().view(-1).view(torch.uint8)
    start = min(len(raw), -raw.storage_offset() % 8)
    end = len(raw) - (len(raw) - start) % (8 * _COLUMNS)
    head, rows, tail = raw.tensor_split([start, end])
    if not len(rows):
        return raw.clone()
    sums = rows.view(torch.int64).view(-1, _COLUMNS).sum(0)
    return torch.cat([head, sums.view(torch.uint8), tail])
