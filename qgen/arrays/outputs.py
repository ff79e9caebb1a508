"""Arrays that a call writes into."""

from typing import Any

import numpy as np

from qgen.arrays.libraries import view_of
from qgen.arrays.view import View
from qgen.errors import ArgumentError, ArgumentTypeError
from qgen.ir.dtypes import ITEMSIZE


def check_writable(argument: str, view: View) -> None:
    if isinstance(view.array, np.ndarray) and not view.array.flags.writeable:
        raise ArgumentError(f"{argument} is read-only")
    reach = ITEMSIZE[view.dtype]
    for stride, size in sorted((abs(stride), size) for stride, size in zip(view.strides, view.shape, strict=True)):
        if size > 1 and stride < reach and 0 not in view.shape:
            raise ArgumentError(f"{argument} has strides {view.strides}, under which its elements share memory")
        reach += stride * (size - 1)


def check_out(out: Any, shape: tuple[int, ...], dtype: str, like: View) -> View:
    """The caller's `out`, which must be just what would have been allocated, but for its strides."""
    view = view_of("out", out)
    if view.shape != shape:
        raise ArgumentError(f"out has shape {view.shape}; the result has shape {shape}")
    if view.dtype != dtype:
        raise ArgumentTypeError(f"out has dtype {view.dtype}; the result is {dtype} unless you ask for another dtype")
    if view.device != like.device:
        raise ArgumentError(f"out is on {view.place} but the input is on {like.place}")
    check_writable("out", view)
    return view
