"""A GPU for CuPy that is really the simulator, so that the `cuda` back end runs where there is no driver.

CuPy's own code still does whatever needs no driver: arrays' views and strides, the compiler's options and its call to
NVRTC, the typing of kernel arguments, the stream protocol. Only memory, launches, streams and devices are faked, and
anything else fails as CuPy does with no driver.

    with fake_gpu() as gpu: ...                       in Python
    pytest -m gpu --fake-gpu                          the GPU tests
    python -m tests.fake_cupy -m qgen run             a module, or a script, with its arguments
"""

import contextlib
import ctypes
import itertools
import runpy
import sys
import time
import weakref
from dataclasses import dataclass, field
from types import SimpleNamespace
from typing import NamedTuple
from unittest import mock

import cupy
import numpy as np
from cupy._core import _scalar, core
from cupy.cuda import _compiler_cache, compiler, runtime

from qgen import sim, store
from qgen.arrays.view import wrap_memory
from qgen.ir.cards import CARDS
from qgen.ir.dtypes import NAMES
from qgen.ir.target import Target
from qgen.runtime import cuda

_RealStream = cupy.cuda.Stream
_NUMPY_FUNCTIONS = (
    "zeros", "ones", "full", "arange", "zeros_like", "ones_like", "concatenate", "stack", "where", "ascontiguousarray",
    "isnan", "exp",
)  # fmt: skip
_NUMPY_METHODS = (
    "astype", "copy", "fill", "sum", "max", "min", "all", "any", "__add__", "__sub__", "__mul__", "__eq__", "__ne__",
    "__lt__", "__gt__",
)  # fmt: skip


class Launched(NamedTuple):
    entry: str
    device: int
    stream: int


@dataclass
class Gpu:
    """The state of the fake devices, and a record of what was asked of them."""

    target: Target
    count: int
    device: int = 0
    launches: list = field(default_factory=list)
    waits: int = 0  # times that the host waited for a device
    streams: list = field(default_factory=list)  # those entered, the current one last
    captures: dict = field(default_factory=dict)  # by stream
    memory: weakref.WeakValueDictionary = field(default_factory=weakref.WeakValueDictionary)  # by (device, address)

    def wait(self):
        if self.captures:
            raise RuntimeError("cudaErrorStreamCaptureUnsupported: waiting for the device during a capture")
        self.waits += 1

    def enqueue(self, work):
        stream = self.streams[-1].ptr
        if stream in self.captures:
            self.captures[stream].append(work)
        else:
            work()


gpu = None


# ---- Memory


def _on_host(value):
    if isinstance(value, Array):
        return wrap_memory(value.data.ptr, value.shape, value.strides, NAMES[value.dtype], value)
    if isinstance(value, np.ndarray) and value.ndim:
        raise TypeError("Unsupported type <class 'numpy.ndarray'>")
    return type(value)(map(_on_host, value)) if isinstance(value, tuple | list) else value


def _through_numpy(function):
    def call(*args, **options):
        result = function(*_on_host(args), **options)
        return None if result is None else asarray(np.array(result))

    return call


def _indexes_by_array(key):
    return any(isinstance(index, Array | np.ndarray | list) for index in (key if isinstance(key, tuple) else (key,)))


def _host_key(key):
    return tuple(_on_host(i) if isinstance(i, Array) else i for i in (key if isinstance(key, tuple) else (key,)))


class Array(cupy.ndarray):
    """A real CuPy array whose "device" memory is the host's."""

    def get(self):
        gpu.wait()
        return _on_host(self).copy()

    def set(self, host):
        _on_host(self)[...] = host

    def __getitem__(self, key):
        return asarray(_on_host(self)[_host_key(key)]) if _indexes_by_array(key) else super().__getitem__(key)

    def __setitem__(self, key, value):
        if "float8" in self.dtype.name:
            raise TypeError("CuPy has no kernels for float8")
        gpu.enqueue(lambda: _on_host(self).__setitem__(_host_key(key), _on_host(value)))


for _name in _NUMPY_METHODS:
    setattr(Array, _name, _through_numpy(getattr(np.ndarray, _name)))


def empty(shape, dtype=float):
    size = int(np.prod(shape)) * np.dtype(dtype).itemsize
    room = np.empty(size + 512, np.uint8)
    memory = room[-room.ctypes.data % 512 :][:size]
    if size < 2**26:  # larger ones stay lazily mapped
        memory[...] = 0xFF
    gpu.memory[gpu.device, memory.ctypes.data] = memory
    owned = cupy.cuda.UnownedMemory(memory.ctypes.data, size, memory, gpu.device)
    return Array(shape, dtype, cupy.cuda.MemoryPointer(owned, 0))


def asarray(values, dtype=None):
    if isinstance(values, Array):
        return values if dtype is None else values.astype(dtype)
    if gpu.captures:
        raise RuntimeError("a graph would replay this copy from host memory that has been freed")
    host = np.asarray(values, dtype)
    array = empty(host.shape, host.dtype)
    array.set(host)
    return array


# ---- Devices and streams


class Device:
    def __init__(self, device=None):
        self.id = gpu.device if device is None else device
        if not 0 <= self.id < gpu.count:
            raise runtime.CUDARuntimeError(101)
        self.compute_capability = str(gpu.target.capability)
        self.attributes = {
            "MultiProcessorCount": CARDS[gpu.target.arch].sms,
            "MaxSharedMemoryPerBlockOptin": gpu.target.shared_bytes_per_block,
            "L2CacheSize": 2**16,
        }

    def __enter__(self):
        self._previous, gpu.device = gpu.device, self.id
        return self

    def __exit__(self, *failure):
        gpu.device = self._previous

    def synchronize(self):
        gpu.wait()


class Stream:
    _handles = itertools.count(0x1000)

    def __init__(self, null=False, non_blocking=False):
        self.ptr = 0 if null else next(self._handles)

    @classmethod
    def from_external(cls, foreign):
        stream = cls()
        stream.ptr = _RealStream.from_external(foreign).ptr
        return stream

    def __enter__(self):
        gpu.streams.append(self)
        return self

    def __exit__(self, *failure):
        gpu.streams.pop()

    def synchronize(self):
        gpu.wait()

    def begin_capture(self):
        if not self.ptr:
            raise RuntimeError("cannot capture on the default (legacy) stream")
        gpu.captures[self.ptr] = []

    def end_capture(self):
        captured = gpu.captures.pop(self.ptr)
        return SimpleNamespace(launch=lambda stream=None: [work() for work in captured])


class Event:
    def record(self, stream=None):
        self.time = time.perf_counter()

    def synchronize(self):
        gpu.wait()


# ---- Kernels


class _PtxModule(cupy.cuda.function.Module):
    """Takes the place of the driver's module at the end of CuPy's own compile."""

    def load(self, ptx):
        self.ptx = ptx.rstrip(b"\0").decode()

    def _set_mapping(self, mapping):
        pass


class RawModule:
    def __init__(self, *, code, options=()):
        self._code, self._options, self._ptx = code, options, {}

    def compile(self):
        arch = str(gpu.target.capability)
        self._ptx[gpu.device] = core.compile_with_cache(self._code, self._options, arch, False).ptx

    def get_function(self, name):
        if gpu.device not in self._ptx:
            self.compile()
        return RawKernel(self._ptx[gpu.device], name)


def _argument(value):
    """What the driver would copy: CuPy checks no argument against the kernel."""
    if isinstance(value, Array):
        return np.uint64(value.data.ptr)
    if isinstance(value, np.ndarray):
        if value.size != 1:
            raise TypeError("Only numpy.ndarrays of size one can be passed by value")
        return ctypes.string_at(cupy.cuda.function.CNumpyArray(value).ptr, value.itemsize)
    scalar = _scalar.CScalar(value)
    return np.frombuffer(ctypes.string_at(scalar.ptr, scalar.descr.itemsize), scalar.descr)[0]


class RawKernel:
    def __init__(self, ptx, name):
        self._ptx, self._name, self._device = ptx, name, gpu.device
        variables = sim.loader.load(ptx, name).entry.variables
        self.shared_size_bytes = sum(variable.size for variable in variables if variable.space == "shared")
        self.max_dynamic_shared_size_bytes = 48 * 1024 - self.shared_size_bytes

    def __call__(self, grid, block, args, shared_mem=0):
        if not isinstance(grid, tuple) or not isinstance(block, tuple):
            raise TypeError("grid and block must be tuples")
        ceiling = gpu.target.shared_bytes_per_block - self.shared_size_bytes
        if gpu.device != self._device or not shared_mem <= self.max_dynamic_shared_size_bytes <= ceiling:
            raise RuntimeError("CUDA_ERROR_INVALID_VALUE: the wrong device, or more shared memory than was allowed")
        gpu.launches.append(Launched(self._name, gpu.device, gpu.streams[-1].ptr))
        grid, args = [max(size, 1) for size in grid], [_argument(value) for value in args]
        memory = [array for (device, _), array in gpu.memory.items() if device == gpu.device]
        gpu.enqueue(lambda: sim.launch(self._ptx, self._name, grid, block, args, shared_mem, memory=memory))


@contextlib.contextmanager
def fake_gpu(arch="sm_90", count=1):
    """Within the block, CuPy sees `count` GPUs of that architecture."""
    replacements = {
        cupy: {name: _through_numpy(getattr(np, name)) for name in _NUMPY_FUNCTIONS}
        | {"empty": empty, "asarray": asarray, "array": asarray, "asnumpy": Array.get, "RawModule": RawModule},
        cupy.cuda: {
            "Device": Device,
            "Stream": Stream,
            "Event": Event,
            "get_current_stream": lambda device_id=-1: gpu.streams[-1],
            "get_elapsed_time": lambda start, end: 1000 * (end.time - start.time),
        },
        runtime: {
            "getDevice": lambda: gpu.device,
            "getDeviceCount": lambda: count,
            "getDeviceProperties": lambda device: {"name": f"Simulated {arch}".encode()},
            "driverGetVersion": runtime.runtimeGetVersion,
            "deviceSynchronize": lambda: gpu.wait(),
        },
        compiler: {
            "function": SimpleNamespace(Module=_PtxModule),
            "_get_arch_for_options_for_nvrtc": lambda arch: (f"-arch=compute_{arch}", "ptx"),
            "_kernel_cache_backend": _compiler_cache.DiskKernelCacheBackend(str(store.cache_dir() / "fake-gpu")),
        },
        sys.modules[__name__]: {"gpu": Gpu(Target(arch), count, streams=[Stream(null=True)])},
    }
    with contextlib.ExitStack() as stack:
        for owner, attributes in replacements.items():
            stack.enter_context(mock.patch.multiple(owner, **attributes))
        cuda._backend_of.cache_clear()
        stack.callback(cuda._backend_of.cache_clear)
        yield gpu


if __name__ == "__main__":
    is_module = sys.argv[1] == "-m"
    del sys.argv[: 1 + is_module]
    with fake_gpu():
        if is_module:
            runpy.run_module(sys.argv[0], run_name="__main__", alter_sys=True)
        else:
            sys.path.insert(0, sys.argv[0].rpartition("/")[0])
            runpy.run_path(sys.argv[0], run_name="__main__")
