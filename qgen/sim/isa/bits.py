"""Moves, logic, shifts and bit fields."""

from collections.abc import Callable, Iterable
from functools import cache, lru_cache, reduce

import numpy as np

from qgen.sim.isa.opcode import Builder, Opcode, instruction
from qgen.sim.isa.operands import pure, reader, same_length, writer
from qgen.sim.machine import Machine, Step
from qgen.sim.syntax import DTYPES, Array, Instruction

_LOGIC = {"and": np.bitwise_and, "or": np.bitwise_or, "xor": np.bitwise_xor}
_REVERSED_BYTES = np.array([int(f"{byte:08b}"[::-1], 2) for byte in range(256)], np.uint8)
# Each mode of prmt, as the plain selectors that its four cases stand for
_PERMUTE_MODES = {
    "f4e": (0x3210, 0x4321, 0x5432, 0x6543),
    "b4e": (0x5670, 0x6701, 0x7012, 0x0123),
    "rc8": (0x0000, 0x1111, 0x2222, 0x3333),
    "ecl": (0x3210, 0x3211, 0x3222, 0x3333),
    "ecr": (0x0000, 0x1110, 0x2210, 0x3210),
    "rc16": (0x1010, 0x3232, 0x1010, 0x3232),
}


def _union(parts: Iterable[Array]) -> Array:
    union: Array = reduce(np.bitwise_or, parts)
    return union


@instruction("mov")
def _move(op: Opcode) -> Builder:
    type_name, bits = op.type, 8 * DTYPES[op.type].itemsize
    whole = DTYPES[f"u{bits}"]
    copy = pure(lambda a: a, type_name, type_name)

    def pack(*parts: Array) -> Array:
        shifted = (part.astype(whole) << index * bits // len(parts) for index, part in enumerate(parts))
        return _union(shifted)

    def build(ins: Instruction) -> Step:
        target, source = ins.operands
        if isinstance(source, tuple):
            write = writer(target, type_name, ins)
            inputs = [reader(part, f"u{bits // len(source)}") for part in source]
            return lambda m: write(m, pack(*[read(m) for read in inputs]))
        if not isinstance(target, tuple):
            return copy(ins)
        width, read = bits // len(target), reader(source, f"u{bits}")
        writes = [(index * width, writer(part, f"u{width}", ins)) for index, part in enumerate(target) if part != "_"]
        dtype = DTYPES[f"u{width}"]

        def unpack(m: Machine) -> None:
            value = read(m)
            for shift, write in writes:
                write(m, (value >> shift if shift else value).astype(dtype))

        return unpack

    return build


@instruction(*_LOGIC)
def _logic(op: Opcode) -> Builder:
    return pure(_LOGIC[op.name], op.type, op.type, op.type)


@instruction("not", "cnot")
def _not(op: Opcode) -> Builder:
    return pure(np.invert if op.name == "not" else lambda a: (a == 0).astype(a.dtype), op.type, op.type)


@cache
def _truth_table(table: int, inputs: int) -> Callable[..., Array]:
    """The function of a truth table, split on its last input so that the usual ones take two operations."""
    if inputs == 0:
        constant = np.array([0xFFFF_FFFF * table], np.uint32)
        return lambda: constant
    rows = 1 << inputs - 1
    low, high = (sum((table >> 2 * row + bit & 1) << row for row in range(rows)) for bit in (0, 1))
    ones = (1 << rows) - 1
    if_clear, if_set = _truth_table(low, inputs - 1), _truth_table(high, inputs - 1)
    if low == high:
        return lambda *x: if_clear(*x[:-1])
    if (low, high) == (0, ones):
        return lambda *x: x[-1]
    if low == 0:
        return lambda *x: if_set(*x[:-1]) & x[-1]
    if high == ones:
        return lambda *x: if_clear(*x[:-1]) | x[-1]
    if low ^ high == ones:
        return lambda *x: if_clear(*x[:-1]) ^ x[-1]
    return lambda *x: if_set(*x[:-1]) & x[-1] | if_clear(*x[:-1]) & ~x[-1]


@instruction("lop3")
def _lop3(op: Opcode) -> Builder:
    return pure(lambda a, b, c, table: _truth_table(int(table[0]), 3)(a, b, c), op.type, "b32", "b32", "b32", "b8")


@instruction("shl", "shr")
def _shift(op: Opcode) -> Builder:
    # NumPy, like PTX, shifts everything out when the count passes the width.
    shift, dtype = np.left_shift if op.name == "shl" else np.right_shift, DTYPES[op.type]
    if dtype == np.uint32:
        return pure(shift, op.type, op.type, "u32")
    return pure(lambda a, count: shift(a, np.minimum(count, 64).astype(dtype)), op.type, op.type, "u32")


def _limit(op: Opcode) -> Callable[[Array], Array]:
    return (lambda count: np.minimum(count, 32)) if op.need("clamp", "wrap") == "clamp" else lambda count: count & 31


@instruction("shf")
def _funnel_shift(op: Opcode) -> Builder:
    left, limit = op.need("l", "r") == "l", _limit(op)

    def funnel(low: Array, high: Array, count: Array) -> Array:
        right = 32 - limit(count) if left else limit(count)
        return np.asarray(low >> right | high << 32 - right)

    return pure(funnel, op.type, "u32", "u32", "u32")


@lru_cache(maxsize=1024)
def _byte_moves(selector: int) -> list[tuple[int, int, np.uint32]]:
    """(source word, left shift, mask) for a selector with no sign bits. Bytes that move together share an entry."""
    masks: dict[tuple[int, int], int] = {}
    for place in range(4):
        word, byte = divmod(selector >> 4 * place & 7, 4)
        key = (word, 8 * (place - byte))
        masks[key] = masks.get(key, 0) | 0xFF << 8 * place
    return [(word, shift, np.uint32(mask)) for (word, shift), mask in masks.items()]


def _permute(a: Array, b: Array, selector: Array) -> Array:
    if len(selector) == 1 and not int(selector[0]) & 0x8888:
        moves = _byte_moves(int(selector[0]))
        parts = (((a, b)[word] << by if by > 0 else (a, b)[word] >> -by) & mask for word, by, mask in moves)
        return _union(parts)
    a, b, selector = same_length(a, b, selector)
    result = np.zeros_like(a)
    signs = np.count_nonzero(selector & 0x8888)
    for place in range(4):
        nibble = selector >> 4 * place
        shift = (nibble & 7) << 3
        byte = (a >> shift | b >> shift - 32) & 0xFF
        if signs:
            byte = np.where(nibble & 8, (byte >> 7) * 0xFF, byte)
        result |= byte << 8 * place
    return result


@instruction("prmt")
def _prmt(op: Opcode) -> Builder:
    if mode := op.take(*_PERMUTE_MODES):
        selectors = np.array(_PERMUTE_MODES[mode], np.uint32)
        return pure(lambda a, b, c: _permute(a, b, selectors[c & 3]), op.type, "b32", "b32", "b32")
    return pure(_permute, op.type, "b32", "b32", "b32")


def _low_bits(count: Array, dtype: np.dtype[np.generic]) -> Array:
    high: Array = ~np.zeros(1, dtype) << np.minimum(count, 64).astype(dtype)
    return ~high


def _extract(a: Array, start: Array, length: Array) -> Array:
    shifted = a >> (start & 0xFF).astype(a.dtype)
    if a.dtype.kind == "u":
        return np.asarray(shifted & _low_bits(length & 0xFF, a.dtype))
    spare = np.maximum(8 * a.itemsize - (length & 0xFF).astype(a.dtype), 0)
    extended: Array = shifted << spare >> spare
    return extended


@instruction("bfe")
def _bit_field_extract(op: Opcode) -> Builder:
    return pure(_extract, op.type, op.type, "u32", "u32")


@instruction("bfi")
def _bit_field_insert(op: Opcode) -> Builder:
    def insert(field: Array, base: Array, start: Array, length: Array) -> Array:
        start = (start & 0xFF).astype(base.dtype)
        mask = _low_bits(length & 0xFF, base.dtype) << start
        merged: Array = base & ~mask | field << start & mask
        return merged

    return pure(insert, op.type, op.type, op.type, "u32", "u32")


@instruction("bmsk")
def _bit_mask(op: Opcode) -> Builder:
    limit = _limit(op)
    return pure(lambda start, length: _low_bits(limit(length), start.dtype) << limit(start), op.type, "u32", "u32")


@instruction("szext")
def _extend(op: Opcode) -> Builder:
    limit = _limit(op)
    return pure(lambda a, length: _extract(a, np.zeros(1, np.uint32), limit(length)), op.type, op.type, "u32")


def _bit_length(a: Array) -> Array:
    for power in range((8 * a.itemsize).bit_length() - 1):
        a = a | a >> (1 << power)
    length: Array = np.bitwise_count(a).astype(np.uint32)
    return length


@instruction("popc")
def _population(op: Opcode) -> Builder:
    return pure(lambda a: np.bitwise_count(a).astype(np.uint32), "u32", op.type)


@instruction("clz")
def _leading_zeros(op: Opcode) -> Builder:
    return pure(lambda a: 8 * a.itemsize - _bit_length(a), "u32", op.type)


@instruction("bfind")
def _find_top_bit(op: Opcode) -> Builder:
    as_shift = op.take("shiftamt")

    def find(a: Array) -> Array:
        length = _bit_length(np.where(a < 0, ~a, a))
        return np.where((length > 0) & bool(as_shift), 8 * a.itemsize - length, length - 1)

    return pure(find, "u32", op.type)


@instruction("brev")
def _reverse(op: Opcode) -> Builder:
    return pure(lambda a: _REVERSED_BYTES[a.view(np.uint8)].view(a.dtype).byteswap(), op.type, op.type)
