"""What one code stands for, before its block's scale and bias."""

import re
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

from qgen.errors import ArgumentError, ArgumentTypeError
from qgen.ir import validate

# exponent bits, mantissa bits
_FLOAT_FIELDS = {
    "e2m1": (2, 1), "e4m3": (4, 3), "e5m2": (5, 2), "float16": (5, 10), "bfloat16": (8, 7), "float32": (8, 23),
}  # fmt: skip


@dataclass(frozen=True)
class Element:
    kind: Literal["unsigned", "signed", "float", "table"]
    bits: int
    exponent_bits: int = 0
    levels: tuple[float, ...] = ()  # a table's float32 values, by code

    @property
    def is_integer(self) -> bool:
        return self.kind in ("unsigned", "signed")

    @property
    def mantissa_bits(self) -> int:
        return self.bits - 1 - self.exponent_bits

    @property
    def name(self) -> str:
        if self.kind == "float":
            fields = (self.exponent_bits, self.mantissa_bits)
            return next(name for name in _FLOAT_FIELDS if _FLOAT_FIELDS[name] == fields)
        return {"unsigned": "uint", "signed": "int", "table": "table"}[self.kind] + str(self.bits)

    @staticmethod
    def parse(element: Any) -> "Element":
        """From a type's name or a sequence of levels."""
        if isinstance(element, Element):
            return element
        if not isinstance(element, str):
            return _table(element)
        if element in _FLOAT_FIELDS:
            exponent_bits, mantissa_bits = _FLOAT_FIELDS[element]
            return Element("float", 1 + exponent_bits + mantissa_bits, exponent_bits)
        if re.fullmatch(r"uint[1-8]|int[2-8]", element):
            return Element("unsigned" if element[0] == "u" else "signed", int(element[-1]))
        raise ArgumentError(
            f"element is {element!r}; it must be uint1 to uint8, int2 to int8, {', '.join(_FLOAT_FIELDS)} "
            "or a sequence of levels"
        )


def _table(levels: Any) -> Element:
    try:
        given = list(levels)
    except TypeError:
        raise ArgumentTypeError(f"element is {levels!r}; it must be a type's name or a sequence of levels") from None
    if len(given) not in (2, 4, 8, 16):
        raise ArgumentError(f"levels has {len(given)} entries; a table must have 2, 4, 8 or 16")
    # Adding zero turns -0.0, which would compare equal to 0.0 and yet print differently, into 0.0.
    values = tuple(float(np.float32(validate.real("a level", level))) + 0.0 for level in given)
    if len(set(values)) < len(values):
        raise ArgumentError(f"levels are {list(values)}; they must differ from each other in float32")
    return Element("table", len(values).bit_length() - 1, levels=values)
