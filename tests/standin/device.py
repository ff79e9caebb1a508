"""What the stand-in's GPUs do. Methods in camel case answer the CUDA calls of those names, which runtime.c hands on."""

import ctypes
import itertools
import threading
import time
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple

from cupy_backends.cuda.api import driver, runtime

from qgen.errors import SimulationError
from qgen.ir.cards import CARDS
from qgen.ir.target import Target
from tests.standin import hooks, kernels, memory

# CUDA's error codes. The driver's and the runtime's agree.
INVALID_VALUE, OUT_OF_MEMORY, NO_DRIVER, INVALID_DEVICE = 1, 2, 35, 101
INVALID_HANDLE, ILLEGAL_STATE = 400, 401
CAPTURE_UNSUPPORTED, CAPTURE_INVALIDATED, CAPTURE_IMPLICIT, CAPTURED_EVENT = 900, 901, 906, 907
LEGACY_STREAMS = (0, 1)
MEMORY_BYTES = 80 << 30
_handles = itertools.count(0x1000, 16)


class Launch(NamedTuple):
    entry: str
    device: int
    stream: int
    grid: tuple[int, int, int]
    block: tuple[int, int, int]
    shared_bytes: int
    parameters: bytes  # those of all its arguments, end to end


@dataclass(eq=False)
class Capture:
    work: list = field(default_factory=list)
    is_valid: bool = True


class DriverError(RuntimeError):
    """CuPy's own CUDADriverError needs the driver to spell its message."""


class NoDriver:
    """CUDA outside any `gpu` block: each call fails, except those that let go of what an earlier block gave out."""

    def __getattr__(self, name):
        raise runtime.CUDARuntimeError(NO_DRIVER)

    def driverGetVersion(self):
        return 0

    def free(self, address):
        if address:
            allocation = memory.release(address)
            allocation.owner.held -= allocation.bytes.size

    def freeHost(self, address):
        memory.release(address)

    def moduleUnload(self, module):
        kernels.unload(module)

    def streamDestroy(self, handle):
        pass

    graphDestroy = graphExecDestroy = streamDestroy


class Gpu:
    """One or more GPUs of one architecture, with a record of what was asked of them. Work is done as it is queued."""

    def __init__(self, arch, devices, sms, simulates):
        self.target, self.devices, self.sms = Target(arch), devices, sms or CARDS[arch].sms
        self.name = f"Simulated {arch}"
        self.launches = []
        self.held = self.peak = 0  # bytes of device memory
        self.error = None  # the first of any queued work. As on a GPU, it never clears
        self._streams, self._captures, self._events, self._graphs = {}, {}, {}, {}
        self._running = threading.RLock()
        self._simulates = simulates

    @property
    def simulates(self):
        """While it is false, launches are counted and dropped."""
        return self._simulates

    @simulates.setter
    def simulates(self, value):
        self._simulates = value
        self._tell_c()

    @property
    def selected(self):
        """The GPUs that cudaSetDevice has been called for. Set it to an empty set to start again."""
        return {number for number in range(self.devices) if hooks.variable("selected").value >> number & 1}

    @selected.setter
    def selected(self, numbers):
        hooks.variable("selected").value = sum(1 << number for number in numbers)

    def take(self):
        """The counts that are not zero, since the last call. A captured call counts once, and a graph as a replay."""
        counts = hooks.variable("counts", ctypes.c_long * len(hooks.KINDS))
        found = {kind: count for kind, count in zip(hooks.KINDS, counts, strict=True) if count}
        counts[:] = [0] * len(counts)
        return found

    def count(self, kind):
        """For work that does not pass through runtime.c."""
        hooks.variable("counts", ctypes.c_long * len(hooks.KINDS))[hooks.KINDS.index(kind)] += 1

    def raise_any_error(self):
        if self.error:
            raise self.error

    def _tell_c(self):
        hooks.variable("captures").value = len(self._captures)
        hooks.variable("is_quick").value = not (self._simulates or self._captures or self.error)

    # ---- Devices

    def driverGetVersion(self):
        return runtime.runtimeGetVersion()

    def setDevice(self, number):
        """runtime.c takes every valid number."""
        raise runtime.CUDARuntimeError(INVALID_DEVICE)

    def deviceGetAttribute(self, attribute, number):
        if not 0 <= number < self.devices:
            raise runtime.CUDARuntimeError(INVALID_DEVICE)
        known = {
            runtime.cudaDevAttrMaxThreadsPerBlock: 1024,
            runtime.cudaDevAttrWarpSize: 32,
            runtime.cudaDevAttrMultiProcessorCount: self.sms,
            runtime.cudaDevAttrMaxSharedMemoryPerBlock: 48 * 1024,
            runtime.cudaDevAttrMaxSharedMemoryPerBlockOptin: self.target.shared_bytes_per_block,
            runtime.cudaDevAttrL2CacheSize: 2**16,
            75: self.target.capability // 10,
            76: self.target.capability % 10,
        }
        if attribute not in known:  # CuPy then leaves it out of Device.attributes
            raise runtime.CUDARuntimeError(INVALID_VALUE)
        return known[attribute]

    def deviceCanAccessPeer(self, number, peer):
        return 0

    def getDeviceProperties(self, number):
        return {"name": self.name.encode(), "multiProcessorCount": self.sms, "totalGlobalMem": MEMORY_BYTES}

    def deviceSynchronize(self):
        for stream in list(self._captures):
            if self._device_of(stream) == runtime.getDevice():
                self._break_capture(stream, CAPTURE_UNSUPPORTED)
        self.raise_any_error()

    # ---- Memory

    free, freeHost, moduleUnload = NoDriver.free, NoDriver.freeHost, NoDriver.moduleUnload

    def memGetInfo(self):
        return MEMORY_BYTES - self.held, MEMORY_BYTES

    def malloc(self, size):
        return self.allocate(size, runtime.getDevice()) if size else 0

    def allocate(self, size, device):
        if self.held + size > MEMORY_BYTES or not (address := memory.allocate(size, self, device)):
            raise runtime.CUDARuntimeError(OUT_OF_MEMORY)
        self.held += size
        self.peak = max(self.peak, self.held)
        return address

    def hostAlloc(self, size, flags=0):
        return memory.allocate(size, self, None)

    def pointerGetMemoryType(self, address):
        if (allocation := memory.holding(address)) is None:
            return runtime.memoryTypeUnregistered
        return runtime.memoryTypeHost if allocation.device is None else runtime.memoryTypeDevice

    def pointerGetAttributes(self, address):
        allocation, kind = memory.holding(address), self.pointerGetMemoryType(address)
        on_host = 0 if kind == runtime.memoryTypeDevice else address
        device = (allocation.device or 0) if allocation else -2
        return runtime.PointerAttributes(device, address if allocation else 0, on_host, kind)

    def memcpyAsync(self, to, source, size, kind, stream):
        on_device = {runtime.memcpyHostToDevice: [to], runtime.memcpyDeviceToHost: [source]}.get(kind, [to, source])
        if stream in self._captures and not all(memory.holding(address, size) for address in (to, source)):
            self._break_capture(stream, CAPTURE_UNSUPPORTED)  # pageable memory is copied by waiting
        self._queue_on_memory(stream, on_device, size, partial(ctypes.memmove, to, source, size))
        if not memory.holding(to, size):  # a copy to pageable memory waits for the stream
            self.raise_any_error()

    def memsetAsync(self, to, value, size, stream):
        self._queue_on_memory(stream, [to], size, partial(ctypes.memset, to, value, size))

    def _queue_on_memory(self, stream, addresses, size, work):
        def is_allocated():
            return not size or all(memory.holding(address, size) for address in addresses)

        def checked():
            if not is_allocated():
                raise SimulationError(f"a graph copies or fills {size} bytes of memory that has been freed")
            work()

        if not is_allocated():
            raise runtime.CUDARuntimeError(INVALID_VALUE)
        self.queue(stream, checked)

    # ---- Streams, events and graphs

    def queue(self, stream, work):
        """Does `work` now, or at each replay if the stream is capturing."""
        self._check_legacy(stream)
        if capture := self._captures.get(stream):
            if not capture.is_valid:
                raise runtime.CUDARuntimeError(CAPTURE_INVALIDATED)
            capture.work.append(work)
        elif not self.error:
            with self._running:
                try:
                    work()
                except Exception as error:
                    self.error = error

    def _device_of(self, stream):
        """A handle that was not made here is another library's, and is taken to suit the current GPU."""
        return self._streams[stream][0] if stream in self._streams else runtime.getDevice()

    def _check_legacy(self, stream):
        """The legacy stream waits for every blocking stream, which a capturing one forbids."""
        for other in list(self._captures) if stream in LEGACY_STREAMS else ():
            if self._device_of(other) == runtime.getDevice() and not self.streamGetFlags(other):
                self._break_capture(other, CAPTURE_IMPLICIT)

    def _break_capture(self, stream, status):
        self._captures[stream].is_valid = False
        raise runtime.CUDARuntimeError(status)

    def streamCreateWithPriority(self, flags, priority):
        self._streams[handle := next(_handles)] = runtime.getDevice(), flags
        return handle

    def streamDestroy(self, stream):
        self._streams.pop(stream, None)

    def streamGetFlags(self, stream):
        if stream in self._streams:
            return self._streams[stream][1]
        return 0 if stream in LEGACY_STREAMS else runtime.streamNonBlocking

    def streamSynchronize(self, stream):
        self._check_legacy(stream)
        if stream in self._captures:
            self._break_capture(stream, CAPTURE_UNSUPPORTED)
        self.raise_any_error()

    def streamQuery(self, stream):
        self.streamSynchronize(stream)
        return 0

    def streamIsCapturing(self, stream):
        if stream in self._captures and not self._captures[stream].is_valid:
            raise RuntimeError("the capture was invalidated")
        return stream in self._captures

    def streamBeginCapture(self, stream, mode=None):
        if stream in self._captures:
            raise runtime.CUDARuntimeError(ILLEGAL_STATE)
        self._captures[stream] = Capture()
        self._tell_c()

    def streamEndCapture(self, stream):
        if (capture := self._captures.get(stream)) is None:
            raise runtime.CUDARuntimeError(ILLEGAL_STATE)
        self._captures = {other: each for other, each in self._captures.items() if each is not capture}
        self._tell_c()
        if not capture.is_valid:
            raise runtime.CUDARuntimeError(CAPTURE_INVALIDATED)
        self._graphs[handle := next(_handles)] = capture.work
        return handle

    def graphInstantiate(self, graph):
        self._graphs[handle := next(_handles)] = self._graphs[graph]
        return handle

    def graphDestroy(self, graph):
        self._graphs.pop(graph, None)

    graphExecDestroy = graphDestroy

    def graphLaunch(self, graph, stream):
        for work in self._graphs[graph]:
            self.queue(stream, work)

    def eventRecord(self, event, stream):
        self._events[event] = time.perf_counter(), self._captures.get(stream)

    def _open_capture_of(self, event):
        _, capture = self._events.get(event, (0, None))
        return capture if capture in self._captures.values() else None

    def streamWaitEvent(self, stream, event, flags=0):
        """Waiting for a captured event brings the stream into that capture."""
        if capture := self._open_capture_of(event):
            self._captures.setdefault(stream, capture)

    def eventQuery(self, event):
        if capture := self._open_capture_of(event):
            capture.is_valid = False
            raise runtime.CUDARuntimeError(CAPTURED_EVENT)
        return 0

    def eventSynchronize(self, event):
        self.eventQuery(event)
        self.raise_any_error()

    def eventElapsedTime(self, start, end):
        if start not in self._events or end not in self._events:
            raise runtime.CUDARuntimeError(INVALID_HANDLE)
        return 1000 * (self._events[end][0] - self._events[start][0])

    # ---- Kernels

    def moduleLoadData(self, image):
        return kernels.load(image, runtime.getDevice())

    def moduleGetFunction(self, module, name):
        if (handle := kernels.find(module, name)) is None:
            raise DriverError(f"CUDA_ERROR_NOT_FOUND: the module has no kernel {name}")
        return handle

    def funcGetAttribute(self, attribute, function):
        kernel = kernels.functions[function]
        if attribute == driver.CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK:
            return 1024
        if attribute == driver.CU_FUNC_ATTRIBUTE_NUM_REGS:
            return kernel.registers
        if attribute == driver.CU_FUNC_ATTRIBUTE_SHARED_SIZE_BYTES:
            return kernel.static_shared_bytes
        if attribute == driver.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES:
            return kernel.most_dynamic_shared_bytes
        raise DriverError(f"the stand-in does not model function attribute {attribute}")

    def funcSetAttribute(self, function, attribute, value):
        kernel = kernels.functions[function]
        if attribute != driver.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES:
            raise DriverError(f"the stand-in does not model function attribute {attribute}")
        if kernel.static_shared_bytes + value > self.target.shared_bytes_per_block:
            raise DriverError(f"CUDA_ERROR_INVALID_VALUE: {self.target} has no {value} bytes of shared memory")
        kernel.dynamic_shared_limit = value

    def launchKernel(self, function, grid, block, shared_bytes, stream, address):
        kernel, device = kernels.functions[function], runtime.getDevice()
        if not device == kernel.device == self._device_of(stream):
            raise DriverError(f"CUDA_ERROR_INVALID_HANDLE: {kernel.name} or its stream is not of GPU {device}")
        if not self._simulates:
            self.queue(stream, lambda: None)
            return
        if shared_bytes > kernel.most_dynamic_shared_bytes:
            raise DriverError(f"CUDA_ERROR_INVALID_VALUE: {kernel.name} was not allowed {shared_bytes} shared bytes")
        parameters = kernel.read_parameters(address)
        self.launches.append(Launch(kernel.name, device, stream, grid, block, shared_bytes, b"".join(parameters)))

        def run():
            if function not in kernels.functions:
                raise SimulationError(f"a graph launches {kernel.name}, whose module has been unloaded")
            kernel.run(grid, block, parameters, shared_bytes, memory.reachable(self, device))

        self.queue(stream, run)
