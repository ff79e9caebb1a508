"""What a kernel needs to know of an array, whichever library owns it."""

import math
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from qgen.ir.dtypes import ITEMSIZE, NUMPY

if TYPE_CHECKING:
    from qgen.arrays.libraries import Library


@dataclass(slots=True, eq=False)
class View:
    array: Any  # keeps the memory alive
    library: "Library"
    address: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]  # in bytes
    dtype: str
    device: int | None  # a GPU's ordinal, or None for the host

    @property
    def place(self) -> str:
        return "the host" if self.device is None else f"GPU {self.device}"

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * ITEMSIZE[self.dtype]

    @property
    def has_dense_rows(self) -> bool:
        return not self.shape or self.shape[-1] <= 1 or self.strides[-1] == ITEMSIZE[self.dtype]

    @property
    def is_dense(self) -> bool:
        """Whether the elements lie end to end, in C order."""
        size = ITEMSIZE[self.dtype]
        axes = enumerate(zip(self.shape, self.strides, strict=True), 1)
        return all(length <= 1 or stride == size * math.prod(self.shape[after:]) for after, (length, stride) in axes)

    @property
    def alignment(self) -> int:
        """The largest power of two, up to 16, that divides the address of every row."""
        steps = [stride for size, stride in zip(self.shape[:-1], self.strides, strict=False) if size > 1]
        return math.gcd(16, self.address, *steps)

    @property
    def extent(self) -> tuple[int, int]:
        """The lowest address of any element, and the one after the highest."""
        low = high = self.address
        for size, stride in zip(self.shape, self.strides, strict=True):
            if size == 0:
                return self.address, self.address
            if stride < 0:
                low += (size - 1) * stride
            else:
                high += (size - 1) * stride
        return low, high + ITEMSIZE[self.dtype]

    def may_overlap(self, other: "View") -> bool:
        (low, high), (other_low, other_high) = self.extent, other.extent
        return low < other_high and other_low < high

    def reshaped(self, shape: tuple[int, ...], strides: tuple[int, ...]) -> "View":
        """The same memory under other axes, for a kernel to read. `array` keeps its own shape."""
        return View(self.array, self.library, self.address, shape, strides, self.dtype, self.device)

    def empty(self, shape: tuple[int, ...], dtype: str) -> "View":
        """A new array of the same library, on the same device."""
        return self.library.view("a new array", self.library.empty(shape, dtype, self))

    def copy(self) -> "View":
        """A copy of `array` that is dense and aligned."""
        copy = self.empty(self.shape, self.dtype)
        self.library.assign(copy, self)
        return copy

    def numpy(self) -> np.ndarray[Any, Any]:
        """Host memory as a NumPy array, without a copy."""
        assert self.device is None
        array = self.array
        if isinstance(array, np.ndarray) and (array.shape, array.strides) == (self.shape, self.strides):
            return array
        return wrap_memory(self.address, self.shape, self.strides, self.dtype, array)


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
