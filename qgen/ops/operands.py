"""Getting arrays to where, and into the form in which, a kernel can use them. Most need nothing done."""

import math
from collections.abc import Iterable

import numpy as np

from qgen.arrays.libraries import view_of
from qgen.arrays.qtensor import Packed
from qgen.arrays.view import View
from qgen.ir.dtypes import ITEMSIZE
from qgen.runtime.backend import Backend


def usable_rows(view: View, backend: Backend, alignment: int = 1) -> bool:
    """Whether the last axis is dense and, for CUDA, rows are aligned to an element and to `alignment`."""
    if not view.has_dense_rows:
        return False
    return not backend.target.is_cuda or view.alignment >= max(alignment, ITEMSIZE[view.dtype])


def dense_rows(view: View, backend: Backend, alignment: int = 1) -> View:
    return view if usable_rows(view, backend, alignment) else view.copy()


def packed_rows(packed: Packed, backend: Backend) -> dict[str, View]:
    """A tensor's parts. Codes are aligned to the format's own words even where they were given as raw bytes."""
    layout = packed.layout
    word = layout.scale_bytes if layout.record_bytes else ITEMSIZE[layout.code_dtype]
    return {name: dense_rows(part, backend, word if name == "codes" else 1) for name, part in packed.parts.items()}


def elementwise(view: View, backend: Backend, like: View, dtype: str | None = None) -> View:
    """An array that kernels read one element at a time, under any strides, on `like`'s device and in `dtype`."""
    if dtype is not None and view.dtype != dtype:
        view = view_of("a converted array", view.library.convert(view, dtype))
    if view.device != like.device:
        return _uploaded(view, like)
    if backend.target.is_cuda and math.gcd(view.address, *view.strides) % ITEMSIZE[view.dtype]:
        return view.copy()
    return view


def _uploaded(view: View, like: View) -> View:
    """Sends only the distinct elements of a broadcast array."""
    distinct = view.numpy()[tuple(slice(None) if stride else slice(1) for stride in view.strides)]
    sent = view_of("an uploaded array", like.library.upload(np.ascontiguousarray(distinct), like))
    return broadcast(sent, view.shape)


def broadcast(view: View, shape: tuple[int, ...]) -> View:
    strides = [stride if size > 1 else 0 for size, stride in zip(view.shape, view.strides, strict=True)]
    return view.reshaped(shape, (0,) * (len(shape) - len(strides)) + tuple(strides))


def output_for(out: View, backend: Backend, inputs: Iterable[View], alignment: int = 1) -> View:
    """The caller's `out` if a kernel can write it as it lies. Otherwise a new array, to `deliver` afterwards."""
    if usable_rows(out, backend, alignment) and not any(out.may_overlap(view) for view in inputs):
        return out
    return out.empty(out.shape, out.dtype)


def deliver(written: View, out: View) -> None:
    if written is not out:
        out.library.assign(out, written)
