"""A second torch device, `sim`, that lives in host memory and is as strict as a GPU.

It refuses to mix its tensors with the host's, notes every operation for which a host would have to
wait, and runs out of memory. A graph repeats its kernels on the same memory, and a copy to
pinned memory, or on a side stream, arrives only when an event is waited for. It cannot show other
asynchrony, a GPU's rounding, or code that asks for "cuda" by name.

Importing this module makes it torch's accelerator for good, so it needs a process of its own.
`SIMULATED_GB` is the size of its memory, of which others hold `SIMULATED_FOREIGN_GB`. A second card
of that size is `sim:1`.
"""

import collections
import contextlib
import ctypes
import os
import sys
import threading

import torch
from torch.utils import _pytree as pytree
from torch.utils.backend_registration import (
    _DummyBackendModule,
    _setup_privateuseone_for_python_backend,
)

waits = collections.Counter()
"""How often the host has waited for the device, by the file and line that made it."""


class Graph(list):
    """The kernels that ran while it was captured."""

    def replay(self):
        for kernel in self:
            kernel()


class Stream:
    def __init__(self, *_):
        self.copies, self.has_waited = [], False

    def wait_event(self, event):
        self.has_waited = True
        if self is _MAIN_STREAM:
            card.leads.append(card.kernels - event.kernels)
            for target, values in event.uploads:
                target.copy_(values)
            event.uploads = []


_MAIN_STREAM, _thread = Stream(), threading.local()


class Event:
    def record(self):
        if (stream := card.current_stream()) is not _MAIN_STREAM:
            self.uploads, self.kernels = stream.copies, card.kernels
            stream.copies, stream.has_waited = [], False
            return
        self._copies, card.copies = card.copies, []
        self._earlier, card.last_event = card.last_event, self

    def synchronize(self):
        if self._earlier:
            self._earlier.synchronize()
        for target, values in self._copies:
            target.copy_(values)
        self._copies, self._earlier = [], None


class Memory:
    """As on a GPU, memory that was freed stays cached."""

    def __init__(self):
        self.total = float(os.environ.get("SIMULATED_GB", 80)) * 1e9
        self.allocated = self.reserved = self.peak = 0
        self.neighbours = float(os.environ.get("SIMULATED_FOREIGN_GB", 0)) * 1e9
        """Bytes that other processes hold."""

    def take(self, size):
        if self.allocated + size + self.neighbours > self.total:
            raise torch.OutOfMemoryError(f"sim out of memory. Tried to allocate {size} bytes")
        self.allocated += size
        self.reserved, self.peak = (max(n, self.allocated) for n in (self.reserved, self.peak))


class Card(Memory, _DummyBackendModule):
    """What `torch.cuda` is to a GPU."""

    def __init__(self):
        super().__init__()
        self.second = Memory()
        self.kernels = 0
        self.leads = []
        """For each wait for a side stream, the kernels launched since its copies were issued."""
        self.lost = False
        self.capturing = self.last_event = None
        self.copies = []
        """Those to pinned memory since the last event."""

    CUDAGraph, Event, Stream, graph_pool_handle = Graph, Event, Stream, object

    @contextlib.contextmanager
    def graph(self, graph, *_, **__):
        self.capturing = graph
        try:
            yield
        finally:
            self.capturing = None

    def current_stream(self, *_):
        return getattr(_thread, "stream", _MAIN_STREAM)

    @contextlib.contextmanager
    def stream(self, stream):
        _thread.stream = stream
        try:
            yield
        finally:
            del _thread.stream

    def device_count(self):
        """Ray names the GPUs that it gives to a worker in this variable."""
        return len(os.environ.get("CUDA_VISIBLE_DEVICES", "0,1").split(","))

    def empty_cache(self):
        self.reserved = self.allocated

    def mem_get_info(self, *_):
        return int(self.total - self.reserved - self.neighbours), int(self.total)

    def memory_allocated(self, *_):
        return self.allocated

    def memory_reserved(self, *_):
        return self.reserved

    def max_memory_reserved(self, *_):
        return self.peak

    def reset_peak_memory_stats(self, *_):
        self.peak = self.allocated

    def synchronize(self, *_):
        _note_wait()

    def get_device_name(self, *_):
        return "a simulated device"

    def get_amp_supported_dtype(self):
        return [torch.float16, torch.bfloat16]

    def manual_seed(self, _):
        """Its kernels draw from the host's generator."""

    def get_rng_state(self, *_):
        return torch.get_rng_state()

    def set_rng_state(self, *_):
        pass


card = Card()
_setup_privateuseone_for_python_backend("sim", card)
torch.accelerator.synchronize = card.synchronize
DEVICE = torch.device("sim", 0)

_ON_HOST = torch._C.DispatchKeySet(torch._C.DispatchKey.CPU)
_TORCH = os.path.dirname(torch.__file__)
_NEED_VALUES = {
    *("_local_scalar_dense", "equal", "nonzero", "masked_select"),
    *("_unique2", "_linalg_check_errors"),
}
_FUSED = {"convolution", "native_group_norm", "native_layer_norm", "scaled_dot_product_attention"}


class _Block:
    """The host's memory behind a storage of the device, counted for as long as it lives."""

    size = 0

    def __init__(self, storage, index):
        (memory := card.second if index else card).take(storage.nbytes())
        self.storage, self.size, self._card = storage, storage.nbytes(), memory

    def __del__(self):
        if self.size:
            self._card.allocated -= self.size


def _pinning(make):
    def pinning(*args, pin_memory=False, **kwargs):
        tensor = make(*args, **kwargs)
        if pin_memory:
            tensor.zero_().untyped_storage().pinned = True
        return tensor

    return pinning


torch.empty, torch.empty_strided = _pinning(torch.empty), _pinning(torch.empty_strided)


def _is_copy_to_pinned(name, args):
    if name not in ("copy_", "_copy_from") or len(args) < 3 or not args[2]:
        return False
    return hasattr(args[name == "_copy_from"].untyped_storage(), "pinned")


def _note_wait():
    if card.capturing is not None:
        raise RuntimeError("operation not permitted when stream is capturing")
    frame = sys._getframe()
    while frame.f_back and frame.f_code.co_filename.startswith((__file__, _TORCH)):
        frame = frame.f_back
    waits[frame.f_code.co_filename, frame.f_lineno] += 1


def _is_here(value):
    return isinstance(value, torch.Tensor) and value.is_sim


def _as_host(tensor):
    """A tensor of the host over the same memory."""
    if (block := getattr(tensor.untyped_storage(), "block", None)) is None:
        return torch.empty(tensor.shape, dtype=tensor.dtype)
    view = torch.empty(0, dtype=tensor.dtype)
    view.set_(block.storage, tensor.storage_offset(), tensor.shape, tensor.stride())
    return view.conj() if tensor.is_conj() else view


def _empty_on_the_second_card(dtype):
    """Torch makes tensors of such a device only for its first card, unless DLPack names another."""
    capsule = torch.utils.dlpack.to_dlpack(torch.empty(1, dtype=dtype))
    pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)
    address = pointer(("PyCapsule_GetPointer", ctypes.pythonapi))(capsule, b"dltensor")
    (ctypes.c_int32 * 2).from_address(address + 8)[:] = 12, 1
    return torch.utils.dlpack.from_dlpack(capsule)


def _as_device(host, index, tensor=None):
    block = _Block(host.untyped_storage(), index)
    storage = torch._C._construct_storage_from_data_pointer(
        block.storage.data_ptr(), torch.device("sim", index), block.size
    )
    storage.block = block
    if tensor is None and index:
        tensor = _empty_on_the_second_card(host.dtype)
    elif tensor is None:
        tensor = torch._C._acc.create_empty_tensor((0,), host.dtype)
    layout = host.storage_offset(), host.shape, host.stride()
    torch.ops.aten.set_.source_Storage_storage_offset.redispatch(_ON_HOST, tensor, storage, *layout)
    return tensor


def _judge(name, args, kwargs):
    """Raise where a GPU would, and note a wait where its host would wait. Give the card's index."""
    if card.lost:
        raise RuntimeError("CUDA error: unknown error")
    values = pytree.tree_leaves((args, kwargs))
    cards = {value.device.index for value in values if _is_here(value)}
    if len(cards) > 1 and name not in ("copy_", "_copy_from"):
        raise RuntimeError(f"Expected all tensors to be on the same device, in {name}")
    if name in ("copy_", "_copy_from"):
        target, source = args[:2] if name == "copy_" else args[1::-1]
        non_blocking = args[2] if len(args) > 2 else kwargs.get("non_blocking")
        if target.is_sim != source.is_sim and not (target.is_sim and non_blocking):
            _note_wait()
    elif name in ("index", "index_put_", "_index_put_impl_"):
        indices = [index for index in args[1] if index is not None]
        if not args[0].is_sim and any(index.is_sim and index.ndim for index in indices):
            raise RuntimeError("indices should be on the cpu, as the indexed tensor is")
        if any(index.dtype == torch.bool or not index.is_sim for index in indices):
            _note_wait()
    elif any(torch.is_tensor(value) and value.ndim and not value.is_sim for value in values):
        raise RuntimeError(f"Expected all tensors to be on the same device, in {name}")
    if any(isinstance(value, torch.Generator) for value in values):
        raise RuntimeError("Expected a 'sim' device type for generator but found 'cpu'")
    if name in _NEED_VALUES:
        _note_wait()
    card.kernels += not name.startswith("empty")
    named = next((value for value in values if isinstance(value, torch.device)), None)
    return (named.index or 0) if named else min(cards, default=0)


def _upload_later(stream, target, source):
    """Until it arrives, the memory holds NaN."""
    if not stream.has_waited:
        raise RuntimeError("a side stream writes to memory that earlier kernels may still read")
    _as_host(target).untyped_storage().fill_(255)
    stream.copies.append((_as_host(target), source))
    return target


def _kernel(operator, name):
    def run(*args, **kwargs):
        if _is_copy_to_pinned(name, args):
            target, source = args[:2] if name == "copy_" else args[1::-1]
            card.copies.append((target, _as_host(source).clone()))
            return target
        if name in ("copy_", "_copy_from") and card.current_stream() is not _MAIN_STREAM:
            target, source = args[:2] if name == "copy_" else args[1::-1]
            return _upload_later(card.current_stream(), target, source)
        index = _judge(name, args, kwargs)
        originals = {}

        def to_host(value):
            if isinstance(value, list | tuple):
                return [to_host(item) for item in value]
            if not isinstance(value, torch.Tensor):
                return torch.device("cpu") if isinstance(value, torch.device) else value
            host = _as_host(value) if value.is_sim else value
            originals[id(host)] = value
            return host

        def to_device(host):
            if (original := originals.get(id(host))) is None:
                return _as_device(host, index)
            resized = original.shape != host.shape or original.data_ptr() != host.data_ptr()
            return _as_device(host, index, original) if original.is_sim and resized else original

        try:
            given, named = to_host(args), {key: to_host(value) for key, value in kwargs.items()}
            if name == "_copy_from":
                _launch(torch.Tensor.copy_, given[1::-1], {})
                return args[1]
            result = _launch(operator, given, named)
            if isinstance(result, torch.Tensor):
                return to_device(result)
            return pytree.tree_map_only(torch.Tensor, to_device, result)
        finally:
            # `to_host` refers to itself, so this would keep its tensors until a collection.
            originals.clear()

    return run


def _launch(operator, args, kwargs):
    result = operator(*args, **kwargs)

    def again():
        pairs = zip(*map(pytree.tree_leaves, (result, operator(*args, **kwargs))), strict=True)
        for first, later in pairs:
            if torch.is_tensor(first) and first is not later:
                first.copy_(later)

    if card.capturing is not None:
        card.capturing.append(again)
    return result


def _view(operator):
    return lambda *args, **kwargs: operator.redispatch(_ON_HOST, *args, **kwargs)


def _register(library):
    """Every operator that the CPU has a kernel for runs that kernel."""
    has = torch._C._dispatch_has_kernel_for_dispatch_key
    for full in torch._C._dispatch_get_all_op_names():
        space, _, rest = full.partition("::")
        name, _, overload = rest.partition(".")
        own = has(full, "CPU") and not has(full, "CompositeImplicitAutograd")
        if space == "aten" and (own or name in {*_FUSED, "_copy_from"}):
            operator = getattr(getattr(torch.ops.aten, name), overload or "default")
            plain = operator.is_view or name == "set_"
            library.impl(
                operator, _view(operator) if plain else _kernel(operator, name), "PrivateUse1"
            )


_library = torch.library.Library("aten", "IMPL")
_register(_library)
