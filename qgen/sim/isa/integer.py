"""Integer arithmetic."""

from collections.abc import Callable

import numpy as np

from qgen.sim.isa.opcode import Builder, Opcode, instruction
from qgen.sim.isa.operands import elementwise, pure, readers, same_length, writer
from qgen.sim.machine import Machine, Step
from qgen.sim.syntax import DTYPES, Array, Instruction


def _saturated(x: Array) -> Array:
    clipped: Array = x.clip(-(2**31), 2**31 - 1)
    return clipped.astype(np.int32)


def _high(a: Array, b: Array) -> Array:
    if a.itemsize < 8:
        wide = f"{a.dtype.kind}{2 * a.itemsize}"
        return np.asarray(a.astype(wide) * b.astype(wide) >> 8 * a.itemsize).astype(a.dtype)
    a1, a0, b1, b0 = a >> 32, a & 0xFFFF_FFFF, b >> 32, b & 0xFFFF_FFFF
    middle = a1 * b0 + ((a0 * b0).view(np.uint64) >> 32).view(a.dtype)
    high: Array = a1 * b1 + (middle >> 32) + (a0 * b1 + (middle & 0xFFFF_FFFF) >> 32)
    return high


def _with_carry(op: Opcode, terms: Callable[..., tuple[Array, Array]], count: int) -> Builder:
    """add.cc, addc and their kin. `terms` gives the two numbers to add or subtract from the `count` sources."""
    takes, gives, subtracts = op.name.endswith("c"), op.take("cc"), op.name.startswith("sub")
    type_name, unsigned = op.type, DTYPES["u" + op.type[1:]]

    def build(ins: Instruction) -> Step:
        write, inputs = writer(ins.operands[0], type_name, ins), readers(ins.operands[1:], *[type_name] * count)

        def step(m: Machine) -> None:
            a, b = (term.view(unsigned) for term in terms(*[read(m) for read in inputs]))
            carry = m.carry & takes
            result = a - b - carry if subtracts else a + b + carry
            if gives:
                out = (a < b) | ((a == b) & carry) if subtracts else (result < a) | ((result == a) & carry)
                m.carry = out if m.merge is None else np.where(m.merge, out, m.carry)
            write(m, result)

        return step

    return build


@instruction("add", "sub", "addc", "subc", on="integer")
def _add(op: Opcode) -> Builder:
    if op.name.endswith("c") or "cc" in op.modifiers:
        return _with_carry(op, lambda a, b: (a, b), 2)
    function = np.add if op.name == "add" else np.subtract
    if op.type == "s32" and op.take("sat"):
        return pure(lambda a, b: _saturated(function(a, b, dtype=np.int64)), "s32", "s32", "s32")
    return elementwise(function, op.type, 2)


@instruction("mul", "mad", "madc", on="integer")
def _multiply(op: Opcode) -> Builder:
    part, source = op.need("lo", "hi", "wide"), op.type
    result = f"{source[0]}{2 * int(source[1:])}" if part == "wide" else source
    dtype = DTYPES[result]
    products: dict[str, Callable[[Array, Array], Array]] = {
        "lo": np.multiply,
        "hi": _high,
        "wide": lambda a, b: a.astype(dtype) * b.astype(dtype),
    }
    product = products[part]
    if op.name == "mul":
        return pure(product, result, source, source)
    if op.name == "madc" or "cc" in op.modifiers:
        return _with_carry(op, lambda a, b, c: (product(a, b), c), 3)
    return pure(lambda a, b, c: product(a, b) + c, result, source, source, result)


@instruction("mul24", "mad24")
def _multiply24(op: Opcode) -> Builder:
    shift = 16 if op.need("lo", "hi") == "hi" else 0

    def product(a: Array, b: Array, c: Array | int = 0) -> Array:
        wide: Array = (a << 8 >> 8).astype(np.int64) * (b << 8 >> 8)
        return np.asarray((wide >> shift).astype(a.dtype) + c)

    return pure(product, op.type, *[op.type] * (2 if op.name == "mul24" else 3))


@instruction("div", "rem", on="integer")
def _divide(op: Opcode) -> Builder:
    remainder = op.name == "rem"

    def divide(a: Array, b: Array) -> Array:
        # Quotients round toward zero. Division by zero is unspecified, and gives all ones here.
        result = np.fmod(a, b) if remainder else (a - np.fmod(a, b)) // b
        return np.where(b == 0, ~np.zeros(1, a.dtype), result)

    return pure(divide, op.type, op.type, op.type)


@instruction("abs", "neg", on="integer")
def _sign(op: Opcode) -> Builder:
    return pure(np.abs if op.name == "abs" else np.negative, op.type, op.type)


@instruction("min", "max", on="integer")
def _extreme(op: Opcode) -> Builder:
    function = np.minimum if op.name == "min" else np.maximum
    if op.take("relu"):
        return elementwise(lambda a, b: np.maximum(function(a, b), 0), op.type, 2)
    return elementwise(function, op.type, 2)


@instruction("sad")
def _absolute_difference(op: Opcode) -> Builder:
    return pure(lambda a, b, c: np.maximum(a, b) - np.minimum(a, b) + c, op.type, op.type, op.type, op.type)


@instruction("dp4a", "dp2a")
def _dot(op: Opcode) -> Builder:
    a_type, b_type = op.types
    count = 4 if op.name == "dp4a" else 2
    first = 2 if count == 2 and op.need("lo", "hi") == "hi" else 0

    def dot(a: Array, b: Array, c: Array) -> Array:
        a, b = same_length(a, b)
        left = a.view(f"{a.dtype.kind}{4 // count}").astype(np.int32)
        right = b.view(f"{b.dtype.kind}1").astype(np.int32)
        for index in range(count):
            c = c + left[index::count] * right[first + index :: 4]
        return c

    return pure(dot, "s32", a_type, b_type, "s32")
