"""A quantized tensor: a format and the arrays that hold its bytes."""

import math
import operator
from typing import Any

import numpy as np

from qgen.arrays.libraries import view_of
from qgen.arrays.packed import Packed, Plain, check_parts
from qgen.arrays.view import View
from qgen.errors import ArgumentError, ArgumentTypeError
from qgen.formats.catalogue import get
from qgen.ir import validate
from qgen.ir.dtypes import ITEMSIZE, float_dtype
from qgen.ir.format import Format


def check_tensor_scale(tensor_scale: Any) -> float | None:
    if tensor_scale is None:
        return None
    value = float(np.float32(validate.real("tensor_scale", tensor_scale)))
    if value < 2.0**-126:
        raise ArgumentError(f"tensor_scale is {tensor_scale}; it must be a positive, normal float32")
    return value


class QTensor:
    """Packed codes with their scales and biases. The arrays are wrapped, not copied.

    `tensor_scale` multiplies every value. `dtype` is that of the values, and `dequantize`'s default.
    """

    __slots__ = ("_arrays", "_dtype", "_format", "_packed", "_stamps", "_tensor_scale")

    def __init__(
        self,
        format: str | Format,
        codes: Any,
        scales: Any = None,
        biases: Any = None,
        tensor_scale: Any = None,
        dtype: Any = None,
    ) -> None:
        self._format = get(format)
        self._tensor_scale = check_tensor_scale(tensor_scale)
        self._dtype = None if dtype is None else float_dtype("dtype", dtype)
        given = {"codes": codes, "scales": scales, "biases": biases}
        self._check(
            {name: view_of(name, array) for name, array in given.items() if array is not None or name == "codes"}
        )

    @classmethod
    def _of(cls, packed: Packed) -> "QTensor":
        """Around parts that are known to fit."""
        tensor = cls.__new__(cls)
        tensor._format, tensor._tensor_scale, tensor._dtype = packed.layout.format, packed.tensor_scale, packed.dtype
        tensor._hold(packed)
        return tensor

    def _check(self, parts: dict[str, View]) -> None:
        self._hold(check_parts(self._format, parts, self._tensor_scale, self._dtype))

    def _hold(self, packed: Packed) -> None:
        self._packed, parts = packed, packed.parts
        self._arrays = {name: part.array for name, part in parts.items()}
        self._stamps = [(part.library.stamp, part.array, part.library.stamp(part.array)) for part in parts.values()]

    def packed(self, argument: str) -> Packed:
        """The arrays as they are now: a tensor can be resized or given new storage after it was wrapped.

        NumPy moves an array that others refer to only under `refcheck=False`. That is noticed by its new shape alone.
        """
        for stamp_of, array, stamp in self._stamps:
            if stamp_of(array) != stamp:
                self._check({name: view_of(f"{argument}.{name}", array) for name, array in self._arrays.items()})
                break
        return self._packed

    @property
    def format(self) -> Format:
        return self._format

    @property
    def codes(self) -> Any:
        return self._arrays["codes"]

    @property
    def scales(self) -> Any:
        return self._arrays.get("scales")

    @property
    def biases(self) -> Any:
        return self._arrays.get("biases")

    @property
    def tensor_scale(self) -> float | None:
        return self._tensor_scale

    @property
    def shape(self) -> tuple[int, ...]:
        return self._packed.shape

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def dtype(self) -> Any:
        """A dtype of the library that holds the codes."""
        return self._packed.codes.library.dtype(self._packed.dtype)

    @property
    def nbytes(self) -> int:
        return sum(part.nbytes for part in self._packed.parts.values())

    def __len__(self) -> int:
        return self.shape[0]

    def __repr__(self) -> str:
        return f"QTensor({self._format.name}, shape={self.shape}, dtype={self._packed.dtype})"

    def __reduce__(self) -> tuple[Any, ...]:
        return QTensor, (self._format, self.codes, self.scales, self.biases, self._tensor_scale, self._packed.dtype)

    def _with(self, arrays: dict[str, Any]) -> "QTensor":
        """`arrays` are this tensor's, indexed or permuted alike."""
        old, parts = self._packed, {name: view_of(name, array) for name, array in arrays.items()}
        *leading, row = parts["codes"].shape
        # Libraries differ in where they put the axis of a list of indices.
        if row != old.codes.shape[-1] or any(part.library is not old.codes.library for part in parts.values()):
            return QTensor(self._format, **arrays, tensor_scale=self._tensor_scale, dtype=old.dtype)
        return QTensor._of(Packed(old.layout, (*leading, old.layout.width), parts, old.tensor_scale, old.dtype))

    def transpose(self, *axes: Any) -> "QTensor":
        """A view with the leading axes permuted, as in NumPy. Given just two axes, it swaps them, as in PyTorch."""
        self.packed("the QTensor")
        given = tuple(axes[0]) if len(axes) == 1 and isinstance(axes[0], tuple | list) else axes
        order = [validate.integer("an axis", axis, -self.ndim, self.ndim - 1) % self.ndim for axis in given]
        if len(order) == 2 and self.ndim > 2:
            swap = {order[0]: order[1], order[1]: order[0]}
            order = [swap.get(axis, axis) for axis in range(self.ndim)]
        fixed = 2 if self._format.axis == "token" else 1
        if sorted(order) != list(range(self.ndim)) or order[-fixed:] != list(range(self.ndim))[-fixed:]:
            raise ArgumentError(
                f"axes are {given}; they must permute {self.ndim} axes and, for {self._format.name}, "
                f"leave the last {fixed} in place"
            )
        parts = self._packed.parts
        return self._with({name: part.library.permute(part.array, tuple(order)) for name, part in parts.items()})

    def __getitem__(self, key: Any) -> "QTensor":
        self.packed("the QTensor")
        *leading, channels = _one_index_per_axis(key, self.ndim)
        layout, is_whole = self._packed.layout, isinstance(channels, slice) and channels == slice(None)
        code_channels, scale_channels = (channels, channels) if is_whole else self._channels(channels)
        code_key = (*leading, code_channels)
        if layout.token_block > 1:
            first, end = self._block_slice("token", leading[-1], self.shape[-2], layout.token_block, whole_blocks=False)
            leading[-1] = _covering(first, end, layout.token_block)
        scale_key = (*leading, scale_channels)
        try:
            arrays = {name: array[code_key if name == "codes" else scale_key] for name, array in self._arrays.items()}
        except IndexError as error:
            raise _IndexError(f"the index does not fit a QTensor of shape {self.shape}: {error}") from None
        return self._with(arrays)

    def _channels(self, channels: Any) -> tuple[slice, slice]:
        """Where those lie in a row of codes, and in a row of scales."""
        layout, codes = self._packed.layout, self._packed.codes
        word_bits = 8 * max(ITEMSIZE[layout.code_dtype], ITEMSIZE[codes.dtype])
        block = layout.channel_block if isinstance(self._format.block, int) else 1  # any part of a row keeps its scale
        unit = math.lcm(block, word_bits // math.gcd(word_bits, layout.bits))
        start, stop = self._block_slice("last", channels, layout.width, unit, whole_blocks=True)

        def code_index(channel: int) -> int:
            headers = channel // layout.channel_block * layout.header_bytes
            return (channel * layout.bits // 8 + headers) // ITEMSIZE[codes.dtype]

        return slice(code_index(start), code_index(stop)), _covering(start, stop, layout.channel_block)

    def _block_slice(self, axis: str, index: Any, size: int, unit: int, whole_blocks: bool) -> tuple[int, int]:
        if isinstance(index, slice):
            start, stop, step = index.indices(size)
            if step == 1 and start >= stop:
                return 0, 0
            if step == 1 and start % unit == 0 and (stop % unit == 0 or stop == size or not whole_blocks):
                return start, stop
        ends = "starts and ends" if whole_blocks else "starts"
        raise ArgumentError(
            f"the index into the {axis} axis is {index!r}; for {self._format.name} it must be a slice of step 1 that "
            f"{ends} at a multiple of {unit}"
        )


class _IndexError(ArgumentError, IndexError):
    """Also an IndexError, which is what ends iteration over the first axis."""


def _covering(start: int, stop: int, block: int) -> slice:
    return slice(start // block, -(-stop // block))


def _one_index_per_axis(key: Any, ndim: int) -> list[Any]:
    """`key` with its Ellipsis, written or implied, spelt out as slices."""
    indices = list(key) if isinstance(key, tuple) else [key]
    for position, index in enumerate(indices):
        if isinstance(index, bool) or (getattr(index, "ndim", 0) > 1 and "bool" in str(index.dtype)):
            raise ArgumentTypeError("a QTensor cannot be indexed by a bool or by a mask over several axes")
        if isinstance(index, np.integer):
            indices[position] = operator.index(index)
    if not any(index is Ellipsis for index in indices):
        indices.append(Ellipsis)
    missing = ndim - sum(index is not None and index is not Ellipsis for index in indices)
    if missing < 0 or sum(index is Ellipsis for index in indices) > 1:
        raise _IndexError(f"the index {key!r} has too many parts for a QTensor of {ndim} axes")
    at = next(position for position, index in enumerate(indices) if index is Ellipsis)
    return indices[:at] + [slice(None)] * missing + indices[at + 1 :]


def packed_of(argument: str, tensor: Any, like: View | None = None) -> Packed:
    """A QTensor's parts, or a plain array as a tensor in the format of its dtype."""
    if isinstance(tensor, QTensor):
        return tensor.packed(argument)
    return Plain(argument, view_of(argument, tensor, like))
