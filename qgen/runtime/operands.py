"""Decides how each of a call's arrays reaches the kernel. Most do so as they lie, and the others by way of a copy."""

import math
from typing import NamedTuple

from qgen.arrays.view import View
from qgen.codegen.signature import ArrayDescriptor, Axis
from qgen.ir.dtypes import ITEMSIZE
from qgen.runtime.backend import Backend


class Staging(NamedTuple):
    """A dense temporary of `dtype` stands for the call's array number `at`."""

    at: int
    dtype: str
    is_output: bool = False
    may_broadcast: bool = False  # If so, only the distinct elements of a broadcast array are copied.


class Operands:
    """Takes a call's arrays in the order in which `LoadedPlan.bind` will get them, and keeps none of them.

    `strides` are those of the array's field of Args. `must_copy` is for a reason that only the caller can see.
    """

    def __init__(self, backend: Backend, processors: int) -> None:
        self.backend, self.processors, self._is_cuda = backend, processors, backend.target.is_cuda
        self.arrays: dict[str, ArrayDescriptor] = {}
        self.alignments: dict[str, int] = {}  # The kernel may assume these of the addresses of the caller's arrays.
        self.stagings: list[Staging] = []
        self.results: list[str] = []  # The call allocates these arrays.
        self.outputs: list[str] = []  # The call writes these, which are the caller's or among its results.

    def has_usable_rows(self, view: View, alignment: int = 1) -> bool:
        """Whether the last axis is dense and, for CUDA, the rows are aligned to an element and to `alignment`."""
        return view.row_alignment() >= (max(alignment, ITEMSIZE[view.dtype]) if self._is_cuda else 1)

    def rows(
        self, field: str, view: View, strides: tuple[int, ...], alignment: int = 1, must_copy: bool = False
    ) -> int:
        """Takes an input that kernels read by rows. Returns the alignment of the rows that they will see."""
        return self._take_rows(field, view, strides, must_copy or not self.has_usable_rows(view, alignment), False)

    def output(self, field: str, view: View, strides: tuple[int, ...], must_copy: bool = False) -> int:
        """As `rows`, for an array of the caller's that kernels write."""
        self.outputs.append(field)
        return self._take_rows(field, view, strides, must_copy or not self.has_usable_rows(view), True)

    def result(self, field: str, rank: int, dtype: str, strides: tuple[int, ...]) -> None:
        """Takes a new array."""
        self.results.append(field)
        self.outputs.append(field)
        self.arrays[field], self.alignments[field] = ArrayDescriptor(rank, dtype, strides), 16 if self._is_cuda else 1

    def elements(self, field: str, view: View, strides: tuple[int, ...], dtype: str, must_copy: bool = False) -> None:
        """Takes an input that kernels read one element of `dtype` at a time."""
        at, is_askew = len(self.arrays), self._is_cuda and not view.is_aligned()
        if is_askew and view.device is not None and view.dtype != dtype:  # A GPU converts only aligned elements.
            self.stagings.append(Staging(at, view.dtype))
        is_copied = must_copy or is_askew or view.dtype != dtype or view.device != self.backend.device
        if is_copied:
            self.stagings.append(Staging(at, dtype, may_broadcast=any(isinstance(each, Axis) for each in strides)))
        self.arrays[field] = ArrayDescriptor(len(view.shape), dtype, strides)
        self.alignments[field] = ITEMSIZE[dtype] if self._is_cuda and not is_copied else 1

    def _take_rows(self, field: str, view: View, strides: tuple[int, ...], is_copied: bool, is_output: bool) -> int:
        if is_copied:
            self.stagings.append(Staging(len(self.arrays), view.dtype, is_output))
        self.arrays[field] = ArrayDescriptor(len(view.shape), view.dtype, strides)
        self.alignments[field] = view.row_alignment() if self._is_cuda and not is_copied else 1
        return math.gcd(16, view.shape[-1] * ITEMSIZE[view.dtype]) if is_copied else view.row_alignment()
