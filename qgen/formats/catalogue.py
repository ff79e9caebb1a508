"""Formats by name, and their layout for a given row."""

import re
from collections.abc import Sequence
from functools import cache, lru_cache
from typing import Any

from qgen.errors import ArgumentError, ArgumentTypeError
from qgen.formats.builtin import BUILTIN
from qgen.ir import rounding, validate
from qgen.ir.dtypes import float_dtype
from qgen.ir.format import Format
from qgen.ir.layout import RowLayout, misfit


def names() -> list[str]:
    """The names of the built-in formats."""
    return list(BUILTIN)


def get(format: str | Format) -> Format:
    """The built-in format of that name. A Format is returned as it is."""
    if isinstance(format, Format):
        return format
    if not isinstance(format, str):
        raise ArgumentTypeError(f"format is {format!r}; it must be a Format or a format's name")
    if format not in BUILTIN:
        raise ArgumentError(
            f"format {format!r} is unknown; the nearest are {validate.nearest(format, BUILTIN)} "
            "(`qgen formats` lists all)"
        )
    return _build(format)


@cache
@rounding.to_nearest()
def _build(name: str) -> Format:
    return BUILTIN[name](name=name)


def nbytes(format: str | Format, shape: Sequence[int], dtype: Any = "float16") -> int:
    """The bytes that `QTensor.from_buffer` needs for values of that shape and dtype."""
    layout, sizes = tensor_layout(format, shape, dtype)
    return layout.buffer_bytes(sizes[:-1])


def tensor_layout(format: str | Format, shape: Sequence[int], dtype: Any) -> tuple[RowLayout, tuple[int, ...]]:
    """The layout of the rows of a tensor that a caller describes, and its shape, checked."""
    format = get(format)
    if not isinstance(shape, tuple | list):
        raise ArgumentTypeError(f"shape is {shape!r}; it must be a tuple of integers")
    sizes = tuple(validate.integer(f"shape[{axis}]", size, 0, 2**63 - 1) for axis, size in enumerate(shape))
    if len(sizes) < 1 + format.spans_tokens:
        raise ArgumentError(f"shape is {sizes}, which is too few axes for {format.name}")
    return row_layout(format, sizes[-1], float_dtype("dtype", dtype)), sizes


def row_layout(format: str | Format, width: int, dtype: str) -> RowLayout:
    """The layout of rows of `width` values of `dtype`."""
    format = get(format)
    scale_type = dtype if format.scale == "input" else "int8" if format.center else format.scale
    return _row_layout(format, format.name, width, scale_type)


@lru_cache(maxsize=1024)
def _row_layout(format: Format, name: str, width: int, scale_type: str | None) -> RowLayout:
    if reason := misfit(format, width):
        family = re.sub(r"(?<=_g)\d+$", "", name)
        fitting = [other for other in BUILTIN if other.startswith(family) and not misfit(get(other), width)]
        advice = f"groups that fit: {', '.join(fitting)}" if fitting else "int8 and the fp8 formats fit any size"
        raise ArgumentError(f"{name} cannot store a last axis (head size) of {width}, which {reason}; {advice}")
    return RowLayout(format, width, scale_type)
