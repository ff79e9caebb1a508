"""The `cuda` back end: CuPy compiles and launches, on the caller's stream and without waiting for the GPU."""

import contextlib
import math
import weakref
from collections.abc import Iterator, Sequence
from functools import cache, lru_cache
from typing import Any, NamedTuple

import numpy as np

from qgen.arrays.gpu import INSTALL, as_cupy, import_cupy, on_device
from qgen.arrays.view import View
from qgen.codegen.plan import Module, Plan
from qgen.errors import ArgumentError, BackendUnavailableError
from qgen.ir.dtypes import ITEMSIZE, NUMPY
from qgen.ir.schedule import Schedule
from qgen.ir.target import CUDA_ARCHS, PORTABLE_ARCHS, WGMMA, WGMMA_REGISTERS, Target
from qgen.runtime.backend import CAPTURED, DONE, Backend, Launcher, Outcome
from qgen.runtime.diagnostics import compile_failure, logged_compile

# A wgmma kernel that has never met hardware could hang a GPU, so "cuda" takes one only where `qgen tune` has chosen it.
# Set this, to make wgmma Hopper's default, once every step of `scripts/gpu_check.py --steps wgmma` has passed on one.
WGMMA_IS_DEFAULT = False
WGMMA_BACKEND = f"cuda:{WGMMA}"
_NVRTC_FOR_WGMMA = (12, 9)  # CuPy adds an -arch of its own to ours, and older releases refuse a second.


def cuda_backend(device: int | None, name: str = "cuda") -> "CudaBackend":
    """The back end of GPU `device`, or of CuPy's current one."""
    device = _current_device() if device is None else device
    return backend_of(device) if name == "cuda" else backend_of(device, name)


def backend_name_of(target: Target) -> str:
    """The back end that runs `target`'s kernels on a GPU of that architecture."""
    return WGMMA_BACKEND if target.has_wgmma else "cuda"


def _current_device() -> int:
    runtime = import_cupy().cuda.runtime
    try:
        return int(runtime.getDevice())
    except RuntimeError as error:
        driver, needed = runtime.driverGetVersion() // 1000, runtime.runtimeGetVersion() // 1000
        if not driver:
            cause = "there is no NVIDIA driver; install one (as by `ubuntu-drivers install`)"
        elif driver < needed:
            cause = (
                f'the driver runs CUDA {driver} and CuPy needs {needed}; update it, or pip install ".[cuda{driver}]"'
            )
        else:
            cause = f"CUDA finds none ({error}); see `nvidia-smi` and CUDA_VISIBLE_DEVICES"
        raise BackendUnavailableError(f"the cuda back end needs a GPU, but {cause}") from error


def nearest_target(capability: int, shared_bytes: int) -> Target:
    """The newest target whose kernels a GPU can run. They are compiled for the GPU's own architecture."""
    for target in map(Target, reversed(PORTABLE_ARCHS)):
        if target.capability <= capability and target.shared_bytes_per_block <= shared_bytes:
            return target
    raise BackendUnavailableError(f"this GPU is sm_{capability}; the cuda back end needs {CUDA_ARCHS[0]} or newer")


class _ForeignStream(NamedTuple):
    """Older PyTorch streams lack the protocol by which CuPy takes a stream."""

    handle: int

    def __cuda_stream__(self) -> tuple[int, int]:
        return 0, self.handle


@lru_cache(maxsize=256)
def _foreign_stream(handle: int, device: int) -> Any:
    with on_device(device):
        return import_cupy().cuda.Stream.from_external(_ForeignStream(handle))


class CudaBackend(Backend):
    device: int

    def __init__(self, device: int, name: str = "cuda") -> None:
        self.device, self.name, self.cupy = device, name, import_cupy()
        gpu = self.cupy.cuda.Device(device)
        self._processors: int = gpu.attributes["MultiProcessorCount"]
        self._capability = int(gpu.compute_capability)
        self.target = self.portable = nearest_target(self._capability, gpu.attributes["MaxSharedMemoryPerBlockOptin"])
        if name == WGMMA_BACKEND and (reason := self.why_no_wgmma()):
            raise BackendUnavailableError(f"the {name} back end {reason}")
        if name == WGMMA_BACKEND or (WGMMA_IS_DEFAULT and not self.why_no_wgmma()):
            self.target = WGMMA
        self._loaded: weakref.WeakKeyDictionary[Module, tuple[Any, dict[str, Any]]] = weakref.WeakKeyDictionary()

    def why_no_wgmma(self) -> str | None:
        if self._capability != WGMMA.capability:
            return f"needs a Hopper GPU (sm_90), but GPU {self.device} is sm_{self._capability}; use 'cuda'"
        try:
            version = self.cupy.cuda.nvrtc.getVersion()
        except (RuntimeError, OSError) as error:
            return f"needs NVRTC, which CuPy cannot load ({error}); run: {INSTALL}"
        if version < _NVRTC_FOR_WGMMA:
            needed, found = (".".join(map(str, each)) for each in (_NVRTC_FOR_WGMMA, version))
            return f"needs NVRTC {needed} or newer, but CuPy loads {found}; upgrade it, or use 'cuda'"
        return None

    @property
    def processors(self) -> int:
        return self._processors

    @property
    def device_name(self) -> str:
        return self.name_with(self.target)

    def name_with(self, target: Target) -> str:
        return f"{self.cupy.cuda.runtime.getDeviceProperties(self.device)['name'].decode()}, {target}"

    @property
    def tuned_as(self) -> tuple[str, ...]:
        """The wgmma schedules have a file of their own, since qgen 0.1 passes over any file that names one."""
        return tuple(map(self.name_with, (self.portable,) if self.why_no_wgmma() else (self.portable, WGMMA)))

    def heeds(self, tuned: Schedule) -> bool:
        """Whoever asks for the wgmma kernels gets them, even where the one that they replace has won."""
        return self.name != WGMMA_BACKEND or tuned.kernel != "prefill"

    def load(self, module: Module) -> tuple[Any, dict[str, Any]]:
        """The RawModule, and those of its kernels that have been looked up."""
        loaded = self._loaded.get(module)
        if loaded is None:
            target = WGMMA if module.has_wgmma else self.target
            raw = self.cupy.RawModule(code=module.source, options=(f"-arch={WGMMA}",) if module.has_wgmma else ())
            try:
                with on_device(self.device), logged_compile(module.name, target):
                    raw.compile()
            except self.cupy.cuda.compiler.CompileException as error:
                what = f"NVRTC failed on the {module.name} kernel for {target}"
                raise compile_failure(what, module.source, ".cu", str(error)) from None
            except (RuntimeError, OSError) as error:
                raise BackendUnavailableError(
                    f"CuPy cannot build or load kernels ({error}); it needs NVRTC and CUDA's headers, of its own "
                    f"version: see `qgen doctor`, or run: {INSTALL}"
                ) from error
            loaded = self._loaded[module] = raw, {}
        return loaded

    def _kernel(self, module: Module, entry: str) -> Any:
        raw, kernels = self.load(module)
        if entry not in kernels:
            with on_device(self.device):
                kernel = raw.get_function(entry)
                if module.has_wgmma and kernel.num_regs < WGMMA_REGISTERS:
                    raise BackendUnavailableError(
                        f"ptxas gave the {module.name} kernel {kernel.num_regs} registers, and with fewer than "
                        f"{WGMMA_REGISTERS} it would hang; use 'cuda', and delete any tuning file for {WGMMA}"
                    )
                # Above 48 KB a kernel must opt in. This is only a ceiling: a launch takes what it asks for.
                kernel.max_dynamic_shared_size_bytes = self.target.shared_bytes_per_block - kernel.shared_size_bytes
            kernels[entry] = kernel
        return kernels[entry]

    def _stream(self, like: View | None) -> Any:
        handle = like.library.stream(self.device) if like else None
        return (
            self.cupy.cuda.get_current_stream(self.device) if handle is None else _foreign_stream(handle, self.device)
        )

    @contextlib.contextmanager
    def on_stream(self, like: View | None) -> Iterator[Any]:
        """Makes this GPU CuPy's current one, and the stream that of `like`'s library."""
        with on_device(self.device):
            before = self.cupy.cuda.get_current_stream()
            try:
                yield self._stream(like).use()  # A `with` would end by undoing the thread's own `use`.
            finally:
                before.use()

    def launcher(self, plan: Plan, fields: Sequence[str], processors: int) -> Launcher:
        device, cuda = self.device, self.cupy.cuda
        current_device, current_stream = cuda.runtime.getDevice, cuda.get_current_stream
        launches = [
            (
                self._kernel(each.module, each.entry), each.grid, (each.block,), each.shared_bytes,
                each.module.signature.pack_launch(each.scalars), np.dtype(f"V{each.module.signature.size}"),
            )
            for each in plan.launches
        ]  # fmt: skip

        def launch(args: bytes, views: Sequence[View], like: View) -> Outcome:
            if current_device() != device:
                with on_device(device):
                    return launch(args, views, like)
            handle = like.library.stream(device)
            stream = current_stream() if handle is None else _foreign_stream(handle, device)
            for kernel, grid, block, shared_bytes, scalars, struct in launches:
                # CuPy passes a NumPy array of one element by value.
                kernel(grid, block, (np.frombuffer(args + scalars, struct),), shared_mem=shared_bytes, stream=stream)
            return CAPTURED if stream.ptr and stream.is_capturing() else DONE

        return launch

    def copy(self, to: View, source: View, like: View) -> None:
        if 0 in source.shape:
            return
        if self.cupy.cuda.runtime.getDevice() != self.device:
            with on_device(self.device):
                self.copy(to, source, like)
            return
        if source.device is None:
            self._upload(to, source, like)
            return
        if to.dtype == source.dtype:  # CuPy has no kernels for float8, and none for elements that lie askew.
            size = ITEMSIZE[to.dtype]
            unit = math.gcd(size, to.address, source.address, *to.strides, *source.strides)
            to, source = (
                View(
                    v.array,
                    v.library,
                    v.address,
                    (*v.shape, size // unit),
                    (*v.strides, unit),
                    f"uint{8 * unit}",
                    v.device,
                )
                for v in (to, source)
            )
        with self.on_stream(like):
            as_cupy(to)[...] = as_cupy(source)

    def _upload(self, to: View, source: View, like: View) -> None:
        if self.is_capturing(like):
            raise ArgumentError(
                "a list, a number or a host array cannot be sent to the GPU while a CUDA graph is captured; give lists "
                "to qgen.prepare beforehand, and put arrays whose contents will change on the GPU"
            )
        # CUDA has read pageable memory by the time it returns, which is not so of a caller's pinned memory.
        host = np.array(source.numpy(), NUMPY[to.dtype], order="C")
        cuda = self.cupy.cuda
        pointer = cuda.MemoryPointer(cuda.UnownedMemory(to.address, host.nbytes, to.array, self.device), 0)
        pointer.copy_from_host_async(host.ctypes.data, host.nbytes, self._stream(like))

    def is_capturing(self, like: View) -> bool:
        stream = self._stream(like)
        return bool(stream.ptr and stream.is_capturing())

    def synchronize(self, like: View) -> None:
        if not self.is_capturing(like):
            with self.on_stream(like) as stream:
                stream.synchronize()


backend_of = cache(CudaBackend)
