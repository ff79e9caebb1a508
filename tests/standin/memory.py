"""Device and pinned memory. Both are the host's, and may be freed after the `Gpu` that gave them has gone."""

import ctypes
from typing import Any, NamedTuple

import numpy as np

from tests.standin import hooks


class Allocation(NamedTuple):
    bytes: np.ndarray
    owner: Any  # the Gpu
    device: int | None  # None for pinned host memory


allocations = {}


def allocate(size, owner, device):
    """The address of `size` bytes of junk, or 0."""
    if address := hooks.library().map_junk(size):
        content = np.frombuffer((ctypes.c_char * size).from_address(address), np.uint8)
        allocations[address] = Allocation(content, owner, device)
    return address


def release(address):
    allocation = allocations.pop(address)
    hooks.library().unmap(address, allocation.bytes.size)
    return allocation


def holding(address, size=1):
    """The allocation in which those bytes lie, or None."""
    for start, allocation in allocations.copy().items():
        if start <= address <= start + allocation.bytes.size - size:
            return allocation
    return None


def reachable(owner, device):
    """What a kernel on that GPU may touch. Pinned memory is mapped into every GPU."""
    mine = (each for each in allocations.copy().values() if each.device is None or each.owner is owner)
    return [each.bytes for each in mine if each.device in (device, None)]
