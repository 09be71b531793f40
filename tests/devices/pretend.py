"""A pretend GPU, so that the code for devices runs on any machine.

    with pretend_gpu(capacity=2**20) as gpu:
        lrsearch.search(...)  # it finds cuda:0
    gpu.peak, gpu.waits

Tensors stay on the CPU and hold real values; their storage is only marked as being on the device.
The device refuses to mix with others, counts bytes and host waits, runs out of memory, has its own
generator, and is dead after a failed assertion. It knows nothing of kernels, streams, workspaces,
fragmentation or time, and it exists only in the thread that made it.
"""

import gc
import traceback
import weakref
from collections import Counter
from contextlib import ExitStack, contextmanager
from types import SimpleNamespace
from unittest import mock

import torch
import torch._dynamo  # optimizers import it when they first step, and it asks about real devices
import torch.utils._device
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

HOST = torch.device("cpu")

_READ_VALUES = {
    *("_local_scalar_dense", "equal", "allclose", "nonzero", "masked_select", "bincount"),
    *("_unique2", "unique_dim", "unique_consecutive"),
}
_ASSERT_ON_DEVICE = {
    *("binary_cross_entropy", "nll_loss_forward", "nll_loss2d_forward", "multinomial"),
    *("embedding", "gather", "index_select"),
}
_METADATA = {
    *("_parse_to", "device", "__set__", "dim", "size", "numel", "element_size", "stride"),
    *("is_floating_point", "is_complex", "is_contiguous", "__len__", "__hash__", "detach"),
}
_RECURRENT = {"lstm", "gru", "rnn_tanh", "rnn_relu"}
_PACKING = {"_pack_padded_sequence", "_pad_packed_sequence"}
_TAKE_HOST_ARGUMENTS = {
    *("__getitem__", "__setitem__", "expand_as", "view_as", "reshape_as", "ctc_loss"),
    *("_has_compatible_shallow_copy_type", "backward", "grad"),
    *_RECURRENT,
    *_PACKING,
}


class PretendGpu:
    """Attributes:
    capacity: The bytes that each device holds. It may be changed at any time.
    peak: The most bytes that were in use on one device.
    waits: How often the host waited, by operation and line of lrsearch. Clear it at will.
    """

    def __init__(self, kind, count, capacity):
        self.kind, self.count, self.capacity, self.current = kind, count, capacity, 0
        self.share_allowed = 1.0
        self.used_on, self.peak = Counter(), 0
        self.waits, self.forbids_waits = Counter(), False
        self.is_dead, self._dropout_seed = False, None
        self.generators = tuple(torch.Generator().manual_seed(7) for _ in range(count))
        self.target = None  # where the torch function that is running puts its results

    @property
    def used(self):
        return sum(self.used_on.values())

    def reset_peak(self, *_):
        self.peak = max(self.used_on.values(), default=0)

    def resolve(self, device):
        device = torch.device(self.kind, device) if type(device) is int else torch.device(device)
        if device.type in ("cpu", "meta"):
            return device
        index = self.current if device.index is None else device.index
        if device.type != self.kind or index >= self.count:
            raise RuntimeError(f"There is no device {device}.")
        return torch.device(self.kind, index)

    def device_of(self, tensor):
        return getattr(_storage(tensor), "pretend_device", HOST)

    def allocate(self, tensor, device):
        if self.kind == "mps" and tensor.dtype == torch.float64:
            raise TypeError("Cannot convert a MPS Tensor to float64 dtype.")
        if (storage := _storage(tensor)) is None or hasattr(storage, "pretend_device"):
            return
        size = storage.nbytes()
        if self.used_on[device] + size > self.capacity * self.share_allowed:
            raise torch.OutOfMemoryError(f"CUDA out of memory. Tried to allocate {size} bytes.")
        storage.pretend_device = device
        weakref.finalize(storage, self.used_on.subtract, {device: size})
        self.used_on[device] += size
        self.peak = max(self.peak, self.used_on[device])

    def wait(self, operation):
        self.check_alive()
        self.waits[operation, _caller()] += 1
        if self.forbids_waits:
            raise RuntimeError(f"called a synchronizing CUDA operation ({operation})")

    def draw_dropout_state(self):
        """cuDNN does so for its RNNs whenever the generator has been seeded."""
        if self._dropout_seed != (seed := self.generators[self.current].initial_seed()):
            self._dropout_seed = seed
            self.wait("cuDNN's dropout state")

    def check_alive(self, *_):
        if self.is_dead:
            raise torch.AcceleratorError("CUDA error: device-side assert triggered")

    @contextmanager
    def setting(self, name, value):
        before = getattr(self, name)
        setattr(self, name, value)
        try:
            yield
        finally:
            setattr(self, name, before)


def _storage(tensor):
    with torch._C.DisableTorchFunction():
        while torch._C._functorch.is_functorch_wrapped_tensor(tensor):
            tensor = torch._C._functorch.get_unwrapped(tensor)
        if tensor.is_sparse:
            tensor = tensor._values()
        return tensor.untyped_storage() if tensor.layout == torch.strided else None


def _tensors(tree):
    found = []
    for item in tree if isinstance(tree, (list, tuple)) else [tree]:
        if isinstance(item, Tensor):
            found.append(item)
        elif isinstance(item, (list, tuple)):
            found += _tensors(item)
    return found


def _caller():
    """The innermost line of lrsearch that is running."""
    for frame, line in traceback.walk_stack(None):
        if frame.f_globals.get("__name__", "").startswith("lrsearch."):
            return f"{frame.f_globals['__name__']}:{line}"
    return None


def _through_fp16(recurrent, args):
    """Autocast gives cuDNN's RNNs fp16, whichever type it was asked for."""

    def widened(each):
        if isinstance(each, list | tuple):
            return [widened(item) for item in each]
        return each.float() if isinstance(each, Tensor) and each.is_floating_point() else each

    with torch.autocast("cpu", enabled=False):
        return tuple(each.half().float() for each in recurrent(*widened(args)))


class _Functions(TorchFunctionMode):
    """Sees the calls that Python code makes: it answers `device`, moves tensors and refuses."""

    def __init__(self, gpu):
        super().__init__()
        self.gpu = gpu

    def __torch_function__(self, function, types, args=(), kwargs=None):
        gpu, kwargs, name = self.gpu, kwargs or {}, getattr(function, "__name__", "")
        if name == "__get__":
            asked = getattr(function.__self__, "__name__", "")
            if asked in ("device", "is_cpu", "is_cuda", "is_mps"):
                device = gpu.device_of(args[0])
                if device != HOST:
                    return device if asked == "device" else asked == f"is_{device.type}"
            return function(*args)
        if name in _METADATA:
            return function(*args, **kwargs)
        if name in ("to", "cpu", "cuda", "type_as"):
            return self._move(name, *args, **kwargs)
        if name == "pin_memory":
            if gpu.device_of(args[0]) != HOST:
                raise RuntimeError("only dense CPU tensors can be pinned")
            return args[0].clone()
        default = torch.utils._device.CURRENT_DEVICE  # its own mode lies below this one
        if default and function in torch.utils._device._device_constructors():
            kwargs = kwargs | {"device": kwargs.get("device") or default}
        tensors = _tensors((*args, *kwargs.values()))
        devices = [gpu.device_of(tensor) for tensor in tensors]
        target = next((device for device in devices if device != HOST), None)
        if kwargs.get("device") is not None:
            wanted = gpu.resolve(kwargs["device"])
            if name in ("as_tensor", "asarray") and tensors:
                return self._move("to", args[0], device=wanted, dtype=kwargs.get("dtype"))
            target = wanted if wanted.type == gpu.kind else None
            kwargs = kwargs | {"device": HOST} if target else kwargs
            if target and name in ("tensor", "as_tensor"):
                gpu.wait("upload")
        elif target:
            self._check(name, args, kwargs, dict(zip(tensors, devices, strict=True)))
        if target is None or name in ("copy_", "_foreach_copy_"):
            return function(*args, **kwargs)
        with gpu.setting("target", target):
            if name == "one_hot":  # only the CPU's version reads the values, to check them
                with gpu.setting("waits", Counter()), gpu.setting("forbids_waits", False):
                    return function(*args, **kwargs)
            if name in _RECURRENT and torch.is_autocast_enabled("cpu"):
                return _through_fp16(function, args)
            result = function(*args, **kwargs)
        if name in ("__deepcopy__", "tensor", "as_tensor"):  # these go past the dispatcher
            gpu.allocate(result, target)
        return (result[0], result[1].clone()) if name in _PACKING else result

    def _check(self, name, args, kwargs, devices):
        gpu = self.gpu
        if name in ("numpy", "__array__"):
            raise TypeError("can't convert a device tensor to numpy. Use Tensor.cpu() first.")
        if name == "binary_cross_entropy" and torch.is_autocast_enabled("cpu"):
            raise RuntimeError("binary_cross_entropy and BCELoss are unsafe to autocast.")
        is_packed = name in _PACKING or (name in _RECURRENT and len(args) == 9)
        sizes = args[1] if is_packed and isinstance(args[1], Tensor) else None
        if sizes is not None and sizes.dtype == torch.int64 and devices[sizes] != HOST:
            raise RuntimeError("'lengths' and 'batch_sizes' should be on the CPU")
        if name in _RECURRENT and any(type(each) is float and each for each in args):
            gpu.draw_dropout_state()
        if name in ("copy_", "_foreach_copy_"):
            gpu.check_alive()
            if HOST in devices.values() and not kwargs.get("non_blocking"):
                gpu.wait("copy")
        elif name == "tolist":
            gpu.wait(name)
        elif name == "__getitem__" and devices[args[0]] == HOST:
            raise RuntimeError("indices should be on the CPU or on the device of the tensor")
        elif name not in _TAKE_HOST_ARGUMENTS:
            found = {d for t, d in devices.items() if d != HOST or t.dim()}
            if len(found) > 1:
                raise RuntimeError(f"Expected all tensors to be on the same device: {name} {found}")

    def _move(self, name, tensor, *args, copy=False, **kwargs):
        gpu = self.gpu
        if name in ("cpu", "cuda"):
            args = (gpu.resolve(args[0] if args and args[0] is not None else name),)
        elif args and isinstance(args[0], Tensor):
            args = (gpu.device_of(args[0]), args[0].dtype, *args[1:])
        device, dtype, non_blocking, layout = torch._C._nn._parse_to(*args, **kwargs)
        source = gpu.device_of(tensor)
        target = source if device is None else gpu.resolve(device)
        if target.type == "meta" or tensor.is_meta:
            return tensor.to(*args, copy=copy, **kwargs)
        if source != target and HOST in (source, target) and not non_blocking:
            gpu.wait("download" if target == HOST else "upload")
        options = {"dtype": dtype, "memory_format": layout or torch.preserve_format}
        with gpu.setting("target", None if target == HOST else target):
            return tensor.to(copy=copy or source != target, **options)


class _Kernels(TorchDispatchMode):
    """Sees each kernel, also in a backward pass: it counts, draws random numbers and asserts."""

    def __init__(self, gpu):
        super().__init__()
        self.gpu = gpu

    @classmethod
    def _should_skip_dynamo(cls):
        return False  # or torch wraps each call, which takes longer than the call

    def __torch_dispatch__(self, kernel, types, args=(), kwargs=None):
        gpu, kwargs = self.gpu, kwargs or {}
        if gpu.target is None or kernel.is_view:
            return kernel(*args, **kwargs)
        gpu.check_alive()
        name, inputs = kernel.overloadpacket.__name__, _tensors((*args, *kwargs.values()))
        is_masked = name == "index" and any(t.dtype == torch.bool for t in inputs[1:])
        if (name in _READ_VALUES or is_masked) and gpu.device_of(inputs[0]) != HOST:
            gpu.wait(name)
        try:
            if torch.Tag.nondeterministic_seeded in kernel.tags and not kwargs.get("generator"):
                with _drawing_from(gpu.generators[gpu.target.index]):
                    result = kernel(*args, **kwargs)
            else:
                result = kernel(*args, **kwargs)
        except (RuntimeError, IndexError):
            gpu.is_dead = name in _ASSERT_ON_DEVICE and gpu.kind == "cuda"
            if not gpu.is_dead:
                raise
            # As on a GPU, the call that failed returns, and a later one reports it.
            with gpu.setting("target", None):
                result = kernel(*map(_harmless, args), **kwargs)
        for tensor in _tensors(result):
            if not any(tensor is given for given in inputs):
                gpu.allocate(tensor, gpu.target)
        return result


def _harmless(argument):
    if not isinstance(argument, Tensor):
        return argument
    return torch.full_like(argument, 0.5 if argument.is_floating_point() else 0)


@contextmanager
def _drawing_from(generator):
    hosts = torch.default_generator.get_state()
    torch.default_generator.set_state(generator.get_state())
    try:
        yield
    finally:
        generator.set_state(torch.default_generator.get_state())
        torch.default_generator.set_state(hosts)


def _module_functions(gpu, capability):
    """What stands in for the functions of `torch.cuda` or `torch.mps`."""

    def index(device=None):
        return gpu.current if device is None else gpu.resolve(device).index

    def used(device=None):
        return gpu.used_on[torch.device(gpu.kind, index(device))]

    def set_state(state, device=None):
        gpu.check_alive()
        gpu.generators[index(device)].set_state(state)

    common = {
        "is_available": lambda: True,
        "device_count": lambda: gpu.count,
        "synchronize": lambda *_: gpu.wait("synchronize"),
        "empty_cache": gpu.check_alive,
        "manual_seed": lambda seed: gpu.generators[gpu.current].manual_seed(seed),
        "get_rng_state": lambda device=None: gpu.generators[index(device)].get_state(),
        "set_rng_state": set_state,
    }
    if gpu.kind == "mps":
        memory = {"recommended_max_memory": lambda: gpu.capacity, "driver_allocated_memory": used}
        return common | memory | {"current_allocated_memory": used}
    return common | {
        "_lazy_init": lambda: None,
        "is_initialized": lambda: True,
        "default_generators": gpu.generators,
        "manual_seed_all": lambda seed: [each.manual_seed(seed) for each in gpu.generators],
        "current_device": lambda: gpu.current,
        "set_device": lambda device: setattr(gpu, "current", index(device)),
        "device": lambda device: gpu.setting("current", index(device)),
        "get_device_name": lambda *_: "a pretend GPU",
        "get_device_capability": lambda *_: capability,
        "get_device_properties": lambda *_: SimpleNamespace(total_memory=gpu.capacity),
        "is_current_stream_capturing": lambda: False,
        "set_sync_debug_mode": lambda mode: setattr(gpu, "forbids_waits", mode == "error"),
        "mem_get_info": lambda device=None: (gpu.capacity - used(device), gpu.capacity),
        "get_per_process_memory_fraction": lambda *_: gpu.share_allowed,
        "set_per_process_memory_fraction": lambda share: setattr(gpu, "share_allowed", share),
        "memory_allocated": used,
        "memory_reserved": used,
        "max_memory_allocated": lambda *_: gpu.peak,
        "max_memory_reserved": lambda *_: gpu.peak,
        "reset_peak_memory_stats": gpu.reset_peak,
    }


@contextmanager
def pretend_gpu(capacity=16 * 2**30, kind="cuda", count=1, capability=(8, 0)):
    """`kind` is "cuda" or "mps". With the capability (7, 0), `precision: auto` means fp16."""
    gpu = PretendGpu(kind, count, capacity)
    begin_autocast, group = torch.autocast.__init__, torch._C._group_tensors_by_device_and_dtype

    def autocast_on_host(self, device_type, *args, **kwargs):
        begin_autocast(self, "cpu" if device_type == kind else device_type, *args, **kwargs)

    def group_by_device(lists, with_indices=False):
        groups = group(lists, with_indices).items()
        return {(gpu.device_of(each[0][0][0]), dtype): each for (_, dtype), each in groups}

    patches = [
        mock.patch.object(torch.cuda, "is_available", lambda: False),
        mock.patch.multiple(getattr(torch, kind), **_module_functions(gpu, capability)),
        mock.patch.object(torch.backends.mps, "is_available", lambda: kind == "mps"),
        mock.patch.object(torch.backends.cudnn, "is_acceptable", lambda _: False),
        mock.patch.object(torch.accelerator, "is_available", lambda: False),
        mock.patch.object(torch.accelerator, "current_accelerator", lambda *_, **__: None),
        mock.patch.object(torch.autocast, "__init__", autocast_on_host),
        mock.patch.object(torch._C, "_group_tensors_by_device_and_dtype", group_by_device),
    ]
    with ExitStack() as stack:
        # Freeing a device's memory runs the garbage collector, which need not scan all of torch.
        if not gc.get_freeze_count():
            gc.freeze()
            stack.callback(gc.unfreeze)
        for context in (*patches, _Kernels(gpu), _Functions(gpu)):
            stack.enter_context(context)
        yield gpu
