"""Exact rounding between float formats.

A result that the working type cannot hold is first rounded to odd. That keeps all that a second rounding needs to know,
in any mode, as long as it drops at least two more bits.
"""

from functools import cache
from typing import Any

import ml_dtypes
import numpy as np

from qgen.sim.syntax import Array

ROUNDINGS: dict[str, np.ufunc] = {"rn": np.rint, "rz": np.trunc, "rm": np.floor, "rp": np.ceil}
_FORMATS: dict[str, Any] = {
    "f32": np.float32,
    "f16": np.float16,
    "bf16": ml_dtypes.bfloat16,
    "e4m3": ml_dtypes.float8_e4m3fn,
    "e5m2": ml_dtypes.float8_e5m2,
    "e2m1": ml_dtypes.float4_e2m1fn,
    "ue8m0": ml_dtypes.float8_e8m0fnu,
}
_TINY = np.float32(2.0**-126)
_NAN = np.array(0x7FFF_FFFF, np.uint32).view(np.float32)


@cache
def limits(name: str) -> tuple[int, float, float]:
    """Mantissa bits, the smallest normal number and the largest finite one."""
    info = ml_dtypes.finfo(_FORMATS[name])  # type: ignore[no-untyped-call]
    return int(info.nmant), float(info.smallest_normal), float(info.max)


def flush(x: Array, tiny: float | np.float32 = _TINY) -> Array:
    small = np.abs(x) < tiny
    return x * ~small if np.count_nonzero(small) else x


def canonical(x: Array) -> Array:
    """f32 with the one NaN that the GPU's arithmetic gives."""
    nan = x != x
    return np.where(nan, _NAN, x) if np.count_nonzero(nan) else x


def flush_result(x: Array) -> Array:
    normal = np.abs(x) >= _TINY
    return x if np.count_nonzero(normal) == len(x) else canonical(x * normal)


def saturate(x: Array) -> Array:
    return np.where(x > 0, np.minimum(x, 1), 0)


def relu(x: Array) -> Array:
    return np.where(x <= 0, 0, x)


def two_sum(a: Array, b: Array) -> tuple[Array, Array]:
    """The rounded sum and its exact error (Knuth)."""
    total = a + b
    part = total - a
    return total, (a - (total - part)) + (b - part)


def odd_sum(a: Array, b: Array, mode: str = "rn") -> Array:
    """a + b rounded to odd. `mode` is the rounding to come, which decides the sign of an exact zero."""
    if mode == "rm":
        return -odd_sum(-a, -b)
    total, error = two_sum(a, b)
    inexact = np.abs(error) > 0
    if not np.count_nonzero(inexact):
        return total
    truncated = total.view(f"i{total.itemsize}") - (inexact & ((error < 0) != (total < 0)))
    odd: Array = (truncated | inexact).view(total.dtype)
    return odd


def fma32(a: Array, b: Array, c: Array) -> Array:
    """For results in the normal range. Rounding twice can only go wrong from a float64 midway between two floats."""
    product, addend = a.astype(np.float64) * b.astype(np.float64), c.astype(np.float64)
    total = product + addend
    if np.count_nonzero(total.view(np.uint64).astype(np.uint32) << 3 == 1 << 31):
        total = odd_sum(product, addend)
    return total.astype(np.float32)


def fma64(a: Array, b: Array, c: Array) -> Array:
    """Boldo and Melquiond's emulation, on Dekker's exact product. Exact unless the product's error underflows."""

    def split(x: Array) -> tuple[Array, Array]:
        scaled = x * (2.0**27 + 1)
        high = scaled - (scaled - x)
        return high, x - high

    (a1, a0), (b1, b0), product = split(a), split(b), a * b
    total, error = two_sum(c, product)
    rest = odd_sum(error, ((a1 * b1 - product) + a1 * b0 + a0 * b1) + a0 * b0)
    return np.where(np.isfinite(rest) & (rest != 0), total + rest, total)


@cache
def _values(name: str) -> Array:
    size = np.dtype(_FORMATS[name]).itemsize
    return np.asarray(np.arange(256**size).astype(f"u{size}").view(_FORMATS[name]), np.float32)


def widen(bits: Array, name: str) -> Array:
    """The f32 values of a narrower format."""
    if name == "bf16":
        wide = bits.astype(np.uint32)
        wide <<= 16
        return wide.view(np.float32)
    return _values(name).take(bits, mode="wrap")


def _round(x: Array, name: str, mode: str) -> Array:
    """The f32 or f64 `x` on the grid of a narrower format, as f32."""
    mantissa, tiny, largest = limits(name)
    x = x.astype(np.float64, copy=False)
    binade = (x.view(np.uint64) & 0x7FF << 52).view(np.float64)
    step = np.minimum(np.maximum(binade, tiny), 2.0**1000) * 2.0**-mantissa
    rounded = ROUNDINGS[mode](x / step) * step
    if mode != "rn":
        low, high = -np.inf if mode == "rm" else -largest, np.inf if mode == "rp" else largest
        rounded = np.where(np.isinf(x), x, np.clip(rounded, low, high))
    single: Array = rounded.astype(np.float32)
    return single


def narrow(x: Array, name: str, mode: str = "rn") -> Array:
    """Round f32 or f64 once. Gives f32 as values, and narrower formats as bits."""
    if name == "f32":
        return canonical(x.astype(np.float32, copy=False) if mode == "rn" else _round(x, name, mode))
    if mode != "rn" or x.itemsize == 8:
        x = _round(x, name, mode)
    rounded = x.astype(_FORMATS[name])
    bits = rounded.view(f"u{rounded.itemsize}")
    nan = x != x
    if np.count_nonzero(nan):
        bits[nan] = 0x7 if name == "e2m1" else (1 << 8 * bits.itemsize - 1) - 1
    return bits
