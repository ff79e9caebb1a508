"""Codes and their values, by listing every value that an element can take."""

from typing import Any

import ml_dtypes
import numpy as np

from qgen.ir.dtypes import FLOAT8, NUMPY
from qgen.ir.element import Element
from qgen.ir.format import Format

Array = np.ndarray[Any, Any]


def values_by_code(element: Element) -> Array:
    """The float32 value of each code, for elements of at most 8 bits."""
    codes = np.arange(2**element.bits)
    if element.kind == "table":
        return np.array(element.levels, np.float32)
    if element.kind == "float":
        dtype = ml_dtypes.float4_e2m1fn if element.bits == 4 else NUMPY[FLOAT8[element.name]]
        return codes.astype(np.uint8).view(dtype).astype(np.float32)
    if element.kind == "signed":
        codes = np.where(codes < len(codes) // 2, codes, codes - len(codes))
    return codes.astype(np.float32)


def nearest_codes(format: Format, x: Array) -> Array:
    """The uint8 code of the element nearest to each of the float32 `x`."""
    element = format.element
    values = values_by_code(element)
    if element.kind != "float":
        order = np.argsort(values)
        x = np.where(np.isnan(x), np.float32(0), x)
        return order[_nearest(values[order], x, "lower" if element.kind == "table" else format.rounding)].astype("u1")

    sign_bit = len(values) // 2
    magnitudes = values[:sign_bit][np.isfinite(values[:sign_bit])]
    if not format.saturate:
        magnitudes = np.append(magnitudes, 2 * magnitudes[-1] - magnitudes[-2])  # The next code is infinity.
    codes = _nearest(magnitudes, np.abs(x), format.rounding)
    if element.bits == 4:  # E2M1 has no NaN, and takes -0 for 0.
        return np.where(np.isnan(x), 0, codes + sign_bit * (x < 0)).astype(np.uint8)
    return np.asarray(np.where(np.isnan(x), 0x7F, codes) + sign_bit * np.signbit(x), np.uint8)


def _nearest(ascending: Array, x: Array, ties: str) -> Array:
    """Positions in `ascending`. Midpoints are float32, as in a kernel; only a table's can be inexact."""
    midpoints = ((ascending[:-1].astype(np.float64) + ascending[1:]) / 2).astype(np.float32)
    lower, upper = np.searchsorted(midpoints, x, "left"), np.searchsorted(midpoints, x, "right")
    if ties == "lower":
        return np.asarray(lower)
    return np.where(x > 0 if ties == "away" else lower % 2 == 1, upper, lower)


def saturate(result: Array, source: Array, limit: Any) -> Array:
    """`result` held within `limit` of 0, unless it stems from an infinite `source`."""
    return np.where(np.isinf(source), result, np.clip(result, -limit, limit))
