"""Closures that read and write operands, and the builder of instructions that only compute."""

from collections.abc import Callable
from functools import lru_cache
from typing import Any, TypeAlias

import numpy as np

from qgen.sim.isa.numerics import flush
from qgen.sim.isa.opcode import Builder
from qgen.sim.machine import Machine, Reader, Step, coordinates
from qgen.sim.syntax import (
    DTYPES,
    WARP,
    Address,
    Array,
    Instruction,
    Negated,
    Operand,
    Register,
    Unsupported,
    Variable,
    literal,
)

Writer: TypeAlias = Callable[[Machine, Array], None]
FLUSHED = "f32.ftz"  # As the type of a source: f32, with subnormals read as zero.

_SPECIAL: dict[str, Callable[[Machine], Any]] = {
    "%laneid": lambda m: m.all_lanes % WARP,
    "%warpid": lambda m: m.all_lanes % m.width // WARP,
    "%lanemask_eq": lambda m: 1 << m.all_lanes % WARP,
    "%lanemask_lt": lambda m: (1 << m.all_lanes % WARP) - 1,
    "%lanemask_le": lambda m: (2 << m.all_lanes % WARP) - 1,
    "%lanemask_ge": lambda m: -(1 << m.all_lanes % WARP),
    "%lanemask_gt": lambda m: -(2 << m.all_lanes % WARP),
    "%dynamic_smem_size": lambda m: m.launch.dynamic_shared_bytes,
}
_SPECIAL_VECTORS: dict[str, Callable[[Machine], Any]] = {
    "%tid": lambda m: coordinates(m.all_lanes % m.width, m.launch.block),
    "%ntid": lambda m: m.launch.block,
    "%ctaid": lambda m: coordinates(m.first_block + (m.size > m.width and m.all_lanes // m.width), m.launch.grid),
    "%nctaid": lambda m: m.launch.grid,
}


def elements(operand: Operand) -> tuple[Operand, ...]:
    return operand if isinstance(operand, tuple) else (operand,)


def reader(operand: Operand, type_name: str) -> Reader:
    if type_name == FLUSHED:
        plain = reader(operand, "f32")
        return plain if isinstance(operand, Register) and operand.flushed else lambda m: flush(plain(m))
    dtype = DTYPES[type_name]
    if isinstance(operand, Register):
        slot, size = operand.slot, operand.dtype.itemsize
        if size == dtype.itemsize:
            return lambda m: m.registers[slot].view(dtype)
        if size < dtype.itemsize:
            raise Unsupported(f"a register of {8 * size} bits cannot be read as .{type_name}")
        wide, narrow = np.dtype(f"u{size}"), np.dtype(f"u{dtype.itemsize}")
        return lambda m: m.registers[slot].view(wide).astype(narrow).view(dtype)
    if isinstance(operand, str):
        return _named(operand, type_name)
    if isinstance(operand, Negated):
        predicate = reader(operand.predicate, "pred")
        return lambda m: ~predicate(m)
    if isinstance(operand, Variable | Address):
        address = address_reader(operand if isinstance(operand, Address) else Address(operand, 0))
        return lambda m: address(m).astype(dtype)
    raise Unsupported("a vector stands where a scalar should")


@lru_cache(maxsize=4096)
def _named(name: str, type_name: str) -> Reader:
    dtype = DTYPES[type_name]
    vector, _, axis = name.partition(".")
    if name in _SPECIAL:
        return lambda m: np.atleast_1d(_SPECIAL[name](m)).astype(dtype)
    if vector in _SPECIAL_VECTORS and axis in ("x", "y", "z"):
        return lambda m: np.atleast_1d(_SPECIAL_VECTORS[vector](m)["xyz".index(axis)]).astype(dtype)
    try:
        value = literal(name, dtype)
    except ValueError:
        raise Unsupported(f"{name} is no register, variable or number that the simulator knows") from None
    return lambda m: value


def address_reader(operand: Operand, *, wraps: bool = False) -> Reader:
    """Addresses as int64. With `wraps`, as in shared memory, only the low 32 bits count."""
    if not isinstance(operand, Address):
        raise Unsupported("it needs an address in brackets")
    base, offset = operand.base, operand.offset
    if isinstance(base, Variable):
        return lambda m: np.array([m.launch.addresses[base] + offset])
    if wraps or (isinstance(base, Register) and base.dtype.itemsize == 4):
        low, step = reader(base, "u32"), np.uint32(offset % 2**32)
        return lambda m: (low(m) + step).astype(np.int64)
    value = reader(base, "s64")
    return (lambda m: value(m) + offset) if offset else value


def writer(operand: Operand, type_name: str, owner: Instruction) -> Writer:
    """Takes values of the size of `type_name`, and extends them if the register is wider."""
    if operand == "_":
        return lambda m, values: None
    if not isinstance(operand, Register):
        raise Unsupported("its result needs a declared register")
    slot, dtype, size = operand.slot, DTYPES[type_name], operand.dtype.itemsize

    def replace(m: Machine, values: Array) -> None:
        m.registers[slot] = values

    def merge(m: Machine, values: Array) -> None:
        if m.merge is not None:
            values = np.where(m.merge, values, m.registers[slot].view(values.dtype))
        m.registers[slot] = values

    write = replace if operand.temporary and owner.guard is None else merge
    if size == dtype.itemsize:
        return write
    if size < dtype.itemsize:
        raise Unsupported(f"a register of {8 * size} bits cannot hold .{type_name}")
    kind = "i" if dtype.kind == "i" else "u"
    narrow, wide = np.dtype(f"{kind}{dtype.itemsize}"), np.dtype(f"{kind}{size}")
    return lambda m, values: write(m, values.view(narrow).astype(wide))


def readers(operands: list[Operand] | tuple[Operand, ...], *types: str) -> list[Reader]:
    return [reader(operand, type_name) for operand, type_name in zip(operands, types, strict=True)]


def pure(function: Callable[..., Array], result: str, *sources: str) -> Builder:
    """An instruction `d, a, b...` that sets d to function(a, b...). Any of the arrays may have a single element."""

    def build(instruction: Instruction) -> Step:
        write = writer(instruction.operands[0], result, instruction)
        inputs = readers(instruction.operands[1:], *sources)
        if len(inputs) == 1:
            (a,) = inputs
            return lambda m: write(m, function(a(m)))
        if len(inputs) == 2:
            a, b = inputs
            return lambda m: write(m, function(a(m), b(m)))
        return lambda m: write(m, function(*[read(m) for read in inputs]))

    return build


def elementwise(function: Callable[..., Array], type_name: str, count: int) -> Builder:
    """`pure` with one type throughout. Of a packed type such as s16x2, the function sees the elements."""
    element, packed, _ = type_name.partition("x")
    if not packed:
        return pure(function, type_name, *[type_name] * count)
    inner, outer = DTYPES[element], DTYPES[type_name]
    return pure(lambda *x: function(*[v.view(inner) for v in same_length(*x)]).view(outer), *[type_name] * (count + 1))


def same_length(*arrays: Array) -> list[Array]:
    length = max(map(len, arrays))
    return [array if len(array) == length else array.repeat(length) for array in arrays]
