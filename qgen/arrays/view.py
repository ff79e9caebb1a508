"""What a kernel needs to know of an array, and what qgen needs of the library that owns it."""

import math
from abc import ABC, abstractmethod
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, ClassVar

import numpy as np

from qgen.ir.dtypes import ITEMSIZE, NUMPY


class Library(ABC):
    moves_memory = False  # This says whether an array's address can change while the array is referred to.
    owns_captured_memory = False  # This says whether a CUDA graph keeps what is allocated during its capture.

    @abstractmethod
    def view(self, argument: str, array: Any) -> "View": ...

    @abstractmethod
    def stamp(self, array: Any) -> Hashable:
        """A value that changes when `array` is changed in place so that an earlier view no longer describes it."""

    @abstractmethod
    def empty(self, shape: tuple[int, ...], dtype: str, like: "View") -> "View":
        """A new array on `like`'s device."""

    @abstractmethod
    def upload(self, host: np.ndarray[Any, Any], like: "View") -> Any:
        """`host` as this library's array on `like`'s device."""

    def __deepcopy__(self, memo: Any) -> "Library":
        return self  # Libraries are told apart by identity.

    def scratch(self, size: int, like: "View") -> "View":
        """Bytes that no caller will see, and that therefore need not be an array."""
        return self.empty((size,), "uint8", like)

    def is_writable(self, array: Any) -> bool:
        return True

    def dtype(self, name: str) -> Any:
        return NUMPY[name]

    def permute(self, array: Any, axes: tuple[int, ...]) -> Any:
        return array.transpose(axes)

    def stream(self, device: int) -> int | None:
        """The handle of the stream on which the caller expects work, or None for CuPy's current one."""
        return None


@dataclass(slots=True, eq=False)
class View:
    array: Any  # It keeps the memory alive.
    library: Library
    address: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]  # These are in bytes.
    dtype: str
    device: int | None  # This is a GPU's ordinal, or None for the host.

    is_snapshot: ClassVar[bool] = False

    @property
    def place(self) -> str:
        return "the host" if self.device is None else f"GPU {self.device}"

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * ITEMSIZE[self.dtype]

    @property
    def is_dense(self) -> bool:
        """Whether the elements lie end to end, in C order."""
        axes = zip(self.shape, self.strides, dense_strides(self.shape, self.dtype), strict=True)
        return all(size <= 1 or stride == dense for size, stride, dense in axes)

    def begins_with(self, other: "View") -> bool:
        """Whether `other` is this array, cut short along the last axis at most."""
        if (self.address, self.dtype, self.device) != (other.address, other.dtype, other.device):
            return False
        if self.shape[:-1] != other.shape[:-1] or self.shape[-1:] < other.shape[-1:]:
            return False
        axes = zip(other.shape, self.strides, other.strides, strict=False)
        return self.strides == other.strides or all(size <= 1 or ours == theirs for size, ours, theirs in axes)

    def row_alignment(self) -> int:
        """The largest power of two, up to 16, that divides the address of every row; 0 if the rows have gaps."""
        shape, strides = self.shape, self.strides
        if shape and strides[-1] != ITEMSIZE[self.dtype] and shape[-1] > 1:
            return 0
        alignment = math.gcd(16, self.address, *strides[:-1])
        if alignment < 16 and 1 in shape:  # The stride of an axis with one entry means nothing.
            return math.gcd(16, self.address, *[step for size, step in zip(shape, strides[:-1]) if size > 1])  # noqa: B905
        return alignment

    def is_aligned(self) -> bool:
        """Whether every element lies at a multiple of its size."""
        return not math.gcd(self.address, *self.strides) % ITEMSIZE[self.dtype]

    def whole_form(self) -> Hashable:
        """Its part of the shape of a call whose plan depends on every size and stride."""
        return self.shape, self.strides, self.dtype, self.device, self.address % 16

    def overlaps(self, others: Iterable["View"]) -> bool:
        """Whether it may share memory with any of them."""
        low, high = self.extent
        for other in others:
            before, after = reach(other.shape, other.strides, other.dtype)
            if low < other.address + after and other.address + before < high:
                return True
        return False

    @property
    def extent(self) -> tuple[int, int]:
        """The lowest address of any element, and the one after the highest."""
        low, high = reach(self.shape, self.strides, self.dtype)
        return self.address + low, self.address + high

    def reshaped(self, shape: tuple[int, ...], strides: tuple[int, ...]) -> "View":
        """The same memory under other axes, for a kernel to read. `array` keeps its own shape."""
        return View(self.array, self.library, self.address, shape, strides, self.dtype, self.device)

    def empty(self, shape: tuple[int, ...], dtype: str) -> "View":
        """A new array of the same library, on the same device."""
        return self.library.empty(shape, dtype, self)

    def numpy(self) -> np.ndarray[Any, Any]:
        """Host memory as a NumPy array, without a copy."""
        assert self.device is None
        array = self.array
        if isinstance(array, np.ndarray) and (array.shape, array.strides, array.dtype) == (
            self.shape,
            self.strides,
            NUMPY[self.dtype],
        ):
            return array
        return wrap_memory(self.address, self.shape, self.strides, self.dtype, array)


class Snapshot(View):
    """A view of a private copy of what the caller gave, such as a list. Nobody else can change it or see it change."""

    __slots__ = ()
    is_snapshot = True

    @classmethod
    def of(cls, view: View) -> "Snapshot":
        return cls(view.array, view.library, view.address, view.shape, view.strides, view.dtype, view.device)


class Indirect(View):
    """A view of memory that holds the addresses of `targets`. The simulator lets a kernel reach those too."""

    __slots__ = ("targets",)
    targets: Sequence[View]


@lru_cache(maxsize=1024)
def dense_strides(shape: tuple[int, ...], dtype: str) -> tuple[int, ...]:
    return tuple(ITEMSIZE[dtype] * math.prod(shape[axis + 1 :]) for axis in range(len(shape)))


@lru_cache(maxsize=1024)
def reach(shape: tuple[int, ...], strides: tuple[int, ...], dtype: str) -> tuple[int, int]:
    """An array's extent, counted from its first element."""
    low, high = 0, ITEMSIZE[dtype]
    for size, stride in zip(shape, strides, strict=True):
        if size == 0:
            return 0, 0
        if stride < 0:
            low += (size - 1) * stride
        else:
            high += (size - 1) * stride
    return low, high


class _Memory:
    def __init__(self, interface: dict[str, Any], owner: Any) -> None:
        self.__array_interface__ = interface
        self.owner = owner


def wrap_memory(
    address: int, shape: tuple[int, ...], strides: tuple[int, ...] | None, dtype: str, owner: Any
) -> np.ndarray[Any, Any]:
    """A NumPy array over host memory that `owner` keeps alive."""
    if 0 in shape:
        return np.empty(shape, NUMPY[dtype])
    # The interface cannot name bfloat16 or float8, so every type travels as an unsigned integer.
    typestr = f"<u{ITEMSIZE[dtype]}"
    interface = {"version": 3, "data": (address, False), "shape": shape, "strides": strides, "typestr": typestr}
    return np.asarray(_Memory(interface, owner)).view(NUMPY[dtype])
