"""The arrays of a tensor in some format, checked against that format."""

from collections.abc import Hashable
from functools import cached_property
from typing import Any

from qgen.arrays.shapes import by_shape
from qgen.arrays.tensor_scale import head_scales_for
from qgen.arrays.view import View
from qgen.errors import ArgumentError, ArgumentTypeError
from qgen.formats.catalogue import row_layout
from qgen.ir.dtypes import FLOAT8, FLOATS, ITEMSIZE
from qgen.ir.format import Format
from qgen.ir.layout import RowLayout


class Packed:
    """A tensor's parts: its codes, then scales and biases where the format has them. `dtype` is that of the values.

    `head_scales` is float32 [heads] on the codes' device. It takes the place of `tensor_scale`, and is not a part.
    """

    def __init__(
        self,
        layout: RowLayout,
        shape: tuple[int, ...],
        parts: dict[str, View],
        tensor_scale: float | None,
        dtype: str,
        head_scales: View | None = None,
    ) -> None:
        self.head_scales = head_scales
        self.layout, self.shape, self.tensor_scale, self.dtype = layout, shape, tensor_scale, dtype
        self.parts, self.views, self.codes = parts, tuple(parts.values()), parts["codes"]
        self.factor, self.tokens = tensor_scale or 1.0, shape[2] if len(shape) > 2 else 0
        # This is its part of an attention call's shape. The format's text is quicker to hash than the format.
        self.form: Hashable = (
            layout.format._text, layout.scale_type, shape[:2], shape[3:], self.codes.device, head_scales is None,
            *[(view.dtype, view.row_alignment()) for view in self.views],
        )  # fmt: skip

    @cached_property
    def whole_form(self) -> Hashable:
        """Its part of the shape of a call whose plan depends on every size and stride."""
        factors = self.head_scales and self.head_scales.whole_form()
        return self.layout.format._text, factors, self.dtype, *map(View.whole_form, self.views)

    @property
    def operands(self) -> tuple[View, ...]:
        """Its parts, then any scales of its heads."""
        return self.views if self.head_scales is None else (*self.views, self.head_scales)

    @property
    def has_aliased_parts(self) -> bool:
        """Whether two parts begin at one address, so that writing one would spoil the other."""
        views = self.views
        return len(views) > 1 and len({part.address for part in views}) < len(views) and 0 not in self.shape

    def begins_with(self, other: "Packed") -> bool:
        """Whether `other` is a view of this tensor's first channels, so that it holds their values at all times."""
        if not self.layout.begins_with(other.layout) or not all(map(View.begins_with, self.views, other.views)):
            return False
        if self.head_scales is None or other.head_scales is None:
            return self.head_scales is other.head_scales and self.factor == other.factor
        return self.head_scales.begins_with(other.head_scales)


class Plain(Packed):
    """An array, as a tensor in the format of its dtype. Each call makes one, so it puts off what few calls need."""

    factor, tensor_scale, head_scales = 1.0, None, None

    def __init__(self, argument: str, view: View) -> None:
        if view.dtype not in FLOATS:
            raise ArgumentTypeError(
                f"{argument} has dtype {view.dtype}; it must be float16, bfloat16 or float32, or a QTensor of packed "
                "bytes"
            )
        self.codes, self.views, self.dtype = view, (view,), view.dtype
        self.shape = shape = view.shape
        self.tokens = shape[2] if len(shape) > 2 else 0
        self.form = shape[:2], shape[3:], view.dtype, view.device, view.row_alignment()

    @cached_property
    def layout(self) -> RowLayout:  # type: ignore[override]
        return row_layout(self.dtype, self.shape[-1] if self.shape else 0, self.dtype)

    @cached_property
    def parts(self) -> dict[str, View]:  # type: ignore[override]
        return {"codes": self.codes}


def check_parts(format: Format, parts: dict[str, View], tensor_scale: Any, dtype: str | None) -> Packed:
    codes = parts["codes"]
    rows = [(name, part.dtype, part.device) for name, part in parts.items()]
    layout, source_dtype = _layout_of((format._text, len(codes.shape), codes.shape[-1:], *rows), format, parts)
    for name, (shape, _) in layout.parts(codes.shape[:-1]).items():
        if name != "codes" and parts[name].shape != shape:
            raise ArgumentError(
                f"{name} has shape {parts[name].shape}; {format.name} codes of shape {codes.shape} need {shape}"
            )
    shape = (*codes.shape[:-1], layout.width)
    factor, head_scales = head_scales_for(tensor_scale, shape, codes)
    return Packed(layout, shape, parts, factor, dtype or source_dtype, head_scales)


@by_shape
def _layout_of(format: Format, parts: dict[str, View]) -> tuple[RowLayout, str]:
    """Also returns the dtype that the values had, as far as the parts tell."""
    apart = format.scale is not None and format.layout == "stream"
    for name, needed in (("scales", apart), ("biases", apart and (format.bias or bool(format.center)))):
        if needed != (name in parts):
            raise ArgumentError(f"{format.name} {'needs' if needed else 'has no separate'} {name}")
    codes = parts["codes"]
    least_rank = 1 + format.spans_tokens
    if len(codes.shape) < least_rank:
        raise ArgumentError(f"codes has shape {codes.shape}; {format.name} needs at least {least_rank} axes")
    for name, part in parts.items():
        allowed = _code_dtypes(format) if name == "codes" else _scale_dtypes(format, name, parts["scales"])
        if part.dtype not in allowed:
            raise ArgumentTypeError(f"{name} has dtype {part.dtype}; {format.name} takes {' or '.join(allowed)}")
        if part.device != codes.device:
            raise ArgumentError(f"{name} is on {part.place} but codes is on {codes.place}")

    source_dtype = parts["scales"].dtype if format.scale == "input" else "float32"
    return row_layout(format, _width(format, codes), source_dtype), source_dtype


def _width(format: Format, codes: View) -> int:
    row_bits = codes.shape[-1] * ITEMSIZE[codes.dtype] * 8
    values, bits = 1, format.element.bits
    if format.layout == "records":
        values, bits = 32, 8 * row_layout(format, 32, "float32").record_bytes
    if row_bits % bits:
        unit = f"{bits}-bit codes" if values == 1 else f"{bits // 8}-byte records"
        raise ArgumentError(f"codes has rows of {row_bits // 8} bytes; {format.name} needs a whole number of {unit}")
    return row_bits // bits * values


def _code_dtypes(format: Format) -> tuple[str, ...]:
    if format.is_plain:
        return (format.element.name,)
    signed_words = ["int32"] if format.storage == "uint32" else []  # PyTorch has little support for uint32
    as_float8 = [FLOAT8[format.element.name]] if format.element.name in FLOAT8 and format.layout == "stream" else []
    return tuple(dict.fromkeys([format.storage, "uint8", *signed_words, *as_float8]))


def _scale_dtypes(format: Format, part: str, scales: View) -> tuple[str, ...]:
    assert format.scale is not None
    if format.center:
        return ("int8",) if part == "scales" else ("int32",)
    if format.scale == "input":
        return (scales.dtype,) if scales.dtype in FLOATS else FLOATS
    return ("uint8", FLOAT8[format.scale]) if format.scale in FLOAT8 else (format.scale,)
