"""GPUs and their memory through CuPy, with care for what the calling thread has selected."""

import contextlib
from collections.abc import Iterator
from functools import cache
from typing import Any

from qgen.arrays.view import View, reach
from qgen.errors import BackendUnavailableError
from qgen.ir.dtypes import ITEMSIZE, NUMPY

INSTALL = 'pip install ".[cuda13]" in qgen\'s folder (".[cuda12]" for a CUDA 12 driver)'


def import_cupy() -> Any:
    try:
        import cupy
    except ImportError as error:
        raise BackendUnavailableError(f"a GPU needs CuPy, which cannot be loaded; run: {INSTALL}") from error
    return cupy


@contextlib.contextmanager
def on_device(device: int) -> Iterator[None]:
    """CuPy's own `with Device` may end by selecting GPU 0, and so make a context there, wherever the thread was."""
    runtime = import_cupy().cuda.runtime
    if (before := runtime.getDevice()) == device:
        yield
        return
    runtime.setDevice(device)
    try:
        yield
    finally:
        runtime.setDevice(before)


@cache
def _read_only_memory() -> Any:
    """CuPy's arrays have no flag against writing, so their memory carries one, which views of them inherit."""
    return type("ReadOnlyMemory", (import_cupy().cuda.UnownedMemory,), {"is_read_only": True})


def wrap_memory(
    address: int,
    shape: tuple[int, ...],
    strides: tuple[int, ...],
    dtype: str,
    owner: Any,
    device: int,
    is_read_only: bool = False,
) -> Any:
    """A CuPy array over GPU memory that `owner` keeps alive."""
    cupy, raw = import_cupy(), f"u{ITEMSIZE[dtype]}"  # CuPy makes float8 arrays only as views of others.
    if 0 in shape:
        with on_device(device):
            return cupy.ndarray(shape, raw).view(NUMPY[dtype])
    low, high = reach(shape, strides, dtype)
    kind = _read_only_memory() if is_read_only else cupy.cuda.UnownedMemory
    pointer = cupy.cuda.MemoryPointer(kind(address + low, high - low, owner, device), -low)
    return cupy.ndarray(shape, raw, pointer, strides).view(NUMPY[dtype])


def as_cupy(view: View) -> Any:
    assert view.device is not None
    return wrap_memory(view.address, view.shape, view.strides, view.dtype, view.array, view.device)
