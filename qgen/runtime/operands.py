"""Gets a call's arrays to where, and into the form in which, a kernel can use them. Most need nothing done."""

import math
from collections.abc import Collection
from typing import Any, NamedTuple

from qgen.arrays.packed import Packed
from qgen.arrays.view import View
from qgen.ir.dtypes import ITEMSIZE
from qgen.runtime.backend import Backend


class Copy(NamedTuple):
    """Between a caller's array and the temporary that stands for it in `field`."""

    field: str
    given: View
    temporary: View


class Operands:
    """A call's values by their fields of Args, and the copies that go before and after its launches.

    `like` is the array whose allocator and stream the call follows. The methods return what the kernel will see.
    """

    __slots__ = ("backend", "copies_in", "copies_out", "is_cuda", "like", "owned", "values")

    def __init__(self, backend: Backend, like: View, scalars: dict[str, Any]) -> None:
        self.backend, self.like, self.values, self.is_cuda = backend, like, scalars, backend.target.is_cuda
        self.copies_in: list[Copy] = []
        self.copies_out: list[Copy] = []
        self.owned: list[View] = []  # The call has allocated these.

    def new(self, field: str, shape: tuple[int, ...], dtype: str) -> View:
        """A result, in the caller's kind of array."""
        view = self.values[field] = self.like.library.empty(shape, dtype, self.like)
        self.owned.append(view)
        return view

    def temporary(self, field: str, shape: tuple[int, ...], dtype: str) -> View:
        view = self.values[field] = self.backend.scratch(shape, dtype, self.like)
        self.owned.append(view)
        return view

    def copy_in(self, field: str, given: View, shape: tuple[int, ...], dtype: str) -> View:
        """A dense, aligned copy of as much of `given` as `shape` covers."""
        view = self.temporary(field, shape, dtype)
        self.copies_in.append(Copy(field, given, view))
        return view

    def copy_out(self, field: str, given: View) -> View:
        view = self.temporary(field, given.shape, given.dtype)
        self.copies_out.append(Copy(field, given, view))
        return view

    def rows(self, field: str, given: View) -> int:
        """Takes an input whose last axis must be dense. Returns its rows' alignment."""
        self.values[field], alignment = given, given.row_alignment()
        if alignment < (ITEMSIZE[given.dtype] if self.is_cuda else 1):
            return self.copy_in(field, given, given.shape, given.dtype).row_alignment()
        return alignment

    def packed(self, fields: tuple[str, ...], given: Packed) -> tuple[int, ...]:
        """As `rows`, for each part. Codes are aligned to the format's own words even where they came as bytes."""
        values, alignments = self.values, given.alignments
        needs = given.layout.part_alignments if self.is_cuda else (1, 1, 1)
        for field, part, alignment, need in zip(fields, given.parts.values(), alignments, needs):  # noqa: B905
            values[field] = part
            if alignment < need:
                self.copy_in(field, part, part.shape, part.dtype)
        if self.copies_in:
            return tuple([values[field].row_alignment() for field in fields[: len(alignments)]])
        return alignments

    def elements(self, field: str, given: View, dtype: str) -> View:
        """Takes an input that kernels read one element of `dtype` at a time, under any strides."""
        is_askew = self.is_cuda and math.gcd(given.address, *given.strides) % ITEMSIZE[given.dtype]
        if given.dtype == dtype and given.device == self.like.device and not is_askew:
            self.values[field] = given
            return given
        # Only the distinct elements of a broadcast array are copied.
        shape = tuple([size if step else min(size, 1) for size, step in zip(given.shape, given.strides, strict=True)])
        source = given
        if is_askew and given.device is not None and given.dtype != dtype:  # A GPU converts only aligned elements.
            source = self.copy_in(field, given, shape, given.dtype)
        view = self.copy_in(field, source, shape, dtype)
        if shape != given.shape:
            view = self.values[field] = view.broadcast(given.shape)
        return view

    def output(self, field: str, given: View, inputs: list[View]) -> int:
        """Takes an array of the caller's to write rows into, by way of a copy if it may overlap one of `inputs`."""
        self.values[field], alignment = given, given.row_alignment()
        if alignment < (ITEMSIZE[given.dtype] if self.is_cuda else 1) or overlaps(given, inputs):
            return self.copy_out(field, given).row_alignment()
        return alignment

    def make_dense(self, written: Collection[str] = ()) -> None:
        """Gives the kernel only arrays whose elements lie end to end, and are aligned."""
        for field, view in self.values.items():
            if isinstance(view, View) and (not view.is_dense or (self.is_cuda and view.address % ITEMSIZE[view.dtype])):
                self.copy_out(field, view) if field in written else self.copy_in(field, view, view.shape, view.dtype)


def overlaps(view: View, others: list[View]) -> bool:
    low, high = view.extent
    for other in others:
        other_low, other_high = other.extent
        if low < other_high and other_low < high:
            return True
    return False
