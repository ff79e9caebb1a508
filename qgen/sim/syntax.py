"""What parsed PTX is made of."""

import re
from dataclasses import dataclass, field
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

Array: TypeAlias = NDArray[Any]
WARP = 32
WARPGROUP = 4 * WARP

# How a register holds each PTX type. Packed types, and floats narrower than 32 bits, stay as their bits.
DTYPES: dict[str, np.dtype[Any]] = {
    **{f"{kind}{8 * size}": np.dtype(f"{code}{size}") for kind, code in ("bu", "uu", "si") for size in (1, 2, 4, 8)},
    **dict.fromkeys(("f16", "bf16", "e4m3x2", "e5m2x2", "ue8m0x2"), np.dtype(np.uint16)),
    **dict.fromkeys(("f16x2", "bf16x2", "tf32", "s16x2", "u16x2"), np.dtype(np.uint32)),
    "f32x2": np.dtype(np.uint64),
    "e2m1x2": np.dtype(np.uint8),
    "f32": np.dtype(np.float32),
    "f64": np.dtype(np.float64),
    "pred": np.dtype(np.bool_),
}


class Unsupported(Exception):
    """PTX that is malformed, or that the simulator has no model of."""


class Fault(Exception):
    """An illegal act of one lane of a batch. The machine adds the instruction, the block and the thread."""

    def __init__(self, message: str, lane: int) -> None:
        super().__init__(message)
        self.lane = lane


@dataclass(eq=False, slots=True)
class Register:
    dtype: np.dtype[Any]
    slot: int = -1
    temporary: bool = True  # It lives within one basic block, so inactive lanes have nothing in it to keep.
    flushed: bool = True  # Only .ftz arithmetic writes it, so it never holds a subnormal.


@dataclass(eq=False, slots=True)
class Variable:
    name: str
    space: str
    type: str
    size: int
    align: int
    is_array: bool
    initial: list[str] = field(default_factory=list)


@dataclass(slots=True)
class Address:
    base: "Operand"
    offset: int


@dataclass(slots=True)
class Negated:
    predicate: "Operand"


# A string is a literal, a special register, a label or the sink `_`. A tuple is `{a, b}` or `a|b`.
Operand: TypeAlias = "Register | Variable | Address | Negated | str | tuple[Operand, ...]"


@dataclass(eq=False, slots=True)
class Label:
    position: int = -1


@dataclass(eq=False, slots=True)
class Instruction:
    opcode: str
    operands: list[Operand]
    guard: Register | Negated | None
    line: int
    text: str
    targets: tuple[Label, ...] = ()
    used_bytes: int | None = None  # Of a load that the compiler widened: a bit for each byte that the source asked for

    def __str__(self) -> str:
        text = re.sub(r"\{([^,]+)(,[^,}]+){16,}\}", r"{\1, ...}", " ".join(self.text.split()))
        return f"`{text}` (PTX line {self.line})"


@dataclass
class Entry:
    """A kernel, with the functions that it calls inlined."""

    name: str
    capability: int
    params: list[Variable]
    limits: dict[str, tuple[int, ...]]  # .maxntid, .reqntid, .minnctapersm and .maxnreg
    variables: list[Variable] = field(default_factory=list)
    instructions: list[Instruction] = field(default_factory=list)


def literal(text: str, dtype: np.dtype[Any]) -> Array:
    """A PTX literal as an array of one element."""
    if text[:2] in ("0f", "0F", "0d", "0D"):
        size = 4 if text[1] in "fF" else 8
        bits = np.array([int(text[2:], 16)], f"u{size}")
        return bits.view(dtype) if size == dtype.itemsize else bits.view(f"f{size}").astype(dtype)
    if dtype.kind == "f":
        return np.array([float(text)], dtype)
    digits = text.rstrip("U")
    value = 32 if text == "WARP_SZ" else int(digits, 8 if digits[0] == "0" and digits.isdigit() else 0)
    return np.array([value % 2**64], np.uint64).astype(dtype)
