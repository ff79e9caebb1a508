"""A quantized tensor: a format and the arrays that hold its bytes."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from qgen.arrays.assignment import assign
from qgen.arrays.buffers import carved_parts, zeroed_parts
from qgen.arrays.indexing import Index
from qgen.arrays.libraries import TORCH_LIBRARY, view_of
from qgen.arrays.outputs import check_writable
from qgen.arrays.packed import Packed, Plain, check_parts
from qgen.arrays.tensor_scale import check_tensor_scale
from qgen.arrays.view import View
from qgen.errors import ArgumentError
from qgen.formats.catalogue import get, tensor_layout
from qgen.ir import validate
from qgen.ir.dtypes import float_dtype
from qgen.ir.format import Format


class QTensor:
    """Packed codes with their scales and biases. The arrays are wrapped, not copied.

    `tensor_scale` multiplies every value: it is a number, or one for each head, which is axis -3. `dtype` is that of
    the values, and `dequantize`'s default.
    """

    __slots__ = ("_arrays", "_dtype", "_format", "_is_copy", "_packed", "_shared_scales", "_stamps")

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
        self._is_copy = False  # An index array made it, so a write would not reach the tensor that was indexed.
        self._shared_scales: frozenset[str] = frozenset()  # "tokens" or "channels" outside this view use its scales.
        self._dtype = None if dtype is None else float_dtype("dtype", dtype)
        given = {"codes": codes, "scales": scales, "biases": biases}
        parts = {name: view_of(name, array) for name, array in given.items() if array is not None or name == "codes"}
        self._hold(check_parts(self._format, parts, tensor_scale, self._dtype))

    @classmethod
    def _of(cls, packed: Packed) -> "QTensor":
        """Wraps parts that are known to fit, without checking them."""
        tensor = cls.__new__(cls)
        tensor._format, tensor._dtype, tensor._is_copy = packed.layout.format, packed.dtype, False
        tensor._shared_scales = frozenset()
        tensor._hold(packed)
        return tensor

    @classmethod
    def zeros(
        cls,
        format: str | Format,
        shape: Sequence[int],
        dtype: Any = "float16",
        like: Any = None,
        *,
        tensor_scale: Any = None,
    ) -> "QTensor":
        """A tensor whose bytes are all zero, in the library and on the device of the array `like`, or in NumPy."""
        layout, sizes = tensor_layout(format, shape, dtype)
        like = np.empty(0) if like is None else like.codes if isinstance(like, QTensor) else like
        parts = zeroed_parts(layout, sizes, view_of("like", like))
        return cls(format, **parts, tensor_scale=tensor_scale, dtype=dtype)

    @classmethod
    def from_buffer(
        cls,
        format: str | Format,
        buffer: Any,
        shape: Sequence[int],
        dtype: Any = "float16",
        *,
        tensor_scale: Any = None,
    ) -> "QTensor":
        """The bytes [..., n] seen as values [..., *shape], without a copy. docs/formats.md gives the layout.

        n must be at least `qgen.formats.nbytes(format, shape, dtype)`.
        """
        parts = carved_parts(*tensor_layout(format, shape, dtype), view_of("buffer", buffer))
        return cls(format, **parts, tensor_scale=tensor_scale, dtype=dtype)

    def _hold(self, packed: Packed) -> None:
        self._packed, parts = packed, packed.parts
        self._arrays = {name: part.array for name, part in parts.items()}
        self._stamps = [(view.library.stamp, view.array, view.library.stamp(view.array)) for view in packed.operands]

    def packed(self, argument: str) -> Packed:
        """The arrays as they are now: a tensor can be resized or given new storage after it was wrapped.

        NumPy moves an array that others refer to only under `refcheck=False`. That is noticed by its new shape alone.
        """
        for stamp_of, array, stamp in self._stamps:
            if stamp_of(array) != stamp:
                parts = {name: view_of(f"{argument}.{name}", array) for name, array in self._arrays.items()}
                self._hold(check_parts(self._format, parts, self.tensor_scale, self._dtype))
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
    def tensor_scale(self) -> Any:
        """None, a number, or a float32 array with one for each head."""
        packed = self._packed
        return packed.tensor_scale if packed.head_scales is None else packed.head_scales.array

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
        """The size of the codes, scales and biases."""
        return sum(part.nbytes for part in self._packed.parts.values())

    def __len__(self) -> int:
        return self.shape[0]

    def __repr__(self) -> str:
        return f"QTensor({self._format.name}, shape={self.shape}, dtype={self._packed.dtype})"

    def __reduce__(self) -> tuple[Any, ...]:
        codes, scales, biases = (_picklable(self._packed.parts.get(name)) for name in ("codes", "scales", "biases"))
        return QTensor, (self._format, codes, scales, biases, self.tensor_scale, self._packed.dtype)

    def __copy__(self) -> "QTensor":
        """It has the same arrays, which it may write even if they are a copy."""
        tensor = QTensor._of(self.packed("the QTensor"))
        tensor._shared_scales = self._shared_scales
        return tensor

    def _with(self, arrays: dict[str, Any], factor: float | None, head_scales: View | None) -> "QTensor":
        """`arrays` are this tensor's, indexed or permuted alike."""
        old, parts = self._packed, {name: view_of(name, array) for name, array in arrays.items()}
        *leading, row = parts["codes"].shape
        # Libraries differ in where they put the axis of a list of indices.
        if row != old.codes.shape[-1] or any(part.library is not old.codes.library for part in parts.values()):
            new = check_parts(self._format, parts, factor if head_scales is None else head_scales.array, old.dtype)
        else:
            new = Packed(old.layout, (*leading, old.layout.width), parts, factor, old.dtype, head_scales)
        tensor = QTensor._of(new)
        tensor._is_copy, tensor._shared_scales = self._is_copy, self._shared_scales
        return tensor

    def transpose(self, *axes: Any) -> "QTensor":
        """A view with the leading axes permuted, as in NumPy. Given just two axes, it swaps them, as in PyTorch."""
        self.packed("the QTensor")
        given = tuple(axes[0]) if len(axes) == 1 and isinstance(axes[0], tuple | list) else axes
        order = [validate.integer("an axis", axis, -self.ndim, self.ndim - 1) % self.ndim for axis in given]
        if len(order) == 2 and self.ndim > 2:
            swap = {order[0]: order[1], order[1]: order[0]}
            order = [swap.get(axis, axis) for axis in range(self.ndim)]
        fixed = 1 + self._format.spans_tokens
        if sorted(order) != list(range(self.ndim)) or order[-fixed:] != list(range(self.ndim))[-fixed:]:
            raise ArgumentError(
                f"axes are {given}; they must permute {self.ndim} axes and, for {self._format.name}, "
                f"leave the last {fixed} in place"
            )
        old = self._packed
        factor, head_scales = old.tensor_scale, old.head_scales
        if head_scales is not None and order[-3] != self.ndim - 3:
            if head_scales.shape != (1,):
                raise ArgumentError(
                    f"axes are {given}; they must leave axis -3 in place, as tensor_scale lies along it"
                )
            factor, head_scales = check_tensor_scale(head_scales.array), None
        arrays = {name: part.library.permute(part.array, tuple(order)) for name, part in old.parts.items()}
        return self._with(arrays, factor, head_scales)

    def __getitem__(self, key: Any) -> "QTensor":
        """A view, or a copy if the index holds a list or an array."""
        packed = self.packed("the QTensor")
        index = Index(packed, key)
        tensor = self._with(index.take(), *index.tensor_scale())
        # PyTorch takes an array of no axes for an integer, and gives a view.
        tensor._is_copy |= index.is_advanced and not tensor._packed.codes.overlaps([packed.codes])
        tensor._shared_scales = index.shared_scales(self._shared_scales)
        return tensor

    def __setitem__(self, key: Any, value: "QTensor") -> None:
        """Moves packed rows of the same format. If it raises, nothing was written."""
        if self._is_copy:
            raise ArgumentError(
                "this QTensor is a copy, as a list or an array was its index, so the write would not reach the "
                "original; use one index, as in pool[index] = ..."
            )
        index = Index(self.packed("the QTensor"), key)
        if shared := index.shared_scales(self._shared_scales):
            whole = f"blocks of {self._packed.layout.token_unit} tokens" if "tokens" in shared else "rows"
            raise ArgumentError(
                f"{min(shared)} outside the index share its scales, and would change; {self._format.name} takes only "
                f"whole {whole}"
            )
        assign(index, packed_of("the value", value))


def _picklable(part: View | None) -> Any:
    """PyTorch pickles uint32 and float8, but cannot load them again."""
    if part and part.library is TORCH_LIBRARY and (part.dtype == "uint32" or part.dtype.startswith("float8")):
        return part.array.view(part.library.dtype("int32" if part.dtype == "uint32" else "uint8"))
    return part and part.array


def check_destination(argument: str, tensor: QTensor, packed: Packed) -> None:
    """Raises unless what a kernel writes to `packed`, the tensor's parts, reaches the caller."""
    if tensor._is_copy:
        raise ArgumentError(
            f"{argument} is a copy, as a list or an array was its index, so the write would not reach the original; "
            "use `pool[index] = qgen.quantize(...)`"
        )
    for name, part in packed.parts.items():
        check_writable(f"{argument}.{name}", part)
    if packed.has_aliased_parts:
        raise ArgumentError(f"{argument}'s codes, scales and biases share memory")


def packed_of(argument: str, tensor: Any, like: View | None = None) -> Packed:
    """A QTensor's parts, or a plain array as a tensor in the format of its dtype."""
    if isinstance(tensor, QTensor):
        return tensor.packed(argument)
    return Plain(argument, view_of(argument, tensor, like))
