"""NumPy, CuPy and PyTorch behind one interface. The last two are never imported here unless the caller already has."""

import ctypes
import sys
from abc import ABC, abstractmethod
from typing import Any

import numpy as np

from qgen.arrays.dlpack import from_dlpack
from qgen.arrays.view import View
from qgen.errors import ArgumentError, ArgumentTypeError
from qgen.ir.dtypes import ITEMSIZE, NAMES, NUMPY


class Library(ABC):
    @abstractmethod
    def view(self, argument: str, array: Any) -> View: ...

    @abstractmethod
    def empty(self, shape: tuple[int, ...], dtype: str, like: View) -> Any: ...

    @abstractmethod
    def assign(self, destination: View, source: View) -> None:
        """Copies between two of this library's arrays."""

    @abstractmethod
    def upload(self, host: np.ndarray[Any, Any], like: View) -> Any:
        """`host` as this library's array on `like`'s device."""

    def __deepcopy__(self, memo: Any) -> "Library":
        return self  # libraries are told apart by identity

    def dtype(self, name: str) -> Any:
        return NUMPY[name]

    def convert(self, view: View, dtype: str) -> Any:
        return view.array.astype(NUMPY[dtype])

    def permute(self, array: Any, axes: tuple[int, ...]) -> Any:
        return array.transpose(axes)

    def stream(self, device: int) -> int | None:
        """The handle of the stream on which the caller expects work, or None for CuPy's current one."""
        return None


def _known(argument: str, dtype: Any, name: str | None) -> str:
    if name is None or name not in NUMPY:
        raise ArgumentTypeError(f"{argument} has dtype {dtype}, which qgen cannot read")
    return name


_pointer_at = ctypes.c_size_t.from_address
_DATA_OFFSET = object.__basicsize__


def numpy_address(array: np.ndarray[Any, Any]) -> int:
    """`array.ctypes.data` at a fifth of the cost: NumPy's C ABI puts the pointer right after the object's header."""
    return _pointer_at(id(array) + _DATA_OFFSET).value


class _NumPy(Library):
    def view(self, argument: str, array: Any) -> View:
        dtype = NAMES.get(array.dtype) or _known(argument, array.dtype, None)
        return View(array, self, numpy_address(array), array.shape, array.strides, dtype, None)

    def empty(self, shape: tuple[int, ...], dtype: str, like: View) -> Any:
        return np.empty(shape, NUMPY[dtype])

    def assign(self, destination: View, source: View) -> None:
        destination.array[...] = source.array

    def upload(self, host: np.ndarray[Any, Any], like: View) -> Any:
        return host


class _CuPy(Library):
    def view(self, argument: str, array: Any) -> View:
        dtype = _known(argument, array.dtype, NAMES.get(array.dtype))
        return View(array, self, array.data.ptr, array.shape, array.strides, dtype, array.device.id)

    def empty(self, shape: tuple[int, ...], dtype: str, like: View) -> Any:
        cupy = sys.modules["cupy"]
        with cupy.cuda.Device(like.device):
            return cupy.empty(shape, NUMPY[dtype])

    def assign(self, destination: View, source: View) -> None:
        raw = f"u{ITEMSIZE[source.dtype]}"  # CuPy has no kernels for float8
        with sys.modules["cupy"].cuda.Device(destination.device):
            destination.array.view(raw)[...] = source.array.view(raw)

    def upload(self, host: np.ndarray[Any, Any], like: View) -> Any:
        cupy = sys.modules["cupy"]
        with cupy.cuda.Device(like.device):
            return cupy.asarray(host.view(f"u{host.itemsize}")).view(host.dtype)


class _PyTorch(Library):
    def view(self, argument: str, array: Any) -> View:
        torch = sys.modules["torch"]
        if array.requires_grad and torch.is_grad_enabled():
            raise ArgumentError(
                f"{argument} requires grad, but qgen is for inference only; call it under torch.no_grad() or detach it"
            )
        if not (array.is_cpu or array.is_cuda) or array.layout is not torch.strided or array.is_nested:
            raise ArgumentTypeError(f"{argument} is a {array.layout} tensor on {array.device}; it must be a dense "
                                    "tensor on the CPU or a CUDA device")  # fmt: skip
        if array.is_neg():
            array = array.resolve_neg()
        dtype = _known(argument, array.dtype, str(array.dtype)[6:])
        size = ITEMSIZE[dtype]
        strides = tuple([stride * size for stride in array.stride()])
        device = None if array.is_cpu else array.device.index
        return View(array, self, array.data_ptr(), tuple(array.shape), strides, dtype, device)

    def empty(self, shape: tuple[int, ...], dtype: str, like: View) -> Any:
        return sys.modules["torch"].empty(shape, dtype=self.dtype(dtype), device=like.array.device)

    def assign(self, destination: View, source: View) -> None:
        destination.array.copy_(source.array)

    def upload(self, host: np.ndarray[Any, Any], like: View) -> Any:
        raw = sys.modules["torch"].from_numpy(np.array(host, order="C").view(f"i{host.itemsize}"))
        return raw.view(self.dtype(NAMES[host.dtype])).to(like.array.device, non_blocking=True)

    def dtype(self, name: str) -> Any:
        return getattr(sys.modules["torch"], name)

    def convert(self, view: View, dtype: str) -> Any:
        return view.array.to(self.dtype(dtype))

    def permute(self, array: Any, axes: tuple[int, ...]) -> Any:
        return array.permute(axes)

    def stream(self, device: int) -> int | None:
        return int(sys.modules["torch"].cuda.current_stream(device).cuda_stream)


NUMPY_LIBRARY, CUPY_LIBRARY, TORCH_LIBRARY = _NumPy(), _CuPy(), _PyTorch()


def view_of(argument: str, array: Any) -> View:
    """A view of any supported array. Arrays of other DLPack producers become NumPy or CuPy arrays, without a copy."""
    if isinstance(array, np.ndarray):
        if type(array) is not np.ndarray and isinstance(array, np.ma.MaskedArray):  # np.ma is slow to import
            raise ArgumentTypeError(f"{argument} is a masked array, whose mask qgen would not see; pass a plain array")
        return NUMPY_LIBRARY.view(argument, array)
    if isinstance(array, getattr(sys.modules.get("torch"), "Tensor", ())):
        return TORCH_LIBRARY.view(argument, array)
    if isinstance(array, getattr(sys.modules.get("cupy"), "ndarray", ())):
        return CUPY_LIBRARY.view(argument, array)
    if hasattr(array, "__dlpack__"):
        return view_of(argument, from_dlpack(argument, array))
    raise ArgumentTypeError(
        f"{argument} is a {type(array).__name__}; it must be a NumPy, CuPy, PyTorch or other DLPack array"
    )


def view_of_values(argument: str, values: Any) -> View:
    """As `view_of`, but Python numbers and lists are taken too."""
    if isinstance(values, list | tuple | range | int | float | np.generic):
        try:
            values = np.asarray(values) if np.size(values) else np.zeros(np.shape(values), np.int64)
        except ValueError as error:
            raise ArgumentError(f"{argument} is not a rectangular array: {error}") from None
    return view_of(argument, values)
