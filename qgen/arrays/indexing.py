"""What an index into a tensor's values selects in its codes, its scales and biases, and its heads' scales."""

import math
import operator
from typing import Any

import numpy as np

from qgen.arrays.libraries import TORCH_LIBRARY, as_integers, host_copy, selected_device, view_of, view_of_values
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
        if isinstance(last, slice) and last.indices(layout.width) == (0, layout.width, 1):
            self.channels, self._code_channels, self._scale_channels = range(layout.width), slice(None), slice(None)
        elif layout.format.rotate:
            raise ArgumentError(
                f"the index into the last axis is {last!r}; {layout.format.name} rotates whole rows, so quantize the "
                "channels that you want on their own"
            )
        else:
            self.channels = self._aligned("last", last, layout.width, self._channel_unit(), whole_blocks=True)
            self._code_channels = slice(self._code_at(self.channels.start), self._code_at(self.channels.stop))
            self._scale_channels = _covering(self.channels, layout.channel_block)
        self.tokens = range(0)  # Only formats whose blocks span tokens need it.
        if layout.token_unit > 1:
            self.tokens = self._aligned("token", self.rows[-1], packed.shape[-2], layout.token_unit, False)

    def key(self, part: str, rows: list[Any]) -> tuple[Any, ...]:
        """The index into the array of that name."""
        if part == "codes":
            return (*rows, self._code_channels)
        if (block := self.packed.layout.part_tokens(part)) > 1:
            return (*rows[:-1], _covering(self.tokens, block), self._scale_channels)
        return (*rows, self._scale_channels)

    def take(self) -> dict[str, Any]:
        """Each part's selection."""
        parts = self.packed.parts
        if self.is_advanced and self.packed.codes.device is not None:
            # CuPy wraps an index that is out of range. Those on the host can be checked without a wait.
            for index, size in self._with_sizes():
                if isinstance(index, list | tuple | np.ndarray):
                    self._on_host(index, size)
        try:
            if not self.is_advanced:
                return {name: part.array[self.key(name, self.rows)] for name, part in parts.items()}
            with selected_device(self.packed.codes):
                return {
                    name: as_integers(part)[self.key(name, self.rows)].view(part.array.dtype)
                    for name, part in parts.items()
                }
        except (IndexError, ValueError, TypeError) as error:
            raise self._misfit(error) from None

    def shared_scales(self, inherited: frozenset[str]) -> frozenset[str]:
        """Which of "tokens" and "channels" outside the selection have scales in common with it.

        `inherited` is the same of the tensor, which may itself be a view that ends within a block.
        """
        layout, shape, shared = self.packed.layout, self.packed.shape, set()
        if self.tokens.stop % layout.token_unit and (self.tokens.stop < shape[-2] or "tokens" in inherited):
            shared.add("tokens")
        if (
            layout.format.block == "row"
            and self.channels
            and (len(self.channels) < shape[-1] or "channels" in inherited)
        ):
            shared.add("channels")
        return frozenset(shared)

    def rows_on_host(self) -> list[Any]:
        """`rows` with NumPy's integers in place of lists, masks and arrays. Those on a GPU are read back."""
        return [self._on_host(index, size) for index, size in self._with_sizes()]

    def steps(self, rows: list[Any]) -> tuple[tuple[Any, ...], list[Any]]:
        """`rows_on_host` as two indices, which NumPy applies in turn to the effect that the tensor's library gives.

        PyTorch applies integers before arrays, where NumPy and CuPy broadcast them together.
        """
        if self.packed.codes.library is not TORCH_LIBRARY:
            return (...,), rows
        first = [index if isinstance(index, int) else slice(None) for index in rows if index is not None]
        return (*first, ...), [index for index in rows if not isinstance(index, int)]

    def select(self, by_row: Array, rows: list[Any]) -> Array:
        """The entries of `by_row`, which broadcasts against the leading axes, that `rows_on_host` selects."""
        first, second = self.steps(rows)
        try:
            return np.asarray(np.broadcast_to(by_row, self.packed.shape[:-1])[first][(*second, ...)])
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
        with selected_device(scales):
            return None, view_of("tensor_scale", scales.array[chosen])

    def _with_sizes(self) -> list[tuple[Any, int]]:
        sizes = iter(self.packed.shape)
        return [(index, 1 if index is None else next(sizes)) for index in self.rows]

    def _on_host(self, index: Any, size: int) -> Any:
        is_torch = self.packed.codes.library is TORCH_LIBRARY
        if is_torch and isinstance(index, slice) and (index.step or 1) < 0:
            raise self._misfit("PyTorch takes no negative step")
        if _is_basic(index):
            return index
        values = host_copy(view_of_values("the index", index))
        if values.dtype == bool:
            if values.shape != (size,):
                raise self._misfit(f"a mask of shape {values.shape} meets an axis of {size}")
            return np.flatnonzero(values)
        if values.dtype.kind not in "iu":
            raise self._misfit(f"it holds {values.dtype}, not integers")
        if is_torch and values.dtype == np.uint8:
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
    return index is None or isinstance(index, (int, slice))


def _covering(span: range, block: int) -> slice:
    return slice(span.start // block, -(-span.stop // block))


def _one_index_per_axis(key: Any, ndim: int) -> list[Any]:
    """`key` with its Ellipsis, written or implied, spelt out as slices."""
    indices = list(key) if isinstance(key, tuple) else [key]
    for position, index in enumerate(indices):
        if isinstance(index, bool) or (getattr(index, "ndim", 1) != 1 and "bool" in str(index.dtype)):
            raise ArgumentTypeError("a QTensor cannot be indexed by a bool or by a mask over several axes")
        if isinstance(index, np.integer) or (hasattr(index, "__index__") and not hasattr(index, "ndim")):
            indices[position] = operator.index(index)
    if not any(index is Ellipsis for index in indices):
        indices.append(Ellipsis)
    missing = ndim - sum(index is not None and index is not Ellipsis for index in indices)
    if missing < 0 or sum(index is Ellipsis for index in indices) > 1:
        raise BadIndexError(f"the index {key!r} has too many parts for a QTensor of {ndim} axes")
    at = next(position for position, index in enumerate(indices) if index is Ellipsis)
    return indices[:at] + [slice(None)] * missing + indices[at + 1 :]
