"""CUDA tensors for a CPU-only PyTorch, in the stand-in's memory: `with cuda_tensors(gpu): ...`.

They are plain torch.Tensor objects whose device really is CUDA, so `is_cuda`, `device`, `get_device`, `data_ptr` and
`stride` cost what they do on a GPU, and custom operators dispatch as there. PyTorch's own operators run as its CPU
kernels on the same bytes, on the current stream, and `gpu` counts and records each as a launch, upload or download.
Freed memory is reused on the stream that allocated it.

Not modelled: `torch.cuda.graph` and its private pools (capture a stream through CuPy instead), `record_stream`, pinned
tensors, random numbers on the device, autograd and torch.compile. Allocations and views run Python here and cost
several times what they do on a GPU, so take their time out of any figure.
"""

import contextlib
import ctypes
import math
import threading
from collections import defaultdict
from functools import partial
from pathlib import Path
from unittest import SkipTest, mock

import torch
from cupy_backends.cuda.api import runtime
from torch.utils._pytree import tree_leaves, tree_map_only

from tests.standin import torch_streams
from tests.standin.device import Launch

_CUDA_IN_DLPACK, _DEVICE_OFFSET = 2, 8
_CPU, _CUDA = 0, 1  # c10::DeviceType
_GUARD_METHODS, _GET_DEVICE = 32, 2  # of c10::impl::DeviceGuardImplInterface
_CPU_KEY = torch._C.DispatchKeySet(torch._C.DispatchKey.CPU)
_open_capsule = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


def _on_host(tensor):
    """The same bytes as a CPU tensor. Like a graph, it does not keep them alive."""
    if not tensor.is_cuda:
        return tensor
    storage = tensor.untyped_storage()
    alias = torch._C._construct_storage_from_data_pointer(storage.data_ptr(), torch.device("cpu"), storage.nbytes())
    return torch.empty(0, dtype=tensor.dtype).set_(alias, tensor.storage_offset(), tensor.shape, tensor.stride())


def _index(device):
    return runtime.getDevice() if device.index is None else device.index


class _Operators:
    """What PyTorch's dispatcher calls for the CUDA key."""

    def __init__(self, gpu):
        self.gpu, self.spare, self.lock = gpu, defaultdict(list), threading.Lock()

    def _block(self, size, device):
        """A buffer that returns to the spare ones when its last tensor has gone."""
        spare = self.spare[device, torch_streams.current_handle(device), size]
        with self.lock:
            address = spare.pop() if spare else None
        if address is None:
            self.gpu.count("mallocs")
            address = self.gpu.allocate(size, device)
        block = (ctypes.c_char * size).from_address(address)
        block.lease = _Lease(spare, address)
        return block

    def empty_strided(self, size, stride, dtype=None, device=None, **_):
        dtype, device = dtype or torch.get_default_dtype(), _index(device)
        reach = 1 + sum((length - 1) * step for length, step in zip(size, stride, strict=True)) if all(size) else 1
        block = self._block(-(-reach * dtype.itemsize // 512) * 512, device)
        capsule = torch._C._to_dlpack(torch.frombuffer(block, dtype=dtype).as_strided(size, stride))
        place = (ctypes.c_int32 * 2).from_address(_open_capsule(capsule, b"dltensor") + _DEVICE_OFFSET)
        place[:] = _CUDA_IN_DLPACK, device
        return torch._C._from_dlpack(capsule)

    def empty(self, size, **options):
        return self.empty_strided(size, [math.prod(size[axis + 1 :]) or 1 for axis in range(len(size))], **options)

    def _queue(self, name, kind, device, work):
        stream = torch_streams.current_handle(device)
        self.gpu.count(kind)
        if kind == "launches" and self.gpu.simulates:
            self.gpu.launches.append(Launch(name, device, stream, (1, 1, 1), (1, 1, 1), 0, b""))
        self.gpu.queue(stream, work)

    def _wait(self, device):
        runtime.streamSynchronize(torch_streams.current_handle(device))

    def copy(self, to, source, non_blocking=False):
        device = (to if to.is_cuda else source).get_device()
        kind = "launches" if to.is_cuda and source.is_cuda else "uploads" if to.is_cuda else "downloads"
        is_capturing = runtime.streamIsCapturing(torch_streams.current_handle(device))
        if kind != "launches" and (is_capturing or not non_blocking):  # the host's side is pageable
            self._wait(device)
        self._queue("aten::copy_", kind, device, partial(_on_host(to).copy_, _on_host(source)))
        return to

    def any_other(self, operator, *arguments, **options):
        if operator.is_view:  # their kernels touch no data, and serve every device
            return operator.redispatch(_CPU_KEY, *arguments, **options)
        tensors = [each for each in tree_leaves((arguments, options)) if isinstance(each, torch.Tensor)]
        if len({each.device for each in tensors if each.ndim}) > 1 and "index" not in operator.name():
            raise RuntimeError(f"{operator.name()} expected all tensors to be on the same device")
        device = next(each.device for each in tensors if each.is_cuda)
        aliases = {id(each): _on_host(each) for each in tensors}
        arguments, options = tree_map_only(torch.Tensor, lambda each: aliases[id(each)], (arguments, options))
        if runtime.streamIsCapturing(torch_streams.current_handle(device.index)):
            raise NotImplementedError(f"of PyTorch's operators the stand-in captures only copy_, not {operator.name()}")
        result, originals = operator(*arguments, **options), {id(aliases[id(each)]): each for each in tensors}
        if not any(isinstance(each, torch.Tensor) for each in tree_leaves(result)):  # as of item()
            self.gpu.count("downloads")
            self._wait(device.index)
            return result
        self._queue(operator.name(), "launches", device.index, lambda: None)

        def on_device(host):
            if (original := originals.get(id(host))) is None:
                _on_host(original := self.empty(host.shape, dtype=host.dtype, device=device)).copy_(host)
            elif original.shape != host.shape:
                raise NotImplementedError(f"{operator.name()} resized a tensor, which the stand-in cannot")
            return original

        return tree_map_only(torch.Tensor, on_device, result)


class _Lease:
    def __init__(self, spare, address):
        self.spare, self.address = spare, address

    def __del__(self):
        self.spare.append(self.address)


@contextlib.contextmanager
def _device_guard():
    """PyTorch wants a guard for CUDA before it will index or copy, to learn the current GPU from.

    This is the CPU's guard, which does nothing, with another `getDevice` in a copy of its table of virtual methods.
    """
    c10 = ctypes.CDLL(str(Path(torch.__file__).with_name("lib") / "libc10.so"))
    guards = (ctypes.c_void_p * 2).in_dll(c10, "_ZN3c104impl26device_guard_impl_registryE")
    methods = (ctypes.c_void_p * _GUARD_METHODS)()
    ctypes.memmove(methods, ctypes.c_void_p.from_address(guards[_CPU]), ctypes.sizeof(methods))
    get_device = ctypes.CFUNCTYPE(ctypes.c_uint16)(lambda: _CUDA | runtime.getDevice() << 8)
    methods[_GET_DEVICE] = ctypes.cast(get_device, ctypes.c_void_p)
    guard = ctypes.c_void_p(ctypes.addressof(methods))
    guards[_CUDA] = ctypes.addressof(guard)
    try:
        yield
    finally:
        guards[_CUDA] = None


@contextlib.contextmanager
def cuda_tensors(gpu):
    """Within the block, PyTorch has CUDA tensors and streams on `gpu`."""
    if torch.backends.cuda.is_built():
        raise SkipTest("the stand-in's CUDA tensors need a CPU-only PyTorch")
    operators = _Operators(gpu)
    with contextlib.ExitStack() as stack:
        stack.callback(lambda: [gpu.free(address) for spare in operators.spare.values() for address in spare[:]])
        stack.enter_context(_device_guard())
        for owner, members in torch_streams.replacements(gpu).items():
            stack.enter_context(mock.patch.multiple(owner, create=True, **members))
        aten, every = (stack.enter_context(torch.library._scoped_library(name, "IMPL")) for name in ("aten", "_"))
        aten.impl("empty.memory_format", operators.empty, "CUDA")
        aten.impl("empty_strided", operators.empty_strided, "CUDA")
        aten.impl("copy_", operators.copy, "CUDA")
        every.fallback(operators.any_other, "CUDA")
        yield
