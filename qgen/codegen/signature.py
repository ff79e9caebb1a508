"""A kernel's parameter list. The C struct and the bytes that Python fills it with both come from here."""

import struct
from collections.abc import Mapping
from dataclasses import dataclass

from qgen.arrays.view import View
from qgen.ir.dtypes import NUMPY

Value = View | int | float
TYPE_CODES = {dtype: code for code, dtype in enumerate(NUMPY)}  # `enum class Type` in common/prelude.h

_SCALARS = {"int": "i", "int64": "q", "float": "f"}


@dataclass(frozen=True)
class Field:
    name: str
    c_type: str
    note: str = ""
    rank: int = 0  # an array's strided axes; a last, dense axis needs no stride
    written: bool = False


def scalar(name: str, c_type: str, note: str = "") -> Field:
    return Field(name, c_type, note)


def array(name: str, rank: int, note: str = "", *, written: bool = False) -> Field:
    """An `Array<rank>`: an address, byte strides and a type code."""
    return Field(name, f"Array<{rank}>", note, rank, written)


class Signature:
    """The struct `Args`, which every kernel takes as its one argument."""

    def __init__(self, *fields: Field) -> None:
        self.fields = fields
        self.written = frozenset(field.name for field in fields if field.written)
        self.offsets: dict[str, int] = {}
        self._packers: dict[str, tuple[struct.Struct, int, int]] = {}
        end = 0
        for field in fields:
            packer = struct.Struct(f"<Q{field.rank + 1}q" if field.rank else f"<{_SCALARS[field.c_type]}")
            offset = self.offsets[field.name] = end + -end % min(packer.size, 8)
            self._packers[field.name] = packer, offset, field.rank
            end = offset + packer.size
        self.size = end + -end % 8

    def pack(self, *groups: Mapping[str, Value]) -> bytes:
        """The struct's bytes. A field that no group names is zero, which for an array means that it is absent."""
        packed = bytearray(self.size)
        for values in groups:
            for name, value in values.items():
                packer, offset, rank = self._packers[name]
                if isinstance(value, View):
                    packer.pack_into(packed, offset, value.address, *value.strides[:rank], TYPE_CODES[value.dtype])
                else:
                    packer.pack_into(packed, offset, value)
        return bytes(packed)
