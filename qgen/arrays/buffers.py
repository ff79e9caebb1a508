"""The memory of a tensor's parts: new and zeroed, or carved from a buffer of the caller's."""

import math
from typing import Any

from qgen.arrays import gpu
from qgen.arrays.libraries import CUPY_LIBRARY, NUMPY_LIBRARY, TORCH_LIBRARY, as_integers
from qgen.arrays.view import View, dense_strides
from qgen.errors import ArgumentError, ArgumentTypeError
from qgen.ir.dtypes import ITEMSIZE, NUMPY
from qgen.ir.layout import RowLayout


def zeroed_parts(layout: RowLayout, shape: tuple[int, ...], like: View) -> dict[str, Any]:
    parts = {name: like.empty(*sizes) for name, sizes in layout.parts(shape[:-1]).items()}
    for part in parts.values():
        if part.device is None:
            part.numpy().view("u1").fill(0)
        elif part.library is TORCH_LIBRARY:
            as_integers(part).zero_()
        else:
            with gpu.on_device(part.device):
                part.array.data.memset_async(0, part.nbytes)
    return {name: part.array for name, part in parts.items()}


def carved_parts(layout: RowLayout, shape: tuple[int, ...], buffer: View) -> dict[str, Any]:
    """Views of `buffer`, each of whose rows holds one tensor of `shape`."""
    offsets, parts = layout.buffer_offsets(shape[:-1]), layout.parts(shape[:-1])
    needs = f"{layout.format.name} of shape {shape} needs"
    if buffer.dtype not in ("uint8", "int8"):
        raise ArgumentTypeError(f"buffer has dtype {buffer.dtype}; it must be uint8 or int8, so view it as bytes")
    if buffer.is_snapshot:
        raise ArgumentError("buffer is a negated view, whose bytes cannot be wrapped without a copy")
    if not buffer.shape or buffer.shape[-1] < offsets["end"]:
        raise ArgumentError(f"buffer has shape {buffer.shape}; {needs} {offsets['end']} bytes along its last axis")
    if 0 in buffer.shape or 0 in shape:
        return {name: buffer.empty((*buffer.shape[:-1], *sizes), dtype).array for name, (sizes, dtype) in parts.items()}
    if buffer.strides[-1] != 1 and buffer.shape[-1] > 1:
        raise ArgumentError(f"buffer has strides {buffer.strides}; the bytes of its last axis must be contiguous")

    # The stride of an axis with one entry means nothing, and may be odd.
    strides = tuple(step * (size > 1) for size, step in zip(buffer.shape[:-1], buffer.strides, strict=False))
    unit = max(layout.part_alignments[0], *(ITEMSIZE[dtype] for _, dtype in parts.values()))
    start = buffer.array.storage_offset() if buffer.library is TORCH_LIBRARY else 0
    if past := buffer.address % unit or start % unit:
        raise ArgumentError(f"buffer is misaligned: {needs} a start at a multiple of {unit} bytes, not {past} past one")
    if math.gcd(*strides) % unit:
        raise ArgumentError(
            f"buffer is misaligned: it has strides {buffer.strides}, and {needs} rows a multiple of {unit} bytes apart"
        )
    return {name: _carve(buffer, strides, offsets[name], *sizes) for name, sizes in parts.items()}


def _carve(buffer: View, strides: tuple[int, ...], offset: int, shape: tuple[int, ...], dtype: str) -> Any:
    array, library, leading = buffer.array, buffer.library, buffer.shape[:-1]
    size = math.prod(shape) * ITEMSIZE[dtype]
    if library is NUMPY_LIBRARY:
        return buffer.numpy()[..., offset : offset + size].view(NUMPY[dtype]).reshape(*leading, *shape)
    if library is TORCH_LIBRARY:
        planes = array.as_strided((*leading, size), (*strides, 1), array.storage_offset() + offset)
        return planes.view(library.dtype(dtype)).unflatten(-1, shape)
    assert library is CUPY_LIBRARY and buffer.device is not None
    return gpu.wrap_memory(
        buffer.address + offset, (*leading, *shape), (*strides, *dense_strides(shape, dtype)), dtype, array,
        buffer.device, not library.is_writable(array),
    )  # fmt: skip
