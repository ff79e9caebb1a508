"""cvt, between all integer and float types."""

from collections.abc import Callable
from typing import Any

import numpy as np

from qgen.sim.isa import numerics
from qgen.sim.isa.numerics import ROUNDINGS, flush, narrow, widen
from qgen.sim.isa.opcode import Builder, Opcode, instruction, is_float
from qgen.sim.isa.operands import FLUSHED, pure, same_length
from qgen.sim.syntax import DTYPES, Array, Unsupported

_TO_INTEGER = {f"{mode}i": function for mode, function in ROUNDINGS.items()}


@instruction("cvt")
def _convert(op: Opcode) -> Builder:
    if op.take("pack"):
        return _pack_integers(op)
    result, source = op.types
    if not is_float(result) and not is_float(source):
        dtype = DTYPES[result]
        if not op.take("sat"):
            return pure(lambda a: a.astype(dtype), result, source)
        low, high = np.iinfo(dtype), np.iinfo(DTYPES[source])
        return pure(lambda a: a.clip(max(low.min, high.min), min(low.max, high.max)).astype(dtype), result, source)
    ftz = bool(op.take("ftz"))
    read_as = FLUSHED if ftz and source == "f32" else source
    if not is_float(result):
        op.take("sat")
        to_integer, dtype = _TO_INTEGER[op.need(*_TO_INTEGER)], DTYPES[result]
        return pure(lambda a: _clamped(to_integer(_values(a, source)), dtype, source), result, read_as)
    encode = _encoder(op, result, source, ftz)
    if result.endswith("x2") and not source.endswith("x2"):
        # The first source goes to the upper half.
        return pure(lambda a, b: encode(np.stack(same_length(b, a), axis=1).ravel()), result, read_as, read_as)
    if result == "f64" and not is_float(source):
        return pure(lambda a: encode(a.astype(np.float64)), result, read_as)
    return pure(lambda a: encode(_values(a, source)), result, read_as)


def _values(a: Array, type_name: str) -> Array:
    """A source as f32 or f64: exact, or rounded to odd. A pair gives two values, the low one first."""
    name = type_name.removesuffix("x2")
    if name in ("f32", "f64"):
        return a
    if name == "e2m1":
        return widen(np.stack([a & 0xF, a >> 4], axis=1).ravel(), name)
    if is_float(name):
        return widen(a.view(np.uint16 if name in ("f16", "bf16") else np.uint8), name)
    if a.itemsize < 8:
        return a.astype(np.float32 if a.itemsize < 4 else np.float64)
    return numerics.odd_sum((a >> 32).astype(np.float64) * 2.0**32, (a & 0xFFFF_FFFF).astype(np.float64))


def _clamped(x: Array, dtype: np.dtype[Any], source: str) -> Array:
    info, x = np.iinfo(dtype), x.astype(np.float64)
    result = np.where(x >= float(info.max), dtype.type(info.max), np.maximum(x, float(info.min)).astype(dtype))
    nan = 1 << info.bits - 1 if source == "f64" or info.bits == 64 else 0
    return np.where(x != x, np.array(nan, np.uint64).astype(dtype), result)


def _encoder(op: Opcode, result: str, source: str, ftz: bool) -> Callable[[Array], Array]:
    name, dtype = result.removesuffix("x2"), DTYPES[result]
    to_integer, mode = _TO_INTEGER.get(op.take(*_TO_INTEGER)), op.take(*ROUNDINGS, "rna") or "rn"
    clamp, finite = op.take("sat", "relu"), op.take("satfinite")
    if (name == "f64" and mode != "rn" and source in ("s64", "u64")) or (mode == "rna" and name != "tf32"):
        raise Unsupported(f"the simulator cannot round to .{name} by .{mode}")
    largest = numerics.limits("f32" if name == "tf32" else name)[2] if finite else np.inf

    def encode(x: Array) -> Array:
        if to_integer:
            x = to_integer(x)
        if clamp:
            x = numerics.saturate(x) if clamp == "sat" else numerics.relu(x)
        if finite:
            x = x.clip(-largest, largest)
        if name == "f64":
            return x.astype(np.float64)
        if name == "tf32":
            return _to_tf32(x, mode, bool(finite))
        if name == "ue8m0":
            return _to_exponent(x, mode).view(dtype)
        bits = narrow(x, name, mode)
        if name == "e2m1":
            bits = bits[::2] | bits[1::2] << 4
        return flush(bits) if ftz and name == "f32" else bits.view(dtype)

    return encode


def _to_tf32(x: Array, mode: str, finite: bool) -> Array:
    bits = x.view(np.uint32)
    half = 0x1000 if mode == "rna" else 0xFFF + (bits >> 13 & 1) if mode == "rn" else 0
    rounded = (bits + half) & 0xFFFF_E000
    if finite:
        rounded = np.where(np.isinf(rounded.view(np.float32)), bits & 0xFFFF_E000, rounded)
    return np.where(x != x, np.uint32(0x7FFF_E000), rounded)


def _to_exponent(x: Array, mode: str) -> Array:
    magnitude = np.abs(x).astype(np.float64)
    fraction, exponent = np.frexp(np.maximum(magnitude, 2.0**-127))
    code = exponent + 126 + ((fraction > 0.5) & (mode == "rp"))
    return np.where(np.isfinite(x), code, 0xFF).astype(np.uint8)


def _pack_integers(op: Opcode) -> Builder:
    op.need("sat")
    narrow_type = op.take("u4", "s4", "u2", "s2") or op.types[0]
    bits = int(narrow_type[1:])
    low = -(1 << bits - 1) if narrow_type[0] == "s" else 0
    mask = (1 << bits) - 1

    def pack(a: Array, b: Array, rest: Array | None = None) -> Array:
        pair: Array = (a.clip(low, low + mask) & mask) << bits | b.clip(low, low + mask) & mask
        return pair if rest is None else pair | rest << 2 * bits

    return pure(pack, "s32", *["s32"] * (2 if bits == 16 else 3))
