"""Floating-point arithmetic in f64, f32, f16 and bf16, single or packed in pairs."""

from collections.abc import Callable
from typing import TypeAlias

import numpy as np

from qgen.sim.isa import numerics
from qgen.sim.isa.numerics import ROUNDINGS, flush, narrow, odd_sum, widen
from qgen.sim.isa.opcode import Builder, Opcode, instruction
from qgen.sim.isa.operands import FLUSHED, elementwise, pure, same_length
from qgen.sim.machine import Step
from qgen.sim.syntax import DTYPES, Array, Instruction, Unsupported

Function: TypeAlias = Callable[..., Array]


def half_values(bits: Array, name: str, ftz: bool) -> Array:
    """The f32 values of f16 or bf16 registers. A pair gives two values, the low half first."""
    values = widen(bits.view(np.uint16), name)
    return flush(values, numerics.limits(name)[1]) if ftz else values


def _lift(op: Opcode, function: Function, count: int, mode: str = "rn") -> Builder:
    """Wrap a function of values with the opcode's type, .ftz, .sat and .relu. It may return a wider float."""
    ftz = bool(op.take("ftz"))
    if clamp := op.take("sat", "relu"):
        inner, limit = function, numerics.saturate if clamp == "sat" else numerics.relu
        function = lambda *x: limit(inner(*x))  # noqa: E731
    if op.name in ("add", "sub", "fma") and op.types in (["f32", "f16"], ["f32", "bf16"]) and not ftz:
        return _mixed(function, op.types[1], count, mode)
    type_name, name = op.type, op.type.removesuffix("x2")
    if name == "f64":
        if mode != "rn":
            raise Unsupported("f64 arithmetic rounds only to nearest in the simulator")
        if ftz:
            return pure(lambda *x: flush(function(*(flush(each, 2.0**-1022) for each in x)), 2.0**-1022), name, name)
        return pure(function, name, *[name] * count)
    if name == "f32":
        if not ftz:
            return elementwise(lambda *x: narrow(function(*x), name, mode), type_name, count)
        finish = numerics.flush_result
        if mode != "rn" or type_name != name:
            return elementwise(lambda *x: finish(narrow(function(*map(flush, x)), name, mode)), type_name, count)
        return pure(lambda *x: finish(function(*x).astype(np.float32, copy=False)), name, *[FLUSHED] * count)
    dtype, exponent = DTYPES[type_name], 0x7C00 if name == "f16" else 0x7F80

    def on_halves(*sources: Array) -> Array:
        bits = narrow(function(*[half_values(source, name, ftz) for source in same_length(*sources)]), name, mode)
        return (np.where(bits & exponent, bits, bits & 0x8000) if ftz else bits).view(dtype)

    return pure(on_halves, type_name, *[type_name] * count)


def _mixed(function: Function, half: str, count: int, mode: str) -> Builder:
    """The last source and the result are f32, and the other sources are halves."""

    def mixed(*sources: Array) -> Array:
        return narrow(function(*[widen(source, half) for source in sources[:-1]], sources[-1]), "f32", mode)

    return pure(mixed, "f32", *[half] * (count - 1), "f32")


def _double(x: Array) -> Array:
    return x.astype(np.float64, copy=False)


@instruction("add", "sub", on="float")
def _add(op: Opcode) -> Builder:
    # f32 has more than twice the bits of a half, so rounding to it first changes no sum or product of halves.
    mode, sign = op.take(*ROUNDINGS) or "rn", 1 if op.name == "add" else -1
    if mode == "rn":
        return _lift(op, np.add if sign > 0 else np.subtract, 2)
    return _lift(op, lambda a, b: odd_sum(_double(a), sign * _double(b), mode), 2, mode)


@instruction("mul", on="float")
def _multiply(op: Opcode) -> Builder:
    mode = op.take(*ROUNDINGS) or "rn"
    return _lift(op, np.multiply if mode == "rn" else lambda a, b: _double(a) * b, 2, mode)


@instruction("fma", "mad", on="float")
def _fused(op: Opcode) -> Builder:
    mode, result = op.need(*ROUNDINGS), op.types[0].removesuffix("x2")
    if result == "f64":
        return _lift(op, numerics.fma64, 3, mode)
    if result == "f32" and mode == "rn" and "ftz" in op.modifiers:
        return _lift(op, numerics.fma32, 3)
    if result == "f16":
        return _lift(op, lambda a, b, c: odd_sum(a * b, c, mode), 3, mode)
    return _lift(op, lambda a, b, c: odd_sum(_double(a) * _double(b), _double(c), mode), 3, mode)


def _full_range_divide(a: Array, b: Array) -> Array:
    fraction, exponent = np.frexp(1 / _double(b))
    quotient: Array = a * np.ldexp(_double(fraction.astype(np.float32)), exponent)
    return quotient


@instruction("div", on="float")
def _divide(op: Opcode) -> Builder:
    # The fast forms multiply by a rounded reciprocal, as the hardware does, so they can miss by an ulp.
    mode = op.need("approx", "full", *ROUNDINGS)
    if mode in ROUNDINGS:
        return _lift(op, np.divide if mode == "rn" else lambda a, b: _double(a) / b, 2, mode)
    return _lift(op, _full_range_divide if mode == "full" else lambda a, b: a * flush(1 / b), 2)


_FUNCTIONS: dict[str, Function] = {
    "rcp": np.reciprocal,
    "sqrt": np.sqrt,
    "rsqrt": lambda x: 1 / np.sqrt(x),
    "ex2": np.exp2,
    "lg2": np.log2,
    "sin": np.sin,
    "cos": np.cos,
}


@instruction(*_FUNCTIONS)
def _function(op: Opcode) -> Builder:
    mode, function = op.need("approx", *(ROUNDINGS if op.name in ("rcp", "sqrt") else ())), _FUNCTIONS[op.name]
    return _lift(op, lambda x: function(_double(x)), 1, "rn" if mode == "approx" else mode)


@instruction("tanh")
def _tanh(op: Opcode) -> Builder:
    """Truncated to the documented error: 2^-11 relative in f32, about 2^-11 absolute in f16 and 2^-8 in bf16."""
    op.need("approx")

    def tanh(x: Array) -> Array:
        exact = np.tanh(_double(x)).astype(np.float32)
        return np.where(np.abs(x) < 2.0**-126, x, (exact.view(np.uint32) & 0xFFFF_F000).view(np.float32))

    return _lift(op, tanh, 1, "rn" if op.type == "f32" else "rz")


@instruction("min", "max", on="float")
def _extreme(op: Opcode) -> Builder:
    keeps_nan, is_min = bool(op.take("NaN")), op.name == "min"
    choose = ((np.fmax, np.fmin), (np.maximum, np.minimum))[keeps_nan][is_min]
    xorsign, absolute = op.take("xorsign"), op.take("abs")

    def of_two(a: Array, b: Array) -> Array:
        # Multiplying by one quiets signalling NaNs, which NumPy would not skip. Of two zeros, -0 is the smaller.
        result: Array = choose(a * 1, b * 1)
        if np.count_nonzero(tie := a == b):
            bits = f"u{a.itemsize}"
            signed = (np.bitwise_or if is_min else np.bitwise_and)(a.view(bits), b.view(bits))
            return np.where(tie, signed.view(a.dtype), result)
        return result

    def extreme(*sources: Array) -> Array:
        values = [np.abs(source) for source in sources] if absolute else sources
        result = of_two(values[0], values[1])
        if xorsign:
            return np.where(np.signbit(sources[0]) ^ np.signbit(sources[1]), -result, result)
        return of_two(result, values[2]) if len(values) == 3 else result

    modifiers = op.modifiers.copy()
    three = _lift(op, extreme, 3)
    op.modifiers = modifiers
    two = _lift(op, extreme, 2)

    def build(ins: Instruction) -> Step:
        return (three if len(ins.operands) == 4 else two)(ins)

    return build


@instruction("abs", "neg", on="float")
def _sign(op: Opcode) -> Builder:
    return _lift(op, np.abs if op.name == "abs" else np.negative, 1)


@instruction("copysign")
def _copy_sign(op: Opcode) -> Builder:
    return pure(lambda sign, magnitude: np.copysign(magnitude, sign), op.type, op.type, op.type)


@instruction("testp")
def _classify(op: Opcode) -> Builder:
    tiny = np.finfo(DTYPES[op.type]).smallest_normal
    tests: dict[str, Function] = {
        "finite": np.isfinite,
        "infinite": np.isinf,
        "number": lambda x: x == x,
        "notanumber": np.isnan,
        "normal": lambda x: np.isfinite(x) & ((np.abs(x) >= tiny) | (x == 0)),  # PTX counts zero as normal.
        "subnormal": lambda x: (np.abs(x) < tiny) & (x != 0),
    }
    return pure(tests[op.need(*tests)], "pred", op.type)
