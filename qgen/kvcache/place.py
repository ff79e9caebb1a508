"""Where a cache lies: its device, the library whose allocator it uses, and the stream of its last caller."""

import contextlib
import re
import sys
from typing import Any

import numpy as np

from qgen.arrays.gpu import as_cupy
from qgen.arrays.libraries import NUMPY_LIBRARY, view_of
from qgen.arrays.view import View, dense_strides
from qgen.errors import ArgumentError, CacheFullError
from qgen.runtime.backend import Backend
from qgen.runtime.cuda import WGMMA_BACKEND, CudaBackend
from qgen.runtime.select import backend_named, select_backend

_CACHE_LINE = 64


class Place:
    """Allocates and copies a cache's bytes. `owner`'s library gives the memory, and `caller`'s the stream."""

    def __init__(self, owner: View, backend: Backend) -> None:
        self.owner = self.caller = owner  # These two are empty arrays, which stand for their libraries.
        self.backend, self.device = backend, owner.device
        self._gpu = backend if isinstance(backend, CudaBackend) else None

    @classmethod
    def named(cls, device: Any, backend: str | None, dtype: Any = None) -> "Place":
        text = (
            ("cuda" if backend in ("cuda", WGMMA_BACKEND) else "cpu")
            if device is None
            else str(getattr(device, "id", device))
        )
        found = re.fullmatch(r"cpu|cuda|(?:cuda:)?(\d+)", text)
        if not found:
            raise ArgumentError(f"device is {device!r}; it must be 'cpu', 'cuda', 'cuda:N' or a GPU's number")
        owner = view_of("the cache", np.empty(0, np.uint8))
        if text != "cpu":
            gpu = backend_named("cuda", int(found[1]) if found[1] else None)
            assert isinstance(gpu, CudaBackend)
            if "torch" in (type(device).__module__, type(dtype).__module__):
                torch = sys.modules["torch"]
                owner = view_of("the cache", torch.empty((1,), dtype=torch.uint8, device=f"cuda:{gpu.device}"))
            else:
                with gpu.on_stream(None):
                    owner = view_of("the cache", gpu.cupy.empty(0, np.uint8))
        return cls(owner, select_backend(backend, owner))

    def check(self, argument: str, view: View) -> View:
        if view.device != self.device:
            raise ArgumentError(f"{argument} is on {view.place} but the cache is on {self.owner.place}")
        return view

    def on_stream(self) -> contextlib.AbstractContextManager[Any]:
        return self._gpu.on_stream(self.caller) if self._gpu else contextlib.nullcontext()

    def is_capturing(self) -> bool:
        return self._gpu is not None and self._gpu.is_capturing(self.caller)

    def wait_for_every_stream(self) -> None:
        if self._gpu:
            with self.on_stream():
                self._gpu.cupy.cuda.runtime.deviceSynchronize()

    def allocate(self, *shape: int) -> View:
        size = int(np.prod(shape))
        try:
            if self._gpu:
                with self.on_stream():
                    return part(self.owner.empty((size,), "uint8"), 0, shape)
            memory = self.owner.empty((size + _CACHE_LINE,), "uint8")
            return part(memory, -memory.address % _CACHE_LINE, shape)
        except (MemoryError, getattr(sys.modules.get("torch"), "OutOfMemoryError", MemoryError)) as error:
            raise CacheFullError(f"{self.owner.place} has no room for {size:,} more bytes of the cache") from error

    def array(self, view: View) -> Any:
        """The same memory as a NumPy or a CuPy array."""
        return view.numpy() if view.device is None else as_cupy(view)

    def copy(self, to: View, source: View) -> None:
        """Either may lie on the host. One that is sent there, or from there, must be dense."""
        if self._gpu and to.device is None and source.device is not None:
            with self.on_stream():
                as_cupy(source).get(out=to.numpy())
        elif to.device is None:
            to.numpy()[...] = source.numpy()
        else:
            self.backend.copy(to, source, self.caller)

    def write(self, to: View, content: np.ndarray[Any, Any]) -> None:
        """Fills the first bytes of `to`."""
        source = NUMPY_LIBRARY.view("content", content.reshape(-1).view(np.uint8))
        self.copy(part(to, 0, source.shape), source)

    def read(self, source: View) -> np.ndarray[Any, Any]:
        host = np.empty(source.shape, np.uint8)
        self.copy(NUMPY_LIBRARY.view("host", host), source)
        return host


def part(whole: View, offset: int, shape: tuple[int, ...], strides: tuple[int, ...] = (), dtype: str = "uint8") -> View:
    """Some of the memory of `whole`, from its byte `offset` on."""
    strides = strides or dense_strides(shape, dtype)
    return View(whole.array, whole.library, whole.address + offset, shape, strides, dtype, whole.device)
