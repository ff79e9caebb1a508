"""Arrays that a call writes into."""

from collections.abc import Iterable
from functools import lru_cache
from typing import Any

import numpy as np

from qgen.arrays.libraries import view_of
from qgen.arrays.view import View, wrap_memory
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


@lru_cache(maxsize=1024)
def _share_bytes(distance: int, *layouts: tuple[tuple[int, ...], tuple[int, ...], str]) -> bool:
    start = 2**61  # NumPy only computes with the addresses, so they need not exist.
    first, second = (wrap_memory(start + at * distance, *layout, None) for at, layout in enumerate(layouts))
    return bool(np.shares_memory(first, second))


def share_bytes(view: View, others: Iterable[View]) -> bool:
    """Unlike `View.overlaps` this is exact, so arrays may interleave."""
    own = view.shape, view.strides, view.dtype
    return any(_share_bytes(it.address - view.address, own, (it.shape, it.strides, it.dtype)) for it in others)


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
