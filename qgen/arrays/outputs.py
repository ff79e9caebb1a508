"""Arrays that a call writes into."""

from functools import lru_cache
from typing import Any

from qgen.arrays.libraries import view_of
from qgen.arrays.view import View
from qgen.errors import ArgumentError, ArgumentTypeError
from qgen.ir.dtypes import ITEMSIZE


@lru_cache(maxsize=1024)
def _overlaps_itself(shape: tuple[int, ...], strides: tuple[int, ...], dtype: str) -> bool:
    reach = ITEMSIZE[dtype]
    for stride, size in sorted(zip(map(abs, strides), shape, strict=True)):
        if size > 1 and stride < reach and 0 not in shape:
            return True
        reach += stride * (size - 1)
    return False


def check_writable(argument: str, view: View) -> None:
    if view.is_snapshot or not view.library.is_writable(view.array):
        raise ArgumentError(f"{argument} is read-only")
    if _overlaps_itself(view.shape, view.strides, view.dtype):
        raise ArgumentError(f"{argument} has strides {view.strides}, under which its elements share memory")


def check_out(out: Any, shape: tuple[int, ...], dtype: str, like: View) -> View:
    """The caller's `out`, which must be just what would have been allocated, but for its strides."""
    view = view_of("out", out, like)
    if view.shape != shape:
        raise ArgumentError(f"out has shape {view.shape}; the result has shape {shape}")
    if view.dtype != dtype:
        raise ArgumentTypeError(f"out has dtype {view.dtype}; the result is {dtype} unless you ask for another dtype")
    if view.device != like.device:
        raise ArgumentError(f"out is on {view.place} but the input is on {like.place}")
    check_writable("out", view)
    return view
