"""What an index into a tensor's values selects in its codes, its scales and biases, and its heads' scales."""

import math
import operator
from typing import Any

import numpy as np

from qgen.arrays.libraries import TORCH_LIBRARY, host_copy, view_of, view_of_values
from qgen.arrays.packed import Packed
from qgen.arrays.view import View
from qgen.errors import ArgumentError, ArgumentTypeError
from qgen.ir.dtypes import ITEMSIZE

Array = np.ndarray[Any, Any]


class BadIndexError(ArgumentError, IndexError):
    """Also an IndexError, which is what ends iteration over the first axis."""


class Index:
    """An index into `packed`. `rows` is its part for the leading axes, and `channels` the range of the last."""

    def __init__(self, packed: Packed, key: Any) -> None:
        self.packed, layout = packed, packed.layout
        *self.rows, last = _one_index_per_axis(key, len(packed.shape))
        self.is_advanced = not all(map(_is_basic, self.rows))
        if isinstance(last, slice) and last == slice(None):
            self.channels, self._code_channels, self._scale_channels = range(layout.width), last, last
        else:
            self.channels = self._aligned("last", last, layout.width, self._channel_unit(), whole_blocks=True)
            self._code_channels = slice(self._code_at(self.channels.start), self._code_at(self.channels.stop))
            self._scale_channels = _covering(self.channels, layout.channel_block)
        self.tokens = range(0)  # Only formats whose blocks span tokens need it.
        if layout.token_block > 1:
            self.tokens = self._aligned("token", self.rows[-1], packed.shape[-2], layout.token_block, False)

    def key(self, part: str) -> tuple[Any, ...]:
        """The index into the array of that name."""
        if part == "codes":
            return (*self.rows, self._code_channels)
        if (block := self.packed.layout.token_block) > 1:
            return (*self.rows[:-1], _covering(self.tokens, block), self._scale_channels)
        return (*self.rows, self._scale_channels)

    def take(self, part: str) -> Any:
        try:
            return self.packed.parts[part].array[self.key(part)]
        except (IndexError, ValueError, TypeError) as error:
            raise self._misfit(error) from None

    def rows_on_host(self) -> list[Any]:
        """`rows` with NumPy's integers in place of lists, masks and arrays. Those on a GPU are read back."""
        sizes = iter(self.packed.shape)
        return [index if index is None else self._on_host(index, next(sizes)) for index in self.rows]

    def select(self, by_row: Array, rows: list[Any]) -> Array:
        """`by_row[rows]` for `rows_on_host`, with the axes in the order that the tensor's library gives."""
        try:
            by_row = np.broadcast_to(by_row, self.packed.shape[:-1])
            if self.packed.codes.library is TORCH_LIBRARY:
                # PyTorch applies integers before arrays, where NumPy broadcasts them together.
                by_row = by_row[(*[i if isinstance(i, int) else slice(None) for i in rows if i is not None], ...)]
                rows = [index for index in rows if not isinstance(index, int)]
            return by_row[(*rows, ...)]
        except (IndexError, ValueError, TypeError) as error:
            raise self._misfit(error) from None

    def tensor_scale(self) -> tuple[float | None, View | None]:
        """The selection's factor, or the scales of its heads."""
        scales = self.packed.head_scales
        if scales is None:
            return self.packed.tensor_scale, None
        heads, along_heads = np.arange(scales.shape[0]), [index for index in self.rows if index is not None][-2]
        if not all(isinstance(index, slice) for index in self.rows[-2:]):
            by_row = self.select(heads[:, None], self.rows_on_host())
            if by_row.size == 0:
                return None, None
            if by_row.min() == by_row.max():
                return float(host_copy(scales)[by_row.flat[0]]), None
            if by_row.ndim < 2 or (by_row != by_row[(0,) * (by_row.ndim - 2)][:, :1]).any():
                raise ArgumentError(
                    "the index moves the heads from axis -3, along which tensor_scale lies; keep the token axis, as "
                    "in [..., 5:6, :]"
                )
            heads = by_row[(0,) * (by_row.ndim - 2)][:, 0]
        else:
            heads = heads[along_heads]
        # A view follows the owner's changes to the scales, and a copy has scales of its own.
        chosen = scales.library.upload(heads.copy(), scales) if self.is_advanced else along_heads
        return None, view_of("tensor_scale", scales.array[chosen])

    def _on_host(self, index: Any, size: int) -> Any:
        if _is_basic(index):
            return index
        values = host_copy(view_of_values("the index", index))
        if values.dtype == bool:
            if values.shape != (size,):
                raise self._misfit(f"a mask of shape {values.shape} meets an axis of {size}")
            return np.flatnonzero(values)
        if values.dtype.kind not in "iu":
            raise self._misfit(f"it holds {values.dtype}, not integers")
        if values.dtype == np.uint8 and self.packed.codes.library is TORCH_LIBRARY:
            raise self._misfit("PyTorch takes uint8 for a mask; use int64 or bool")
        if values.size and not -size <= int(values.min()) <= int(values.max()) < size:
            raise self._misfit(f"it goes from {values.min()} to {values.max()} on an axis of {size}")
        return values.astype(np.int64) % max(size, 1) if values.ndim else int(values)

    def _misfit(self, cause: Any) -> BadIndexError:
        return BadIndexError(f"the index does not fit a QTensor of shape {self.packed.shape}: {cause}")

    def _channel_unit(self) -> int:
        layout = self.packed.layout
        word_bits = 8 * max(ITEMSIZE[layout.code_dtype], ITEMSIZE[self.packed.codes.dtype])
        block = layout.channel_block if isinstance(layout.format.block, int) else 1  # Part of a row keeps its scale.
        return math.lcm(block, word_bits // math.gcd(word_bits, layout.bits))

    def _code_at(self, channel: int) -> int:
        layout = self.packed.layout
        headers = channel // layout.channel_block * layout.header_bytes
        return (channel * layout.bits // 8 + headers) // ITEMSIZE[self.packed.codes.dtype]

    def _aligned(self, axis: str, index: Any, size: int, unit: int, whole_blocks: bool) -> range:
        if isinstance(index, slice):
            start, stop, step = index.indices(size)
            if step == 1 and start >= stop:
                return range(0)
            if step == 1 and start % unit == 0 and (stop % unit == 0 or stop == size or not whole_blocks):
                return range(start, stop)
        ends = "starts and ends" if whole_blocks else "starts"
        raise ArgumentError(
            f"the index into the {axis} axis is {index!r}; for {self.packed.layout.format.name} it must be a slice of "
            f"step 1 that {ends} at a multiple of {unit}"
        )


def _is_basic(index: Any) -> bool:
    return index is None or isinstance(index, int | slice)


def _covering(span: range, block: int) -> slice:
    return slice(span.start // block, -(-span.stop // block))


def _one_index_per_axis(key: Any, ndim: int) -> list[Any]:
    """`key` with its Ellipsis, written or implied, spelt out as slices."""
    indices = list(key) if isinstance(key, tuple) else [key]
    for position, index in enumerate(indices):
        if isinstance(index, bool) or (getattr(index, "ndim", 1) != 1 and "bool" in str(index.dtype)):
            raise ArgumentTypeError("a QTensor cannot be indexed by a bool or by a mask over several axes")
        if isinstance(index, np.integer):
            indices[position] = operator.index(index)
    if not any(index is Ellipsis for index in indices):
        indices.append(Ellipsis)
    missing = ndim - sum(index is not None and index is not Ellipsis for index in indices)
    if missing < 0 or sum(index is Ellipsis for index in indices) > 1:
        raise BadIndexError(f"the index {key!r} has too many parts for a QTensor of {ndim} axes")
    at = next(position for position, index in enumerate(indices) if index is Ellipsis)
    return indices[:at] + [slice(None)] * missing + indices[at + 1 :]
