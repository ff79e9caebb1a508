"""Arrays that cannot be read past their end."""

import ctypes
import mmap

import numpy as np

from qgen.arrays.libraries import view_of


def before_a_guard_page(array: np.ndarray) -> np.ndarray:
    """A copy with the same strides, whose last byte is the last that can be read."""
    if not array.size:
        return array
    view = view_of("array", array)
    low, high = view.extent
    size = high - low + -(high - low) % mmap.PAGESIZE
    memory = np.frombuffer(mmap.mmap(-1, size + mmap.PAGESIZE), np.uint8)
    assert ctypes.CDLL(None).mprotect(ctypes.c_void_p(memory.ctypes.data + size), mmap.PAGESIZE, 0) == 0
    ctypes.memmove(memory.ctypes.data + size - (high - low), low, high - low)
    return np.ndarray(array.shape, array.dtype, memory, size - (high - view.address), array.strides)
