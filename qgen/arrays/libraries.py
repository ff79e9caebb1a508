"""NumPy, CuPy and PyTorch behind one interface. The last two are never imported here unless the caller already has."""

import contextlib
import sys
from collections.abc import Hashable
from functools import cache
from typing import Any

import numpy as np

from qgen.arrays import gpu
from qgen.arrays.dlpack import from_dlpack
from qgen.arrays.view import Library, Snapshot, View, dense_strides
from qgen.errors import ArgumentError, ArgumentTypeError
from qgen.ir.dtypes import ITEMSIZE, NAMES, NUMPY

_LITERALS = (list, tuple, range, int, float, np.generic)


def _unreadable(argument: str, array: Any) -> str:
    raise ArgumentTypeError(f"{argument} has dtype {array.dtype}, which qgen cannot read")


class _NumPy(Library):
    def view(self, argument: str, array: Any) -> View:
        dtype = NAMES.get(array.dtype) or _unreadable(argument, array)
        return View(array, self, array.ctypes.data, array.shape, array.strides, dtype, None)

    def stamp(self, array: Any) -> Hashable:
        return array.shape, array.strides, array.dtype

    def empty(self, shape: tuple[int, ...], dtype: str, like: View) -> View:
        array = np.empty(shape, NUMPY[dtype])
        return View(array, self, array.ctypes.data, shape, array.strides, dtype, None)

    def upload(self, host: np.ndarray[Any, Any], like: View) -> Any:
        return host

    def is_writable(self, array: Any) -> bool:
        return bool(array.flags.writeable)


class _CuPy(Library):
    def view(self, argument: str, array: Any) -> View:
        dtype, memory = NAMES.get(array.dtype) or _unreadable(argument, array), array.data
        return View(array, self, memory.ptr, array.shape, array.strides, dtype, memory.device_id)

    def stamp(self, array: Any) -> Hashable:
        shape: Hashable = array.shape
        return shape

    def empty(self, shape: tuple[int, ...], dtype: str, like: View) -> View:
        cupy = sys.modules["cupy"]
        if cupy.cuda.runtime.getDevice() != like.device:
            with gpu.on_device(like.device or 0):
                return self.empty(shape, dtype, like)
        array = cupy.ndarray(shape, NUMPY[dtype])
        return View(array, self, array.data.ptr, shape, array.strides, dtype, like.device)

    def scratch(self, size: int, like: View) -> View:
        cuda = sys.modules["cupy"].cuda
        if cuda.runtime.getDevice() != like.device:
            with gpu.on_device(like.device or 0):
                return self.scratch(size, like)
        memory = cuda.alloc(size)
        return View(memory, self, memory.ptr, (size,), (1,), "uint8", like.device)

    def upload(self, host: np.ndarray[Any, Any], like: View) -> Any:
        with gpu.on_device(like.device or 0):
            return sys.modules["cupy"].asarray(host.view(f"u{host.itemsize}")).view(host.dtype)

    def is_writable(self, array: Any) -> bool:
        return not getattr(array.data.mem, "is_read_only", False)


@cache
def _torch_dtypes() -> dict[Any, str]:
    return {getattr(sys.modules["torch"], name): name for name in NUMPY if hasattr(sys.modules["torch"], name)}


class _PyTorch(Library):
    moves_memory = True  # `resize_` and `set_` do.
    owns_captured_memory = True

    def view(self, argument: str, array: Any) -> View:
        torch = sys.modules["torch"]
        if array.requires_grad and torch.is_grad_enabled():
            raise ArgumentError(
                f"{argument} requires grad, but qgen is for inference only; call it under torch.no_grad() or detach it"
            )
        device = array.get_device() if array.is_cuda else None
        if (device is None and not array.is_cpu) or array.layout is not torch.strided or array.is_nested:
            raise ArgumentTypeError(f"{argument} is a {array.layout} tensor on {array.device}; it must be a dense "
                                    "tensor on the CPU or a CUDA device")  # fmt: skip
        if array.is_neg():
            return Snapshot.of(self.view(argument, array.resolve_neg()))
        dtype = _torch_dtypes().get(array.dtype) or _unreadable(argument, array)
        size = ITEMSIZE[dtype]
        strides = tuple([stride * size for stride in array.stride()])
        return View(array, self, array.data_ptr(), tuple(array.shape), strides, dtype, device)

    def stamp(self, array: Any) -> Hashable:
        needs_grad = array.requires_grad and sys.modules["torch"].is_grad_enabled()
        return array.data_ptr(), array.shape, array.stride(), array.dtype, needs_grad

    def empty(self, shape: tuple[int, ...], dtype: str, like: View) -> View:
        torch = sys.modules["torch"]
        array = torch.empty(shape, dtype=getattr(torch, dtype), device=like.array.device)
        return View(array, self, array.data_ptr(), shape, dense_strides(shape, dtype), dtype, like.device)

    def upload(self, host: np.ndarray[Any, Any], like: View) -> Any:
        raw = sys.modules["torch"].from_numpy(np.array(host, order="C").view(f"i{host.itemsize}"))
        return raw.view(self.dtype(NAMES[host.dtype])).to(like.array.device, non_blocking=True)

    def dtype(self, name: str) -> Any:
        return getattr(sys.modules["torch"], name)

    def permute(self, array: Any, axes: tuple[int, ...]) -> Any:
        return array.permute(axes)

    def stream(self, device: int) -> int | None:
        # Triton and Inductor ask in this way too: torch.cuda.current_stream takes longer than a launch.
        handle: int = sys.modules["torch"]._C._cuda_getCurrentRawStream(device)
        return handle


NUMPY_LIBRARY, CUPY_LIBRARY, TORCH_LIBRARY = _NumPy(), _CuPy(), _PyTorch()
_libraries: dict[type, Library] = {np.ndarray: NUMPY_LIBRARY}  # It learns each type of array as it meets it.


def view_of(argument: str, array: Any, like: View | None = None) -> View:
    """A view of any supported array. Arrays of other DLPack producers become NumPy or CuPy arrays, without a copy.

    `like` is the array whose stream the call follows, if that is not this one.
    """
    if library := _libraries.get(type(array)):
        return library.view(argument, array)
    if isinstance(array, np.ndarray):
        if isinstance(array, np.ma.MaskedArray):
            raise ArgumentTypeError(f"{argument} is a masked array, whose mask qgen would not see; pass a plain array")
        library = NUMPY_LIBRARY
    elif isinstance(array, getattr(sys.modules.get("torch"), "Tensor", ())):
        library = TORCH_LIBRARY
    elif isinstance(array, getattr(sys.modules.get("cupy"), "ndarray", ())):
        library = CUPY_LIBRARY
    elif hasattr(array, "__dlpack__"):
        return view_of(argument, from_dlpack(argument, array, like))
    else:
        raise ArgumentTypeError(
            f"{argument} is a {type(array).__name__}; it must be a NumPy, CuPy, PyTorch or other DLPack array"
        )
    _libraries[type(array)] = library
    return library.view(argument, array)


def view_of_values(argument: str, values: Any, like: View | None = None) -> View:
    """As `view_of`, but Python numbers and lists are taken too."""
    if library := _libraries.get(type(values)):
        return library.view(argument, values)
    if not isinstance(values, _LITERALS):
        return view_of(argument, values, like)
    try:
        array = np.array(values)
    except ValueError as error:
        raise ArgumentError(f"{argument} is not a rectangular array: {error}") from None
    return Snapshot.of(NUMPY_LIBRARY.view(argument, array if array.size else array.astype(np.int64)))


def module_of(view: View) -> Any:
    """`numpy`, `cupy` or `torch`."""
    return sys.modules[{TORCH_LIBRARY: "torch", CUPY_LIBRARY: "cupy"}.get(view.library, "numpy")]


def selected_device(view: View) -> contextlib.AbstractContextManager[None]:
    """CuPy computes on the current GPU, wherever its operands lie. PyTorch follows its tensors."""
    return gpu.on_device(view.device or 0) if view.library is CUPY_LIBRARY else contextlib.nullcontext()


def as_integers(view: View) -> Any:
    """The same bits as signed integers. CuPy cannot move float8, nor PyTorch uint32."""
    return view.array.view(view.library.dtype(f"int{8 * ITEMSIZE[view.dtype]}"))


def host_copy(view: View) -> np.ndarray[Any, Any]:
    """What the array holds now. On a GPU this waits for the stream of the array's library."""
    if view.device is None:
        return view.numpy().copy()
    if view.library is TORCH_LIBRARY:
        return view_of("the array", view.array.cpu()).numpy()
    with gpu.on_device(view.device):
        return np.asarray(view.array.get())
