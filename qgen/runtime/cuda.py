"""The `cuda` back end: CuPy compiles and launches, on the caller's stream and without waiting for the GPU."""

import contextlib
import weakref
from collections.abc import Iterator, Mapping
from functools import cache
from typing import Any, NamedTuple

import numpy as np

from qgen.arrays.view import View
from qgen.codegen.plan import Module, Plan
from qgen.codegen.signature import Value
from qgen.errors import BackendUnavailableError
from qgen.ir.target import CUDA_ARCHS, Target
from qgen.runtime.backend import Backend
from qgen.runtime.diagnostics import compile_failure, logged_compile
from qgen.runtime.nvrtc import INSTALL


def import_cupy() -> Any:
    try:
        import cupy
    except ImportError as error:
        raise BackendUnavailableError(
            f"the cuda back end needs CuPy, which cannot be loaded; run: {INSTALL}"
        ) from error
    return cupy


def cuda_backend(device: int | None) -> "CudaBackend":
    """The back end of GPU `device`, or of CuPy's current one."""
    return _backend_of(_current_device() if device is None else device)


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
    for target in map(Target, reversed(CUDA_ARCHS)):
        if target.capability <= capability and target.shared_bytes_per_block <= shared_bytes:
            return target
    raise BackendUnavailableError(f"this GPU is sm_{capability}; the cuda back end needs {CUDA_ARCHS[0]} or newer")


class _ForeignStream(NamedTuple):
    """Older PyTorch streams lack the protocol by which CuPy takes a stream."""

    handle: int

    def __cuda_stream__(self) -> tuple[int, int]:
        return 0, self.handle


class CudaBackend(Backend):
    name = "cuda"

    def __init__(self, device: int) -> None:
        self.device, self.cupy = device, import_cupy()
        gpu = self.cupy.cuda.Device(device)
        self._processors: int = gpu.attributes["MultiProcessorCount"]
        self.target = nearest_target(int(gpu.compute_capability), gpu.attributes["MaxSharedMemoryPerBlockOptin"])
        self._loaded: weakref.WeakKeyDictionary[Module, tuple[Any, dict[str, Any]]] = weakref.WeakKeyDictionary()

    @property
    def processors(self) -> int:
        return self._processors

    @property
    def device_name(self) -> str:
        return f"{self.cupy.cuda.runtime.getDeviceProperties(self.device)['name'].decode()}, {self.target}"

    def load(self, module: Module) -> tuple[Any, dict[str, Any]]:
        """The RawModule, and those of its kernels that have been looked up."""
        loaded = self._loaded.get(module)
        if loaded is None:
            raw = self.cupy.RawModule(code=module.source)
            try:
                with self.cupy.cuda.Device(self.device), logged_compile(module.name, self.target):
                    raw.compile()
            except self.cupy.cuda.compiler.CompileException as error:
                what = f"NVRTC failed on the {module.name} kernel for {self.target}"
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
            kernel = raw.get_function(entry)
            # Above 48 KB a kernel must opt in. This is only a ceiling: a launch takes what it asks for.
            kernel.max_dynamic_shared_size_bytes = self.target.shared_bytes_per_block - kernel.shared_size_bytes
            kernels[entry] = kernel
        return kernels[entry]

    @contextlib.contextmanager
    def following(self, like: View | None) -> Iterator[None]:
        """Makes this GPU CuPy's current one, and the stream that of `like`'s library."""
        cuda, stream = self.cupy.cuda, like.library.stream(like.device or 0) if like else None
        foreign = contextlib.nullcontext() if stream is None else cuda.Stream.from_external(_ForeignStream(stream))
        with cuda.Device(self.device), foreign:
            yield

    def run(self, plan: Plan, values: Mapping[str, Value], like: View) -> None:
        with self.following(like):
            if plan.workspace_bytes:
                # Both libraries' pools reuse memory in stream order, so it may be let go once the launches are queued.
                values = {**values, "workspace": like.empty((plan.workspace_bytes,), "uint8")}
            for launch in plan.launches:
                packed = launch.module.signature.pack(values, launch.scalars)
                by_value = np.frombuffer(packed, f"V{len(packed)}")  # as CuPy passes any NumPy array of one element
                kernel = self._kernel(launch.module, launch.entry)
                kernel(launch.grid, (launch.block,), (by_value,), shared_mem=launch.shared_bytes)


_backend_of = cache(CudaBackend)
