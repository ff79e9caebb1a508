"""Where a cache lies. It keeps NumPy or CuPy arrays, and sees its callers' tensors as such without a copy."""

import contextlib
import re
from typing import Any

import numpy as np

from qgen.arrays.gpu import as_cupy
from qgen.arrays.libraries import view_of, view_of_values
from qgen.arrays.view import View
from qgen.errors import ArgumentError
from qgen.runtime.cuda import CudaBackend
from qgen.runtime.select import backend_named, select_backend


class Place:
    def __init__(self, device: Any, backend: str | None) -> None:
        text = ("cuda" if backend == "cuda" else "cpu") if device is None else str(getattr(device, "id", device))
        found = re.fullmatch(r"cpu|cuda|(?:cuda:)?(\d+)", text)
        if not found:
            raise ArgumentError(f"device is {device!r}; it must be 'cpu', 'cuda', 'cuda:N' or a GPU's number")
        gpu = None if text == "cpu" else backend_named("cuda", int(found[1]) if found[1] else None)
        self._gpu = gpu if isinstance(gpu, CudaBackend) else None
        self.module: Any = self._gpu.cupy if self._gpu else np
        with self.on_stream(None):
            self.like = view_of("the cache", self.module.empty(1, np.uint8))
        self.backend = select_backend(backend, self.like).name

    def __reduce__(self) -> tuple[Any, ...]:
        return Place, ("cpu" if self.like.device is None else self.like.device, self.backend)

    def on_stream(self, caller: View | None) -> contextlib.AbstractContextManager[Any]:
        """Puts work on the cache's GPU, and on the stream that the owner of `caller` expects."""
        return self._gpu.on_stream(caller) if self._gpu else contextlib.nullcontext()

    def empty(self, shape: tuple[int, ...], dtype: str) -> Any:
        return self.like.empty(shape, dtype).array

    def upload(self, host: np.ndarray[Any, Any]) -> Any:
        return self.like.library.upload(host, self.like)

    def check(self, argument: str, view: View) -> View:
        if view.device != self.like.device:
            raise ArgumentError(f"{argument} is on {view.place} but the cache is on {self.like.place}")
        return view

    def adopt(self, view: View) -> Any:
        """The same memory as one of the cache's kind of arrays. Small arrays may come from the host."""
        if view.device is None:
            return self.upload(np.ascontiguousarray(view.numpy())) if self._gpu else view.numpy()
        return view.array if view.library is self.like.library else as_cupy(view)

    def hand_over(self, array: Any, like: View, into: View | None = None) -> Any:
        """`array` as the kind of array that `like` is."""
        if into is None and like.library is self.like.library:
            return array
        into = into or like.empty(array.shape, view_of("a result", array).dtype)
        raw(self.adopt(into))[...] = raw(array)
        return into.array


def raw(array: Any) -> Any:
    """As unsigned integers, which every library can copy."""
    return array.view(f"u{array.itemsize}")


def per_request(argument: str, given: Any, batch: int | None, least: int, most: int) -> list[int]:
    """A number or one for each request, on the host. With no `batch`, a list of any length."""
    if type(given) is int and batch is not None:
        values = [given] * batch
    else:
        view = view_of_values(argument, given)
        if "int" not in view.dtype:
            raise ArgumentError(f"{argument} has dtype {view.dtype}; it must hold integers")
        if view.shape not in (((), (batch,)) if batch is not None else (view.shape[:1] or (1,),)):
            raise ArgumentError(f"{argument} has shape {view.shape}; it must be [{'n' if batch is None else batch}]")
        values = view.array.tolist() if view.shape else [int(view.array)] * (batch or 0)
    for value in values:
        if not least <= value <= most:
            raise ArgumentError(f"{argument} has the entry {value}; each must be from {least} to {most}")
    return values
